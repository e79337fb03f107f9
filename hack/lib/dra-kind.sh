#!/usr/bin/env bash
# `hack/e2e-dra kind`: kubelet's side, the admission policies, and what a claim adds to a pod's start.
# shellcheck source=hack/lib/kind.sh
source "$(dirname "$0")/kind.sh"
# shellcheck source=hack/lib/dra.sh
source "$repo/hack/lib/dra.sh"

choose_engine "$@"
kind_up "$COREPIN_IMAGE"
# One CPU to grant, however many the machine has.
count=$(($(nproc) - 1))
with_dra=(--set "dra.enabled=true,config.reserved.count=$count")

say "a cluster without the feature gates"
at_once "the chart names the policy's gate" "*feature-gates=MutatingAdmissionPolicy=true*" \
  failing helm install corepin "$chart" --namespace kube-system --set 'dra.enabled=true,dra.namespaces={default}'
install_chart "${with_dra[@]}"
expect "status names the driver's" "*DRAConsumableCapacity is off*" corepin status -o json
at_once "and nothing is published" "" capacity
on_node sed -i -e '/--runtime-config=$/d' -e "/^    - kube-[a-z-]*$/a\\    - --feature-gates=$dra_gates" \
  -e "/^    - kube-apiserver$/a\\    - $policy_api" /etc/kubernetes/manifests/kube-{apiserver,controller-manager,scheduler}.yaml
patience=240 expect "with the gates on it publishes by itself" 1 capacity
kubectl create namespace plain >/dev/null
patience=180 install_chart "${with_dra[@]}" --set 'dra.namespaces={default}'

say "the policy"
app() { container "${2:-app}" "$1"; }
sidecar() { container sidecar "$1" '' 'restartPolicy: Always,'; }
expect "gives a Guaranteed pod a claim" 2 claimed_size "containers: [$(app 2000m)]"
at_once "for its pinned containers together" 3 claimed_size "containers: [$(app 2), $(app 1 b), $(app 500m c)]"
at_once "with a sidecar" 3 claimed_size "initContainers: [$(sidecar 1)], containers: [$(app 2)]"
at_once "and room for an init container beside the sidecars before it" "5 4" echo \
  "$(claimed_size "initContainers: [$(sidecar 1), $(app 4 init)], containers: [$(app 2)]")" \
  "$(claimed_size "initContainers: [$(app 4 init), $(sidecar 1)], containers: [$(app 2)]")"
at_once "also with CPU files" 1 claimed_size "containers: [$(app 1)]" 'annotations: {cpu-files.corepin.nri: "true"}'
leaves_alone() { at_once "leaves alone $1" none claimed_size "${@:2}"; }
kubectl create priorityclass high --value 1000 >/dev/null
leaves_alone "a fraction" "containers: [$(app 1500m)]"
leaves_alone "a Burstable pod" "containers: [$(app 1), {name: b, image: b}]"
leaves_alone "a pod past dra.maxCpus" "containers: [$(app 9)]"
leaves_alone "a huge one" "containers: [$(app 99999999999999999999)]"
leaves_alone "one with a device plugin's resource" "containers: [$(app 1 | sed 's|memory:|example.com/nic: 1, &|')]"
leaves_alone "one that skips the scheduler" "nodeName: $node, containers: [$(app 1)]"
leaves_alone "or has another" "schedulerName: other, containers: [$(app 1)]"
leaves_alone "one that may preempt" "priorityClassName: high, containers: [$(app 1)]"
leaves_alone "one with pod-level resources" "resources: {limits: {cpu: 2}}, containers: [$(app 1)]"
leaves_alone "one that opts out" "containers: [$(app 1)]" 'annotations: {pool.corepin.nri: shared}'
leaves_alone "a DaemonSet's" "containers: [$(app 1)]" 'ownerReferences: [{apiVersion: apps/v1, kind: DaemonSet, name: d, uid: u}]'
retry "$patience" kubectl get serviceaccount default --namespace plain &>/dev/null
leaves_alone "another namespace" "containers: [$(app 1)]" 'namespace: plain'
at_once "and a claim of the pod's own" mine claimed_size "resourceClaims: [{name: a, resourceClaimTemplateName: mine}], containers: [$(app 1)]"

leaves_alone "a Windows pod" "nodeSelector: {kubernetes.io/os: windows}, containers: [$(app 1)]"
kubectl delete resourceclaimtemplates --all >/dev/null
expect "and every pod of a namespace that has lost its templates" none claimed_size "containers: [$(app 1)]"
install_chart "${with_dra[@]}" --set 'dra.namespaces={default}'
expect "until helm upgrade" 1 claimed_size "containers: [$(app 1)]"

say "a pod with a claim"
burstable web && await web
guaranteed db 1
grant=$(first_cpus db)
at_once "starts on one CPU" "+([0-9])" echo "$grant"
at_once "which its claim holds" "db=$grant" claims
at_once "and its neighbour has left" "" lines_with "(^|[,-])$grant($|[,-])" cpus web
expect "the CpuMap has the claim" "db $grant" kubectl get cpumap "$node" -o 'jsonpath={.status.claims[0].pod} {.status.claims[0].cpus}'
at_once "and so has explain" "*claim db-corepin-cpus-*" kubectl corepin explain db --source cpumap
requests() { kubectl get --raw /metrics | awk '/^apiserver_request_total.*resource="resource(slices|claims)"/ && !/LIST|WATCH/ { sum += $NF } END { print sum }'; }
watch_for=70 stays "an idle node makes no request" "$(requests)" requests
at_once "and the capacity counts the claim in" 1 capacity

