# shellcheck shell=bash
# A kind cluster: the stock image where that can be pulled, and else one of our own.
# shellcheck source=hack/lib/pods.sh
source "$(dirname "${BASH_SOURCE[0]}")/pods.sh"

stock_node_image=docker.io/kindest/node:v$kubernetes_version
cluster=corepin-$$
node=$cluster-control-plane

# Set this before kind_up for more nodes than that one. They are $cluster-worker, $cluster-worker2 and so on.
workers=0

# For another node: node=NAME on_node COMMAND...
on_node() { "$engine" exec -i "$node" "$@"; }

# restart_kubelet FLAGS...: they follow kubeadm's own, in place of those of the last call.
restart_kubelet() {
  on_node sh -c "cd /var/lib/kubelet && cp -n kubeadm-flags.env kubeadm-flags.orig
    sed 's|\"\$| $*\"|' kubeadm-flags.orig >kubeadm-flags.env && systemctl restart kubelet"
}

# As after a power cut: nothing on the node is told. It comes back with the address that its certificates name.
reboot_node() {
  local before after
  before=$(node_address)
  quietly "$engine" restart --time 0 "$node"
  after=$(node_address)
  [[ $after == "$before" ]] || on_node ip address add "$before/32" dev eth0
}

node_address() { on_node ip -4 -o address show dev eth0 | awk -F '[ /]+' '{ address = $4 } END { print address }'; }

# choose_engine ARGUMENTS...: with our own image, runs the script again as root in namespaces of its own.
# Those have no network, so call `use_tools` before this.
choose_engine() {
  use_tools kind kubectl helm
  if [[ -n ${COREPIN_KIND_PRIVATE-} ]]; then
    engine=podman node_image=$own_node_image
    return
  fi
  for engine in docker podman; do
    if has "$engine" && "$engine" info &>/dev/null && timeout 600 "$engine" pull "$stock_node_image" &>/dev/null; then
      node_image=$stock_node_image
      return
    fi
  done
  say "$stock_node_image cannot be pulled, so a node image is built from Debian's packages"
  install_packages podman:podman runc:runc catatonit:catatonit iptables:iptables ip:iproute2 \
    /usr/lib/podman/netavark:netavark /usr/lib/podman/aardvark-dns:aardvark-dns
  as_root bash -c "source '$repo/hack/lib/node-image.sh' && busybox_archive && kind_node_archive" >/dev/null
  as_root env COREPIN_KIND_PRIVATE=1 unshare --net --mount "$0" "$@"
  exit
}

# A podman with its own storage and settings.
private_podman() {
  local archive
  archive=$(kind_node_archive)
  ip link set lo up
  mount -t tmpfs tmpfs /run
  # kind mounts it into the node.
  mkdir -p /lib/modules
  export CONTAINERS_CONF=$work/containers.conf CONTAINERS_STORAGE_CONF=$work/storage.conf
  printf '[storage]\ndriver = "overlay"\ngraphroot = "%s"\nrunroot = "/run/storage"\n' "$work/storage" >"$CONTAINERS_STORAGE_CONF"
  cat >"$CONTAINERS_CONF" <<TOML
[containers]
# The default of 2048 ends containerd below 100 pods.
pids_limit = 0
default_ulimits = ["nofile=16384:16384", "nproc=8192:8192"]
[engine]
cgroup_manager = "cgroupfs"
events_logger = "file"
runtime = "runc"
[network]
network_backend = "netavark"
network_config_dir = "$work/networks"
TOML
  quietly podman load --input "$archive"
}

cluster_config() {
  cat <<YAML
kind: Cluster
apiVersion: kind.x-k8s.io/v1alpha4
${cluster_fields-}
nodes:
  - role: control-plane
$(for _ in $(seq "$workers"); do echo '  - role: worker'; done)
kubeadmConfigPatches:
  - |
    kind: KubeletConfiguration
    kubeReserved: {cpu: 100m}
    maxPods: 250
YAML
  [[ $node_image == "$stock_node_image" ]] || cat <<YAML
  - |
    kind: ClusterConfiguration
    etcd: {local: {imageTag: $etcd_tag}}
networking: {disableDefaultCNI: true, kubeProxyMode: none}
YAML
}

kind_down() {
  local status=$?
  ((status == 0)) || [[ ! -s $KUBECONFIG ]] || kubectl --namespace kube-system logs daemonset/corepin --tail=30 >&2 || true
  [[ -z ${COREPIN_KEEP-} ]] || { say "KUBECONFIG=$KUBECONFIG; end process $$'s sleep to clean up" && { sleep infinity || true; }; }
  jobs -p | xargs -r kill 2>/dev/null || true
  kind delete cluster --quiet --name "$cluster" || true
  if [[ -n ${COREPIN_KIND_PRIVATE-} ]]; then
    umount --quiet "$work/storage/overlay" || true
    [[ -n $had_podman_cgroup ]] || remove_cgroup libpod_parent
  fi
  rm -rf "$work"
  exit "$status"
}

# kind_up IMAGE_ARCHIVE
kind_up() {
  work=$(mktemp -d -p "$cache")
  had_podman_cgroup=$(find /sys/fs/cgroup -maxdepth 2 -name libpod_parent)
  export KUBECONFIG=$work/kubeconfig KIND_EXPERIMENTAL_PROVIDER=$engine
  trap kind_down EXIT
  [[ -z ${COREPIN_KIND_PRIVATE-} ]] || private_podman
  # The kubectl plugin is the image's own binary.
  mkdir "$work/bin"
  tar -xOf "$1" layer.tar | tar -xO ./usr/bin/corepin >"$work/bin/kubectl-corepin"
  chmod +x "$work/bin/kubectl-corepin"
  PATH=$work/bin:$PATH
  say "creating a kind cluster from $node_image"
  cluster_config >"$work/kind.yaml"
  quietly kind create cluster --name "$cluster" --image "$node_image" --config "$work/kind.yaml"
  kubectl --namespace kube-system delete deployment coredns --ignore-not-found >/dev/null
  local archive name
  for name in $(kind get nodes --name "$cluster" 2>/dev/null); do
    for archive in "$1" "$(busybox_archive)"; do
      node=$name quietly on_node ctr --namespace k8s.io images import - <"$archive"
    done
  done
  quietly kubectl wait --for=condition=Ready nodes --all --timeout=120s
  retry 60 kubectl get serviceaccount default &>/dev/null
}
