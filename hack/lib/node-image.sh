# shellcheck shell=bash
# Kubernetes nodes built from Debian packages: a kind node image, and a disk for QEMU.
# shellcheck source=hack/lib/fetch.sh
source "$(dirname "${BASH_SOURCE[0]}")/fetch.sh"

own_node_image=localhost/corepin-kind-node:v$kubernetes_version
etcd_tag=3.5.30-0

# bootstrap SUITE DIRECTORY PACKAGES [EXTRA_SUITE]
bootstrap() {
  local mirror sources settings=()
  mirror=$(debian_mirror)
  install_packages mmdebstrap:mmdebstrap
  say "bootstrapping Debian $1; this takes a minute or two, once"
  mapfile -t settings < <(apt-config dump | grep -E '^Acquire::(Check-|https?::Proxy)' | sed 's/^/--aptopt=/')
  sources=("deb $mirror $1 main" ${4:+"deb $mirror $4 main"})
  rm -rf "$2"
  quietly mmdebstrap --variant=essential --keyring=/usr/share/keyrings/debian-archive-keyring.gpg "${settings[@]}" \
    --include="systemd,systemd-sysv,dbus,iptables,iproute2,procps,mount,$3" "$1" "$2" "${sources[@]}"
}

# put FILE: writes standard input to it.
put() { mkdir -p "$(dirname "$1")" && cat >"$1"; }

# add_kubernetes ROOT KUBELET_ARGUMENTS: containerd and kubelet as services, on the systemd cgroup driver.
add_kubernetes() {
  local root=$1 unit
  install -D -t "$root/usr/local/bin" "$(conda "kubernetes-node=$kubernetes_version")/kubelet"
  install -D "$(busybox_archive)" "$root/images/busybox.tar"
  put "$root/etc/containerd/config.toml" <<TOML
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "$busybox_image"
restrict_oom_score_adj = true
disable_apparmor = true
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "/usr/lib/cni"
[plugins."io.containerd.grpc.v1.cri".containerd]
snapshotter = "overlayfs"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc.options]
SystemdCgroup = true
TOML
  put "$root/etc/cni/net.d/10-pods.conflist" <<'JSON'
{"cniVersion": "0.3.1", "name": "pods", "plugins": [
  {"type": "ptp", "ipam": {"type": "host-local", "ranges": [[{"subnet": "10.244.0.0/22"}]]}}]}
JSON
  put "$root/etc/systemd/system/containerd.service" <<'UNIT'
[Service]
Type=notify
ExecStart=/usr/bin/containerd
ExecStartPost=/bin/sh -c 'for image in /images/*.tar; do [ ! -e $image ] || { ctr -n k8s.io images import --local $image && rm $image; }; done'
TimeoutStartSec=600
Restart=always
Delegate=yes
KillMode=process
TasksMax=infinity
UNIT
  put "$root/etc/systemd/system/kubelet.service" <<UNIT
[Unit]
After=containerd.service
ConditionPathExists=/var/lib/kubelet/config.yaml
StartLimitIntervalSec=0
[Service]
EnvironmentFile=-/var/lib/kubelet/kubeadm-flags.env
ExecStart=/usr/local/bin/kubelet --config=/var/lib/kubelet/config.yaml --kubeconfig=/etc/kubernetes/kubelet.conf $2
Restart=always
RestartSec=1
UNIT
  for unit in containerd kubelet; do
    mkdir -p "$root/etc/systemd/system/multi-user.target.wants"
    ln -sf "../$unit.service" "$root/etc/systemd/system/multi-user.target.wants/$unit.service"
  done
}

# control_plane_image NAME PROGRAM ARCHIVE: the program and the C library.
control_plane_image() {
  local root library
  root=$(mktemp -d) && chmod 755 "$root"
  install -D -t "$root/usr/local/bin" "$2"
  for library in /lib64/ld-linux* /lib/ld-linux* /lib/"$(uname -m)"-linux-gnu/lib{c,m,dl,pthread,resolv,rt}.so.*; do
    [[ ! -e $library ]] || install -D "$library" "$root$library"
  done
  pack_image "$1" "$root" "$3" '{"Env":["PATH=/usr/local/bin"]}'
  rm -r "$root"
}

