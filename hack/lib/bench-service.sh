# shellcheck shell=bash
# `hack/bench service`: Redis in a Guaranteed pod of one CPU, beside batch pods, under each CPU manager in turn.
# shellcheck source=hack/lib/kind.sh
source "$(dirname "${BASH_SOURCE[0]}")/kind.sh"

redis_image=localhost/corepin-redis:1

# Debian's redis-tools has the server too, under another name, and starts no service.
redis_archive() {
  local archive=$cache/redis.tar root library
  if [[ ! -f $archive ]]; then
    install_packages redis-check-rdb:redis-tools
    root=$(mktemp -d) && chmod 755 "$root"
    install -D "$(command -v redis-check-rdb)" "$root/bin/redis-server"
    for library in $(ldd "$root/bin/redis-server" | grep -o '/[^ ]*'); do install -D "$library" "$root$library"; done
    pack_image "$redis_image" "$root" "$archive" '{"Env":["PATH=/bin"]}'
    rm -r "$root"
  fi
  echo "$archive"
}

# batch_pod NAME RESOURCES
batch_pod() {
  pod_of "$1" "containers: [{name: app, image: '$busybox_image', imagePullPolicy: Never, resources: {$2},
    command: [sh, -c, 'while :; do :; done']}]"
}

start_workloads() {
  pod_of redis "hostNetwork: true, containers: [{name: app, image: '$redis_image', imagePullPolicy: Never,
    resources: {limits: {cpu: 1, memory: 128Mi}}, command: [redis-server, --protected-mode, 'no', --save, '']}]"
  await redis
  # Enough of each class to fill the machine alone.
  local index
  batch=()
  for ((index = 0; index < $(nproc); index++)); do
    batch_pod "burstable-$index" 'requests: {cpu: 10m}'
    batch_pod "best-effort-$index" ''
    batch+=("burstable-$index" "best-effort-$index")
  done
  await "${batch[@]}"
}

# The files on this machine that count the batch pods' CPU time.
batch_counters() {
  local pod
  for pod in "${batch[@]}"; do
    grep -l "$(container_id "$pod")" /proc/[0-9]*/cgroup 2>/dev/null | sed 's/cgroup$/schedstat/' || true
  done
}

# Whether batch work can use the service's CPU: "shared", "BestEffort" or "nobody".
on_service_cpus() {
  local pod cpus=()
  for pod in redis burstable-0 best-effort-0; do cpus+=("$(on_node cat "$(cgroup_of "$pod")/cpuset.cpus")"); done
  if [[ ${cpus[0]} == "${cpus[1]}" ]]; then echo shared; elif [[ ${cpus[1]} != "${cpus[2]}" ]]; then echo BestEffort; else echo nobody; fi
}

# turn MANAGER EXPECTED: prints a line of measurements for each load.
turn() {
  local load counters
  start_workloads
  expect "$1: on the service's CPU: $2" "$2" on_service_cpus >&2
  mapfile -t counters < <(batch_counters)
  for load in 15 55; do
    "$driver" service "$address:6379" "$request_micros" "$load" "${COREPIN_BENCH_SECONDS:-12}" "$1" "${counters[@]}"
  done
  delete redis "${batch[@]}"
}

# service DRIVER: the program of benches/cost.
service() {
  local driver=$1 round
  kind_up "$COREPIN_IMAGE"
  quietly on_node ctr --namespace k8s.io images import - <"$(redis_archive)"
  address=$(kubectl get node "$node" -o 'jsonpath={.status.addresses[?(@.type=="InternalIP")].address}')
  start_workloads
  delete "${batch[@]}"
  request_micros=$("$driver" service-time "$address:6379")
  delete redis

  for ((round = 0; round < ${COREPIN_BENCH_ROUNDS:-5}; round++)); do
    turn "no manager" shared
    set_kubelet_policy static >&2
    turn "kubelet static" nobody
    set_kubelet_policy none >&2
    install_chart
    turn corepin nobody
    quietly helm uninstall corepin --namespace kube-system --wait
    install_chart --set config.lending=all
    turn "corepin lending" BestEffort
    quietly helm uninstall corepin --namespace kube-system --wait
  done >"$work/turns"
  echo "A request takes Redis $request_micros µs."
  "$driver" service-table <"$work/turns"
}