slice_uid() { slices -o 'jsonpath={.items[*].metadata.uid}'; }
before=$(slice_uid)
on_node systemctl restart kubelet
expect "kubelet's restart deletes the slice, and corepin makes another" "!($before|)" slice_uid
on_node sh -c 'pkill -STOP -x corepin && rm /var/lib/corepin/state.json && pkill -9 -x corepin'
expect "the claim outlives a crash that loses the state file" "db=$grant" claims
stays "and the capacity stays true" 1 capacity
reboot_node
patience=240 expect "after a reboot the pod runs again" "[1-9]" field db '{.status.containerStatuses[?(@.state.running)].restartCount}'
expect "on its claim from its first instruction" "*:?$grant" kubectl logs db
expect "which holds, as does the capacity" "db=$grant 1" with_capacity claims

say "the node's token"
pod_uid=$(kubectl get pods --namespace kube-system --selector app.kubernetes.io/name=corepin -o 'jsonpath={..metadata.uid}')
token=$(on_node sh -c "cat /var/lib/kubelet/pods/$pod_uid/volumes/kubernetes.io~projected/*/token")
kubectl config view --raw -o json | jq --arg token "$token" '.users[0].user = {token: $token}' >"$work/plugin"
# write_slice NAME NODE DRIVER POOL
write_slice() {
  kubectl --kubeconfig "$work/plugin" create --dry-run=server -f - <<<"---
{apiVersion: resource.k8s.io/v1, kind: ResourceSlice, metadata: {name: $1-corepin-numa-9},
  spec: {nodeName: $2, driver: $3, pool: {name: $4/numa-9, generation: 1, resourceSliceCount: 1}}}"
}
expect "may write a slice of its own" "*created*" write_slice "$node" "$node" cpu.corepin.nri "$node"
denied="*denied*own driver's ResourceSlices*"
at_once "and none of another node" "$denied" failing write_slice other other cpu.corepin.nri other
at_once "nor with its name" "$denied" failing write_slice other "$node" cpu.corepin.nri "$node"
at_once "nor in its pool" "$denied" failing write_slice "$node" "$node" cpu.corepin.nri other
at_once "nor of another driver" "$denied" failing write_slice "$node" "$node" gpu.example.com "$node"
kubectl create -f - >/dev/null <<<"---
{apiVersion: resource.k8s.io/v1, kind: ResourceSlice, metadata: {name: other-corepin-numa-0},
  spec: {nodeName: other, driver: cpu.corepin.nri, pool: {name: other/numa-0, generation: 1, resourceSliceCount: 1}}}"
at_once "nor delete another node's" "$denied" failing kubectl --kubeconfig "$work/plugin" delete --raw \
  /apis/resource.k8s.io/v1/resourceslices/other-corepin-numa-0
kubectl delete resourceslice other-corepin-numa-0 --ignore-not-found >/dev/null

say "a claim that kubelet never unprepares"
on_node sh -c 'systemctl stop kubelet && rm /var/lib/kubelet/dra_manager_state'
kubectl delete pod db --force &>/dev/null
on_node systemctl start kubelet
unused() { corepin status -o json | jq -r '.claims[].unused'; }
expect "is held at first, without its pod" "$grant" unused
patience=200 expect "and ends when corepin has asked the API server" "" claims

say "a pod without a claim"
pod_fields="nodeName: $node," guaranteed plain 1
expect "takes its CPU out of the capacity" "" capacity
delete plain
expect "until it ends" 1 capacity

say "from a pod's creation until it runs"
# start_time NAMESPACE: in milliseconds.
start_time() {
  local created
  kubectl config set-context --current --namespace "$1" >/dev/null
  created=$(date +%s%3N)
  guaranteed timed 1
  echo $(($(date +%s%3N --date "$(kubectl logs timed --timestamps | cut -d' ' -f1)") - created))
  delete timed
  expect "the CPU is free again" " 1" with_capacity kubectl get resourceclaims -o name >/dev/null
}
for _ in {1..15}; do
  for namespace in plain default; do start_time "$namespace" >>"$work/$namespace"; done
done
sort -n "$work/plain" | paste - <(sort -n "$work/default") | awk '
  { plain[NR] = $1; claimed[NR] = $2 }
  END {
    printf "| Without a claim | With one | Ratio |\n|--:|--:|--:|\n"
    printf "| %d ms (%d–%d) | %d ms (%d–%d) | %.2f |\n", plain[8], plain[1], plain[NR], claimed[8], claimed[1], claimed[NR], claimed[8] / plain[8]
  }'

quietly helm uninstall corepin --namespace kube-system
expect "after an uninstall there is no slice" "" capacity
at_once "and no socket" "" on_node find /var/lib/kubelet/plugins /var/lib/kubelet/plugins_registry -type s
echo "e2e-dra kind: $passed passed, 0 failed"