# A stand-in for kindest/node, for where that cannot be pulled. Prints the archive.
kind_node_archive() {
  local archive=$cache/kind-node-$kubernetes_version.tar root=$cache/kind-node server name
  if [[ ! -f $archive ]]; then
    # Debian 12's systemd is the last that runs on cgroup v1.
    bootstrap bookworm "$root" runc,containernetworking-plugins,conntrack,kmod
    # shellcheck disable=SC2016 # systemd expands it
    add_kubernetes "$root" '--bootstrap-kubeconfig=/etc/kubernetes/bootstrap-kubelet.conf $KUBELET_KUBEADM_ARGS --cgroup-root=/'
    install -t "$root/usr/bin" "$(containerd_dir 2.1)"/{containerd,containerd-shim-runc-v2,ctr}
    server=$(conda "kubernetes-server=$kubernetes_version")
    install -t "$root/usr/local/bin" "$server/kubeadm" "$(conda "kubernetes-client=$kubernetes_version")/kubectl"
    for name in kube-apiserver kube-controller-manager kube-scheduler; do
      control_plane_image "registry.k8s.io/$name:v$kubernetes_version" "$server/$name" "$root/images/$name.tar"
    done
    control_plane_image "registry.k8s.io/etcd:$etcd_tag" "$(deb forky etcd-server)/usr/bin/etcd" "$root/images/etcd.tar"
    echo "v$kubernetes_version" | put "$root/kind/version"
    put "$root/kind/manifests/default-storage.yaml" <<'YAML'
{apiVersion: storage.k8s.io/v1, kind: StorageClass, metadata: {name: standard}, provisioner: kubernetes.io/no-provisioner}
YAML
    put "$root/usr/local/bin/entrypoint" <<'SCRIPT'
#!/bin/sh
mount --make-rshared /
mount -o remount,ro /sys
rm -f /etc/machine-id && systemd-machine-id-setup
# kind waits for this line.
echo "detected cgroup v1"
exec /sbin/init
SCRIPT
    chmod +x "$root/usr/local/bin/entrypoint"
    pack_image "$own_node_image" "$root" "$archive" \
      '{"Env":["PATH=/usr/local/bin:/usr/sbin:/usr/bin","container=docker"],"Entrypoint":["/usr/local/bin/entrypoint"],"StopSignal":"SIGRTMIN+3"}'
    rm -rf "$root"
  fi
  echo "$archive"
}

# A disk with Debian's newest kernel and its 6.12. Prints the directory, which has the kernels and an ssh key too.
guest_dir() {
  local packages=udev,containerd,runc,crun,containernetworking-plugins,openssh-server,bpftool,irqbalance,linux-image-cloud-amd64
  local dir root=$cache/guest-root stable
  # The name follows the packages, so that a cached disk which lacks one is not used.
  dir=$cache/guest-$kubernetes_version-$(sha256sum <<<"$packages" | cut -c1-8)
  if [[ ! -f $dir/disk.img ]]; then
    install_packages ssh-keygen:openssh-client mke2fs:e2fsprogs
    stable=$(suite_apt trixie apt-cache depends linux-image-cloud-amd64 | sed -n 's/.*Depends: \(linux-image-.*\)/\1/p')
    bootstrap forky "$root" "$packages,$stable" trixie
    add_kubernetes "$root" --hostname-override=numa
    rm -rf "$dir" && mkdir -p "$dir"
    ssh-keygen -q -t ed25519 -N '' -f "$dir/key"
    put "$root/root/.ssh/authorized_keys" <"$dir/key.pub"
    echo numa >"$root/etc/hostname"
    echo '/dev/vda / ext4 defaults 0 0' >"$root/etc/fstab"
    : >"$root/etc/resolv.conf"
    # QEMU's user network, whose addresses are fixed.
    printf '[Match]\nName=e*\n[Network]\nAddress=10.0.2.15/24\nGateway=10.0.2.2\n' | put "$root/etc/systemd/network/qemu.network"
    ln -sf /usr/lib/systemd/system/systemd-networkd.service "$root/etc/systemd/system/multi-user.target.wants/"
    # The tests start it when they want it.
    rm -f "$root"/etc/systemd/system/multi-user.target.wants/irqbalance.service
    cp "$root"/boot/{vmlinuz,initrd.img}-* "$dir"
    quietly mke2fs -t ext4 -d "$root" "$dir/disk.part" 6G
    mv "$dir/disk.part" "$dir/disk.img"
    rm -rf "$root"
  fi
  echo "$dir"
}
