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

# counters_of POD...: the files on this machine that count their processes' CPU time.
counters_of() {
  local pod
  for pod in "$@"; do
    grep -l "$(container_id "$pod")" /proc/[0-9]*/cgroup 2>/dev/null | sed 's/cgroup$/schedstat/' || true
  done
}

# run_daemons_on CPUS: kubelet, containerd and the node's other processes outside pods. PID 1 stays where it is,
# because runc makes the pods' cgroups below that one's.
run_daemons_on() {
  # shellcheck disable=SC2016 # the node's shell expands it
  on_node sh -ec 'if [ -e /sys/fs/cgroup/cgroup.controllers ]; then
      systemctl set-property --runtime system.slice "AllowedCPUs=$0"
      systemctl set-property --runtime kubelet.service "AllowedCPUs=$0"
    else
      cd /sys/fs/cgroup/cpuset && mkdir -p daemons && cat cpuset.mems >daemons/cpuset.mems && echo "$0" >daemons/cpuset.cpus
      for pid in $(grep -vx 1 cgroup.procs); do echo "$pid" >daemons/cgroup.procs 2>/dev/null || true; done
    fi' "$1"
  # shellcheck disable=SC2016 # likewise
  at_once "kubelet and containerd run on $1" "$1" \
    on_node sh -c 'for name in kubelet containerd; do grep Cpus_allowed_list /proc/$(pgrep -xo $name)/status; done | cut -f2 | uniq' >&2
}

# Whether batch work can use the service's CPU: "shared", "BestEffort" or "nobody".
on_service_cpus() {
  local pod cpus=()
  for pod in redis burstable-0 best-effort-0; do cpus+=("$(on_node cat "$(cgroup_of "$pod")/cpuset.cpus")"); done
  if [[ ${cpus[0]} == "${cpus[1]}" ]]; then echo shared; elif [[ ${cpus[1]} != "${cpus[2]}" ]]; then echo BestEffort; else echo nobody; fi
}

# measure NAME: prints a line of measurements for each load.
measure() {
  local load counters
  mapfile -t counters < <(counters_of redis "${batch[@]}")
  for load in 15 55; do
    "$driver" service "$address:6379" "$request_micros" "$load" "${COREPIN_BENCH_SECONDS:-10}" "$1" "${counters[@]}"
  done
}

# turn MANAGER EXPECTED
turn() {
  start_workloads
  run_daemons_on 0
  expect "$1: on the service's CPU: $2" "$2" on_service_cpus >&2
  measure "$1"
  run_daemons_on "$(</sys/devices/system/cpu/online)"
  [[ $1 != corepin ]] || measure "corepin, daemons anywhere"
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
  request_micros=$("$driver" service-time "$address:6379" "$(counters_of redis)")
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
