#!/usr/bin/env bash
# `hack/e2e-dra guest`: claims on two NUMA nodes. Node 0 is CPUs 0-3, of which 0 is reserved, and node 1 is 4-7.
# shellcheck source=hack/lib/guest.sh
source "$(dirname "$0")/guest.sh"
# shellcheck source=hack/lib/dra.sh
source "$repo/hack/lib/dra.sh"

patience=240 retry_pause=1 pod_fields='hostNetwork: true,'
feature_gates=$dra_gates api_server_flags=("$policy_api")
guest_up newest "$COREPIN_IMAGE"
set_kubelet_policy none
install_chart --set 'dra.enabled=true,dra.namespaces={default},resources.requests.cpu=0'
expect "each NUMA node has a slice with what it can grant" "3 4" capacity
burstable web && await web

say "the recipe for a GPU, with a made-up one on NUMA node 1"
on_node sh -c 'cat >/usr/local/bin/made-up && chmod +x /usr/local/bin/made-up' <"$COREPIN_DRA_PROGRAMS"
on_node sh -c 'mkdir -p /etc/cdi && cat >/etc/cdi/gpu.yaml' <<<'{cdiVersion: 0.6.0, kind: example.com/gpu, devices: [{name: "0", containerEdits: {env: [GPU=on-node-1]}}]}'
on_node systemd-run --quiet /usr/local/bin/made-up gpu-driver
kubectl create -f - >/dev/null <<'YAML'
---
{apiVersion: resource.k8s.io/v1, kind: DeviceClass, metadata: {name: gpu.example.com},
  spec: {selectors: [{cel: {expression: 'device.driver == "gpu.example.com"'}}]}}
---
{apiVersion: resource.k8s.io/v1, kind: ResourceSlice, metadata: {name: gpus}, spec: {driver: gpu.example.com, nodeName: numa,
  pool: {name: numa, generation: 1, resourceSliceCount: 1},
  devices: [{name: gpu, attributes: {resource.kubernetes.io/numaNode: {int: 1}}}]}}
YAML
sed "s|registry.example/trainer|$busybox_image|; s|^  containers:|  hostNetwork: true\n  automountServiceAccountToken: false\n&|" \
  "$repo/examples/gpu-claim.yaml" | kubectl create -f - >/dev/null
await trainer
at_once "the pod has the GPU" "*GPU=on-node-1*" on_node sh -c "tr '\\0' ' ' </proc/\$(head -n 1 $(cgroup_of trainer)/cgroup.procs)/environ"
at_once "and CPUs on its NUMA node, though 2-3 would fit better" "4-5 0-3,6-7" echo "$(cpus trainer) $(cpus web)"

say "the scheduler sees NUMA nodes"
delete web
# The scheduler tries NUMA nodes in no fixed order, so only node 0 may have room.
on_node sh -c 'echo 0 >/sys/devices/system/cpu/cpu7/online'
expect "a CPU that goes offline leaves its slice" "3 3" capacity
guaranteed db 2
at_once "an unchanged pod gets a claim, and starts on it" "2-3 db=2-3 trainer=4-5" echo "$(first_cpus db) $(claims)"
on_node sh -c 'echo 1 >/sys/devices/system/cpu/cpu7/online'
expect "the CPU returns to its slice" "3 4" capacity
pod_of three "containers: [$(container app 3)]"
settles "one that fits the node and no NUMA node stays Pending" "*cannot allocate all claims*" field three '{.status.conditions[0].message}'
delete three
at_once "claims change no capacity" "3 4" capacity

say "resize"
resize db 3
expect "a pod grows past its claim, on its NUMA node" 1-3 cpus db
expect "which then has less for others" "2 4" capacity
resize db 4
expect "and no further" "*Refused*on NUMA node 0*" events db
resize db 1
expect "it shrinks, and its claim stays whole" "[1-3] 3 4" with_capacity cpus db
at_once "without a restart" 0 field db '{.status.containerStatuses[0].restartCount}'

say "a pod that loses its CPUs before kubelet gets to it"
on_node systemctl stop kubelet
kubectl create -f - >/dev/null <<<"---
{apiVersion: apps/v1, kind: Deployment, metadata: {name: loser}, spec: {selector: {matchLabels: {app: loser}}, template: {
  metadata: {labels: {app: loser}}, spec: {terminationGracePeriodSeconds: 1, $pod_fields containers: [$(container app 2)]}}}}"
losers() { kubectl get pods --selector app=loser -o "jsonpath={range .items[*]}$1{end}"; }
expect "is bound" numa losers '{.spec.nodeName}'
loser=$(losers '{.metadata.name}')
on_node sh -c 'echo 0 >/sys/devices/system/cpu/cpu7/online && systemctl start kubelet'
expect "the capacity follows the hotplug, and outlasts kubelet's restart" "3 3" capacity
expect "the pod is refused, and handed back" "*Degraded*Refused*Rescheduled*" events "$loser"
expect "its replacement waits in the scheduler" "Unschedulable" losers '{.status.conditions[0].reason}'
delete db
expect "and runs when there is room" "Running" losers '{.status.phase}'
at_once "on the other NUMA node" 2-3 first_cpus "$(losers '{.metadata.name}')"
at_once "corepin has never crashed" 0 corepin_restarts
echo "e2e-dra guest: $passed passed, 0 failed"
