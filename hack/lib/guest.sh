# shellcheck shell=bash
# A real kubelet on an emulated machine with two NUMA nodes: CPUs 0-3 and 4-7, siblings (0,1) (2,3) and so on.
# The control plane runs natively. Call this in a network namespace of its own, as root.
# shellcheck source=hack/lib/pods.sh
source "$(dirname "${BASH_SOURCE[0]}")/pods.sh"

# ssh_guest [OPTION...] [COMMAND]
ssh_guest() {
  ssh -F /dev/null -p 2222 -i "$guest/key" -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null -o LogLevel=ERROR \
    -o ConnectTimeout=20 -o "ControlPath=$work/ssh" root@127.0.0.1 "$@"
}

on_node() { ssh_guest "${*@Q}"; }

# Debian 12's QEMU 7.2 now and then crashes a kernel that patches its own code, so take the backport.
# The installed package supplies its libraries and BIOS.
find_qemu() {
  qemu=(qemu-system-x86_64)
  if grep -qx VERSION_CODENAME=bookworm /etc/os-release; then
    qemu=("$(deb bookworm-backports qemu-system-x86)/usr/bin/qemu-system-x86_64"
      -L "$(deb bookworm-backports qemu-system-data)/usr/share/qemu" -L /usr/share/seabios -L /usr/share/qemu)
  fi
}

# Flags for the API server, and feature gates for all of the control plane.
api_server_flags=()
feature_gates=

control_plane_up() {
  local token
  token=$(openssl rand -hex 16)
  echo "$token,admin,admin,system:masters" >"$work/tokens"
  quietly openssl genrsa -out "$work/accounts.key" 2048
  etcd --data-dir "$work/etcd" --unsafe-no-fsync &>"$work/etcd.log" &
  kube-apiserver --etcd-servers=http://127.0.0.1:2379 --bind-address=127.0.0.1 --advertise-address=10.0.2.2 \
    --endpoint-reconciler-type=none --cert-dir="$work/certs" --token-auth-file="$work/tokens" --authorization-mode=RBAC \
    --service-account-issuer=https://corepin.test --service-account-key-file="$work/accounts.key" \
    --service-account-signing-key-file="$work/accounts.key" --service-cluster-ip-range=10.96.0.0/16 \
    --kubelet-preferred-address-types=InternalIP --allow-privileged --feature-gates="$feature_gates" "${api_server_flags[@]}" &>"$work/apiserver.log" &
  export KUBECONFIG=$work/kubeconfig
  echo "{apiVersion: v1, kind: Config, current-context: c, contexts: [{name: c, context: {cluster: c, user: c}}],
    clusters: [{name: c, cluster: {server: 'https://127.0.0.1:6443', insecure-skip-tls-verify: true}}],
    users: [{name: c, user: {token: '$token'}}]}" >"$KUBECONFIG"
  chmod 600 "$KUBECONFIG"
  retry_pause=1 retry 120 kubectl get --raw /readyz &>/dev/null || die "the API server did not start: $(tail -n 5 "$work/apiserver.log")"
  kube-controller-manager --kubeconfig "$KUBECONFIG" --leader-elect=false --secure-port=0 --node-monitor-grace-period=10m \
    --root-ca-file="$work/certs/apiserver.crt" --feature-gates="$feature_gates" --kube-api-qps=500 --kube-api-burst=500 &>"$work/controllers.log" &
  kube-scheduler --kubeconfig "$KUBECONFIG" --leader-elect=false --secure-port=0 --feature-gates="$feature_gates" \
    --kube-api-qps=500 --kube-api-burst=500 &>"$work/scheduler.log" &
}

guest_down() {
  local status=$?
  ((status == 0)) || on_node sh -c 'tail -n 25 /var/log/pods/kube-system_corepin*/corepin/*.log' >&2 || tail "$work"/{console,qemu.log} >&2 || true
  [[ -z ${COREPIN_KEEP-} ]] || { say "the files are in $work; end process $$'s sleep to clean up" && { sleep infinity || true; }; }
  { jobs -p | xargs -r kill -9; wait; } 2>/dev/null || true
  rm -rf "$work"
  exit "$status"
}

# guest_up KERNEL IMAGE_ARCHIVE: KERNEL is "newest" or a version's start. kubelet begins on its static policy.
guest_up() {
  local kernel
  guest=$(guest_dir)
  kernel=$(find "$guest" -name "vmlinuz-${1#newest}*" | sort -V | tail -n 1)
  [[ -n $kernel ]] || die "the guest has no kernel $1"
  work=$(mktemp -d -p "$cache")
  trap guest_down EXIT
  ip link set lo up
  say "booting ${kernel##*/}; under emulation this takes a minute or two"
  find_qemu
  # No default devices: the kernel can hang at boot while it probes the emulated CD-ROM drive.
  TMPDIR=$work "${qemu[@]}" -accel tcg,thread=multi -cpu Nehalem -m 4G -smp 8,sockets=2,cores=2,threads=2 \
    -object memory-backend-ram,id=m0,size=2G -numa node,nodeid=0,cpus=0-3,memdev=m0 \
    -object memory-backend-ram,id=m1,size=2G -numa node,nodeid=1,cpus=4-7,memdev=m1 \
    -kernel "$kernel" -initrd "${kernel/vmlinuz/initrd.img}" -append 'root=/dev/vda rw console=ttyS0 quiet mitigations=off nokaslr' \
    -drive "file=$guest/disk.img,format=raw,if=virtio,snapshot=on" -device virtio-rng-pci \
    -device virtio-net-pci,netdev=net,romfile= -netdev user,id=net,restrict=on,hostfwd=tcp:127.0.0.1:2222-10.0.2.15:22 \
    -nodefaults -display none -serial "file:$work/console" 2>"$work/qemu.log" &
  control_plane_up
  retry_pause=3 retry 300 ssh_guest true 2>/dev/null || die "the guest did not boot"
  # This connection carries the later commands, and brings the API server to the guest's loopback.
  ssh_guest -N -M -R 6443:127.0.0.1:6443 &
  retry 120 test -S "$work/ssh"
  on_node sh -c 'mkdir -p /etc/kubernetes /var/lib/kubelet && cat >/etc/kubernetes/kubelet.conf' <"$KUBECONFIG"
  on_node sh -c 'cat >/var/lib/kubelet/config.yaml' <<YAML
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
cgroupDriver: systemd
reservedSystemCPUs: "0"
syncFrequency: 15s
cpuManagerPolicy: static
YAML
  on_node sh -c 'systemctl start containerd && ctr --namespace k8s.io images import --local - && systemctl start kubelet' <"$2" >/dev/null
  expect "the node is ready" True kubectl get node numa -o 'jsonpath={.status.conditions[?(@.type=="Ready")].status}'
}
