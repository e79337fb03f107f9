# shellcheck shell=bash
# The sections of hack/e2e-numa about workloads that need special care. They use its helpers, and its shared pod `web`.
# shellcheck source=hack/lib/guest.sh
source "$(dirname "${BASH_SOURCE[0]}")/guest.sh"

# The handler `hooked` does what NVIDIA's legacy hook does: it opens devices, and tells neither runc nor systemd.
add_hooked_handler() {
  on_node sh -c 'cat >/usr/local/bin/open-devices && chmod +x /usr/local/bin/open-devices' <<'SCRIPT'
#!/bin/bash
set -e
[[ $(cat) =~ \"pid\":([0-9]+) ]]
IFS=: read -r _ _ cgroup <"/proc/${BASH_REMATCH[1]}/cgroup"
/usr/sbin/bpftool cgroup show "/sys/fs/cgroup$cgroup" | while read -r id kind _; do
  [[ $kind != cgroup_device ]] || /usr/sbin/bpftool cgroup detach "/sys/fs/cgroup$cgroup" cgroup_device id "$id"
done
SCRIPT
  on_node ctr oci spec | jq '.hooks.createRuntime = [{path: "/usr/local/bin/open-devices"}]' |
    on_node sh -c 'cat >/etc/containerd/hooked.json'
  on_node sh -c 'cd /etc/containerd && cp config.toml config.before && cat >>config.toml && systemctl restart containerd' <<'TOML'
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.hooked]
runtime_type = "io.containerd.runc.v2"
base_runtime_spec = "/etc/containerd/hooked.json"
options = { SystemdCgroup = true }
TOML
  expect "corepin is back after the restart of containerd" active status .state
  kubectl create -f - >/dev/null <<<'{"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": "hooked"}, "handler": "hooked"}'
}

remove_hooked_handler() {
  kubectl delete runtimeclass hooked >/dev/null
  on_node sh -c 'cd /etc/containerd && mv config.before config.toml && rm hooked.json /usr/local/bin/open-devices && systemctl restart containerd'
  expect "corepin is back after the restart of containerd" active status .state
}

hooked_pod() { pod_of "$1" "runtimeClassName: hooked, containers: [$2]"; }
gpu_container() { container "$1" "$2" '' 'env: [{name: NVIDIA_VISIBLE_DEVICES, value: all}],'; }

# devices_survive CONFIG: the pod `gpu` is running.
devices_survive() {
  configure "$1"
  # It has the hook but not the variable, so corepin moves it like any other.
  hooked_pod control "$(container app 100m)" && await control
  at_once "the hook opens a device that others lack" "open open closed" look device gpu control web
  hooked_pod trainer "$(gpu_container sidecar 100m), $(gpu_container app 2)" && await trainer
  at_once "all make way for a pinned start" "2-3 0-1,4-7 0-1,4-7 0-1,4-7" cpus trainer trainer/sidecar gpu control
  expect "whose quota is lifted at both levels" "max max" quotas trainer
  [[ $1 != *partitions* ]] || expect "and which is a partition" root look cpuset.cpus.partition trainer
  expect "that costs the control its device" closed look device control
  at_once "but no container with a GPU" "open open open" look device gpu trainer trainer/sidecar
  delete control trainer
  expect "the neighbour grows back" "0-7" cpus gpu
}

devices() {
  local config
  add_hooked_handler
  hooked_pod gpu "$(gpu_container app 100m)" && await gpu
  for config in 'enforcement: auto' 'enforcement: updates' 'enforcement: direct' 'partitions: root'; do
    devices_survive "$config"
  done
  # The new process also starts without the CAP_SYS_ADMIN that partitions took.
  configure 'version: 1'
  kubectl --namespace kube-system delete pods --selector app.kubernetes.io/name=corepin >/dev/null
  expect "corepin is back after a restart" active status .state
  guaranteed db 2
  at_once "and still moves it without harm" "0-1,4-7 open" echo "$(cpus gpu) $(look device gpu)"
  delete db gpu
  remove_hooked_handler
}

# pod_of_four NAME CONTAINERS: it is the pod that requests the CPUs.
pod_of_four() {
  local amounts='{cpu: "4", memory: 256Mi}'
  pod_of "$1" "resources: {requests: $amounts, limits: $amounts}, containers: [$2]" && await "$1"
}

# container_with NAME RESOURCES
container_with() { container "$1" 1 | sed "s/resources: {limits: {[^}]*}}/resources: {$2}/"; }

debugger_id() { field "$1" '{.status.ephemeralContainerStatuses[?(@.state.running)].containerID}' | sed 's|.*//||'; }

pod_level() {
  pod_of_four parts "$(container_with sidecar ''), $(container app 3)"
  at_once "an app of 3 and a bare sidecar hold their pod's 4 CPUs" "4-6 7 0-3" cpus parts parts/sidecar web
  at_once "with no quota on either, nor on the pod" "max max max" echo "$(look cpu.max parts/sidecar) $(quotas parts)"
  kubectl debug parts --profile=baseline --image="$busybox_image" --image-pull-policy=Never --container=debugger &>/dev/null
  expect "a debug container starts" "?*" debugger_id parts
  at_once "on the sidecar's CPU, and nobody moves" "7 4-6 7 0-3" echo "$(on_node look allowed "$(debugger_id parts)") $(cpus parts parts/sidecar web)"
  at_once "and there is still no quota" "max max max" echo "$(on_node look cpu.max "$(debugger_id parts)") $(quotas parts)"
  # corepin tells a pod's present request by this weight. kubelet's formula makes 157 of 4 CPUs, 39 of 1 and 79 of 2.
  at_once "the pod's weight is that of its own request" 157 look ../cpu.weight parts
  delete parts

  pod_of_four modest "$(container_with app 'requests: {cpu: 1}')"
  at_once "a request of 1 under the pod's limit of 4 runs on 4 CPUs" "4-7 4-7 0-3" echo "$(first_cpus modest) $(cpus modest web)"
  at_once "with no quota, and the pod's weight" "max max 157" echo "$(quotas modest) $(look ../cpu.weight modest)"
  delete modest

  guaranteed db 1
  at_once "an ordinary pod's weight is that of its containers" 39 look ../cpu.weight db
  resize db 2
  expect "and follows a resize" 79 look ../cpu.weight db
  delete db

  # The pod's weight by kubelet's formula is then that of 2 CPUs by runc's.
  pod_of twins "containers: [$(container one 2), $(container two 2), $(container app 200m)]" && await twins
  local before
  before=$(cpus twins/one twins/two)
  resize twins 450m
  expect "the sidecar of two pinned containers is resized" 174 look ../cpu.weight twins
  kubectl --namespace kube-system delete pods --selector app.kubernetes.io/name=corepin >/dev/null
  expect "corepin is back after a restart" active status .state
  stays "and both keep their own CPUs" "$before" cpus twins/one twins/two
  on_node sh -c 'rm /var/lib/corepin/state.json; pkill -9 -x corepin'
  expect "corepin is back without its state file" active status .state
  stays "and they still do" "$before" cpus twins/one twins/two
  delete twins
}
