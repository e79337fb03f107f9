# shellcheck shell=bash
# The sections of hack/e2e-numa that restate what Kubernetes' test/e2e_node asks of kubelet's CPU manager.
# docs/reference/kubelet.md lists where corepin differs. They use the shared pod `web`.
# shellcheck source=hack/lib/guest.sh
source "$(dirname "${BASH_SOURCE[0]}")/guest.sh"

# grants POD[/CONTAINER]...: for each its number of CPUs, with a `'` for each core that it has only half of. It fails
# unless they, the reserved CPU 0 and `web` have no CPU in common but 0, and all eight between them.
grants() {
  cpus web "$@" | jq -Rr --arg half "'" '
    def numbers: [split(",")[] | split("-") | map(tonumber) | range(.[0]; .[-1] + 1)];
    split(" ") | map(numbers) | .[0] as $shared | .[1:] as $grants
    | if ($shared + ($grants | add) | sort) != [range(8)] or $shared[0] != 0 then error("CPUs \(.)") else $grants end
    | map("\(length)" + (group_by(. / 2 | floor) | map(select(length == 1) | $half) | join(""))) | join(" ")'
}

# pod_with NAME CPU...: its containers are c1, c2 and so on.
pod_with() {
  local index containers=
  for ((index = 2; index <= $#; index++)); do containers+="$(container "c$((index - 1))" "${!index}"),"; done
  pod_of "$1" "containers: [$containers]" && await "$1"
}

# resize_all POD CPU...: one request for all containers of a pod_with.
resize_all() {
  local index containers=
  for ((index = 2; index <= $#; index++)); do
    containers+="{name: c$((index - 1)), resources: {requests: {cpu: ${!index}}, limits: {cpu: ${!index}}}},"
  done
  kubectl patch pod "$1" --subresource resize --patch "spec: {containers: [$containers]}" >/dev/null
}

# metric SERIES...
metric() {
  local text series
  text=$(on_node bash -c 'exec 3<>/dev/tcp/10.0.2.15/9742; printf "GET /metrics HTTP/1.0\r\n\r\n" >&3; cat <&3')
  for series in "$@"; do awk -v name="corepin_$series" 'index($1, name) == 1 { sum += $2 } END { print sum + 0 }' <<<"$text"; done | xargs
}

kubelets_grants() {
  configure 'version: 1'
  at_once "a shared container has every CPU, the reserved one too" 0-7 cpus web
  pod_with one 1 && pod_with two 2 && pod_with three 3
  at_once "pods of 1, 2 and 3 have whole cores as far as they can" "1' 2 3'" grants one/c1 two/c1 three/c1
  at_once "and no quota" "max max max max" echo "$(quotas one/c1) $(quotas three/c1)"
  at_once "three CPUs are in one cache, which is one socket here" "[45]*" cpus three/c1
  delete one three
  pod_with other 2
  at_once "two pods of 2 have a core each" "2 2" grants two/c1 other/c1
  delete two other
  local first
  for first in "1'" "3'" 4; do
    pod_with pair "${first:0:1}" 2
    at_once "and so it is with containers of ${first:0:1} and 2 in one pod" "$first 2" grants pair/c1 pair/c2
    delete pair
  done

  pod_of staged "initContainers: [$(container first 1 true), $(container sidecar 1 '' 'restartPolicy: Always,')],
    containers: [$(container app 1)]" && await staged
  at_once "a sidecar takes over the init container's CPU, and the app has another" "1 1 [2-7]" \
    echo "$(first_cpus staged first) $(first_cpus staged sidecar) $(cpus staged)"
  delete staged
  pod_with pair 1 1
  local before
  before=$(cpus pair/c1 pair/c2)
  on_node kill -9 "$(look pid pair/c1)" "$(look pid pair/c2)"
  expect "a pod's containers are restarted" "1 1 true true" field pair '{..restartCount} {..ready}'
  at_once "on the same CPUs" "$before" cpus pair/c1 pair/c2
  delete pair
}

kubelets_options() {
  configure 'reserved: {strict: true}'
  expect "a strict reservation keeps shared containers off CPU 0" 1-7 cpus web
  guaranteed one 1
  at_once "and off a grant" "1 2-7" cpus one web
  delete one

  configure '{reserved: {strict: true}, placement: {smt: whole-cores}}'
  local counters=(pinning_requests_total pinning_errors_total 'grants_total{boundary="physical_cpu",aligned="true"}') before
  read -ra before < <(metric "${counters[@]}")
  guaranteed two 2
  at_once "with whole cores too, a pod of 2 has one" "2-3 1,4-7" cpus two web
  at_once "which counts as one aligned request" "$((before[0] + 1)) ${before[1]} $((before[2] + 1))" metric "${counters[@]}"
  at_once "and shows in the pools" "2 5" metric 'pool_cpus{pool="exclusive"' 'pool_cpus{pool="shared"'
  delete two
  expect "until it is gone" "0 7" metric 'pool_cpus{pool="exclusive"' 'pool_cpus{pool="shared"'
  pod_of odd "containers: [$(container app 1)]"
  expect "a pod of 1 is refused, and unlike with kubelet it waits" "Pending CreateContainerError" field odd '{.status.phase} {..waiting.reason}'
  at_once "which counts as an error" "[1-9]* [1-9]*" metric pinning_errors_total 'refusals_total{reason="whole_cores"}'
  delete odd

  configure 'placement: {smt: whole-cores}'
  guaranteed all 6
  before=("$(identities all)")
  on_node systemctl restart kubelet
  stays "a pod with every whole core outlives a restart of kubelet" 6 grants all
  at_once "as the same container" "${before[0]}" identities all
  delete all

  configure 'placement: {distribute: true}'
  guaranteed wide 6
  at_once "a distributed grant is even" "3 3" metric 'pool_cpus{pool="exclusive",numa_node="'{0,1}
  at_once "and of its size" "6''" grants wide
  delete wide
  configure 'version: 1'
}

kubelets_quotas() {
  pod_of idle "containers: [$(container_with app '')]"
  pod_of bursts "containers: [$(container_with c1 'requests: {cpu: 100m}, limits: {cpu: 500m}'),
    $(container_with c2 'requests: {cpu: 300m}, limits: {cpu: 1200m}')]"
  pod_with half 500m && pod_with both 500m 1 && await idle bursts
  at_once "a BestEffort pod has no quota" "max max" quotas idle
  at_once "a Burstable pod keeps all of its" "50000 120000 170000" echo "$(look cpu.max bursts/c1) $(quotas bursts/c2)"
  at_once "and so does a Guaranteed one with a fraction" "50000 50000" quotas half/c1
  expect "beside a pinned container the pod has none" "max max" quotas both/c2
  at_once "and the fraction keeps its own" 50000 look cpu.max both/c1
  delete idle bursts half both

  on_node sh -c 'cd /var/lib/kubelet && cp config.yaml before.yaml && cat >>config.yaml && systemctl restart kubelet' <<'YAML'
cpuCFSQuotaPeriod: 50ms
featureGates: {CustomCPUCFSQuotaPeriod: true}
YAML
  pod_with half 500m && guaranteed one 1
  at_once "with a period of 50 ms a fraction has half the quota" "25000 25000" quotas half/c1
  at_once "and one CPU is still one" "1' max max" echo "$(grants one) $(quotas one)"
  delete half one
  on_node sh -c 'cd /var/lib/kubelet && mv before.yaml config.yaml && systemctl restart kubelet'
}

# pod_level_of NAME REQUEST LIMIT FIELDS
pod_level_of() {
  pod_of "$1" "resources: {requests: {cpu: '$2', memory: 256Mi}, limits: {cpu: '$3', memory: 256Mi}}, $4" && await "$1"
}

kubelets_pod_level() {
  pod_level_of named 1 1 "containers: [$(container app 1)]"
  pod_level_of parts 3 3 "containers: [$(container c1 1), $(container c2 1), $(container_with bare '')]"
  at_once "each container has its CPU, and a bare one the rest of its pod's" "1' 1' 1' 1'" grants named parts/c1 parts/c2 parts/bare
  at_once "without a quota" "max max" quotas named
  delete named parts

  pod_level_of staged 2 2 "initContainers: [$(container first 1 true)], containers: [$(container app 1), $(container_with bare '')]"
  at_once "an init container adds nothing to its pod's CPUs" "1' 1'" grants staged staged/bare
  delete staged

  pod_level_of bursts 1 2 "containers: [$(container app 1)]"
  pod_level_of limited 2 2 "containers: [$(container_with app 'requests: {cpu: 0}, limits: {cpu: 1}')]"
  at_once "a Burstable pod is shared, as is a container with a limit above its request" "0-7 0-7" cpus bursts limited
  at_once "which keeps both quotas" "100000 200000" quotas limited
  delete bursts limited
  pod_level_of alike 1 1 "containers: [$(container_with app 'requests: {cpu: 0}, limits: {cpu: 1}')]"
  at_once "unlike with kubelet, one with no request and its pod's limit counts as bare" "1'" grants alike
  delete alike

  pod_level_of full 2 2 "containers: [$(container c1 1), $(container c2 1), $(container_with bare '')]"
  at_once "where nothing is left, a bare container is shared" "1' 1' $(cpus web)" echo "$(grants full/c1 full/c2) $(cpus full/bare)"
  delete full

  pod_level_of twins 2 2 "restartPolicy: Never, containers: [$(container_with c1 ''), $(container_with c2 '')]"
  on_node kill -9 "$(look pid twins/c2)"
  expect "one of two bare containers ends" 137 field twins '{..terminated.exitCode}'
  guaranteed late 1
  at_once "the other keeps the pod's CPUs beside a newcomer" "2 1'" grants twins/c1 late
  delete twins late
}

kubelets_resizes() {
  guaranteed db 2
  resize db 64Mi memory
  expect "a pod's memory is resized" 67108864 look memory.max db
  at_once "and it keeps its CPUs" 2-3 cpus db
  resize db 3
  expect "it grows by adding to them" "1-3 0,4-7" cpus db web
  resize db 1
  expect "unlike with kubelet, it can shrink below its first size" "1'" grants db
  at_once "onto one that it had" "[1-3]" cpus db
  delete db

  pod_with pair 2 2
  at_once "a pod's two containers share a NUMA node" "4-5 6-7" cpus pair/c1 pair/c2
  resize_all pair 2 4
  expect "one of them grows, and moves neither" "4-5 2-3,6-7" cpus pair/c1 pair/c2
  resize_all pair 3 2
  expect "and shrinks as the other grows" "3' 2" grants pair/c1 pair/c2
  at_once "neither leaves its own" "1,4-5 6-7" cpus pair/c1 pair/c2
  resize_all pair 3 1000
  expect "a size past the node's is infeasible" Infeasible field pair '{.status.conditions[?(@.type=="PodResizePending")].reason}'
  at_once "and changes nothing" "3' 2" grants pair/c1 pair/c2
  delete pair

  configure 'placement: {numa: single-numa-node}'
  guaranteed filler 2 && guaranteed db 2 && delete filler
  resize db 4
  expect "under single-numa-node a pod grows on its node" "4-7 0-3" cpus db web
  resize db 2
  expect "and shrinks there" "@(4-5|6-7)" cpus db
  delete db
  configure 'version: 1'
}
