# shellcheck shell=bash
# `hack/bench service`: Redis in a pod of one CPU, under each CPU manager in turn, beside each cause of a slow tail.
# shellcheck source=hack/lib/kind.sh
source "$(dirname "${BASH_SOURCE[0]}")/kind.sh"

redis_image=localhost/corepin-redis:2

# The disturbances are all there throughout a turn. Each is at work only while its file exists in the node's /causes.
burst_script() {
  cat <<'SCRIPT'
#!/bin/bash
# burst CAUSE COUNT BUSY_MS PERIOD_MS: so many processes, which begin together and each use that much CPU time.
for ((index = 0; index < $2; index++)); do
  (
    exec {never}<> <(:)
    while true; do
      pause=500
      if [[ -e /causes/$1 ]]; then
        read -r began _ </proc/self/schedstat
        while read -r used _ </proc/self/schedstat && ((used - began < $3 * 1000000)); do :; done
        pause=$(($4 - ${EPOCHREALTIME/./} / 1000 % $4))
      fi
      printf -v pause '0.%03d' "$pause"
      read -rt "$pause" -u "$never"
    done
  ) &
done
wait
SCRIPT
}

# Debian's redis-tools has the server too, under another name, and starts no service.
redis_archive() {
  local archive root library
  archive=$cache/redis-$(burst_script | sha256sum | cut -c1-8).tar
  if [[ ! -f $archive ]]; then
    install_packages redis-check-rdb:redis-tools
    root=$(mktemp -d) && chmod 755 "$root"
    install -D "$(command -v redis-check-rdb)" "$root/bin/redis-server"
    install -D /bin/bash "$root/bin/bash"
    burst_script | install /dev/stdin "$root/bin/burst"
    for library in $(ldd "$root"/bin/{redis-server,bash} | grep -oP '\s\K/\S*' | sort -u); do install -D "$library" "$root$library"; done
    pack_image "$redis_image" "$root" "$archive" '{"Env":["PATH=/bin"]}'
    rm -r "$root"
  fi
  echo "$archive"
}

# bench_pod NAME RESOURCES SCRIPT
bench_pod() {
  pod_of "$1" "hostNetwork: true, volumes: [{name: causes, hostPath: {path: /causes}}], containers: [{name: app,
    image: '$redis_image', imagePullPolicy: Never, resources: {$2}, command: [bash, -c, '$3'],
    volumeMounts: [{name: causes, mountPath: /causes}]}]"
}

# start_workloads REDIS_RESOURCES
start_workloads() {
  bench_pod redis "$1" 'burst throttling 2 90 770 & exec redis-server --protected-mode no --save ""'
  # The control plane and Redis leave no room for larger requests on a node of two CPUs.
  bench_pod neighbour-1 'requests: {cpu: 100m}' 'burst neighbours 4 20 1'
  bench_pod neighbour-2 'requests: {cpu: 100m}' 'burst neighbours 4 20 1'
  bench_pod batch '' "burst batch $(nproc) 20 1"
  await "${workloads[@]}"
}
workloads=(redis neighbour-1 neighbour-2 batch)

# counters_of POD: the files on this machine that count its processes' CPU time, the oldest process's first.
counters_of() {
  grep -l "$(container_id "$1")" /proc/[0-9]*/cgroup 2>/dev/null | sort -t/ -k3n | sed 's/cgroup$/schedstat/' || true
}

has_cgroup_v2() { on_node test -e /sys/fs/cgroup/cgroup.controllers; }

# imitate_fence CPUS: confines the node's processes outside pods, as cgroup v1 has no fences. PID 1 stays where it
# is, because runc makes the pods' cgroups below that one's.
imitate_fence() {
  # shellcheck disable=SC2016 # the node's shell expands it
  on_node sh -ec 'cd /sys/fs/cgroup/cpuset && mkdir -p daemons && cat cpuset.mems >daemons/cpuset.mems && echo "$0" >daemons/cpuset.cpus
    for pid in $(grep -vx 1 cgroup.procs); do echo "$pid" >daemons/cgroup.procs 2>/dev/null || true; done' "$1"
  # shellcheck disable=SC2016 # likewise
  at_once "the daemons run on $1" "$1" \
    on_node sh -c 'for pid in $(pgrep -f "burst host [1]") $(pgrep -xo kubelet); do grep Cpus_allowed_list /proc/$pid/status; done | cut -f2 | uniq' >&2
}

is_pinned() { [[ $(on_node cat "$(cgroup_of redis)/cpuset.cpus") != "$(on_node cat "$(cgroup_of neighbour-1)/cpuset.cpus")" ]] && echo pinned || echo shared; }

# measure CAUSE MANAGER: prints a line of measurements.
measure() {
  local counters
  mapfile -t counters < <(counters_of batch)
  on_node touch "/causes/$1"
  "$driver" service "$address:6379" "$request_micros" "${COREPIN_BENCH_SECONDS:-6}" "$1" "$2" "${counters[@]}"
  on_node rm "/causes/$1"
}

# turn MANAGER pinned|shared [REDIS_RESOURCES]
turn() {
  local cause
  start_workloads "${3:-$guaranteed_cpu}"
  expect "$1: Redis is $2" "$2" is_pinned >&2
  # kubelet moves the other pods up to 10 s late, and not all at once.
  [[ $1 != kubelet* ]] || sleep 10
  for cause in throttling neighbours host; do measure "$cause" "$1"; done
  if [[ $1 == corepin* ]] && ! has_cgroup_v2; then
    imitate_fence 0
    measure host "$1, fence imitated"
    imitate_fence "$(</sys/devices/system/cpu/online)"
  fi
  if [[ $1 == "corepin again" ]]; then
    measure batch corepin
    set_lending all >&2
    measure batch "corepin, lending: all"
  fi
  delete "${workloads[@]}"
}
guaranteed_cpu='limits: {cpu: 1, memory: 128Mi}'

set_lending() {
  install_chart --set "config.lending=$1"
  # Any change to the pod has kubelet refresh its volumes now.
  kubectl --namespace kube-system annotate pods --selector app.kubernetes.io/name=corepin refresh=1 >/dev/null
  expect "the batch pod borrows" "$(</sys/devices/system/cpu/online)" on_node cat "$(cgroup_of batch)/cpuset.cpus"
}

# service DRIVER: the program of benches/cost.
service() {
  local driver=$1 round
  kind_up "$COREPIN_IMAGE"
  quietly on_node ctr --namespace k8s.io images import - <"$(redis_archive)"
  address=$(kubectl get node "$node" -o 'jsonpath={.status.addresses[?(@.type=="InternalIP")].address}')
  burst_script | on_node sh -c 'mkdir /causes && cat >/usr/local/bin/burst && chmod +x /usr/local/bin/burst'
  # Idle CPUs poll, as cyclictest has them do. A hypervisor can take longer to wake one than anything measured here.
  on_node systemd-run --quiet sh -c 'exec >/dev/cpu_dma_latency && echo 0 && exec sleep infinity'
  on_node systemd-run --quiet /usr/local/bin/burst host 1 5 193
  on_node systemd-run --quiet /usr/local/bin/burst host 1 5 211
  start_workloads "$guaranteed_cpu"
  request_micros=$("$driver" service-time "$address:6379" "$(counters_of redis | head -n 1)")
  delete "${workloads[@]}"

  for ((round = 0; round < ${COREPIN_BENCH_ROUNDS:-5}; round++)); do
    turn "no manager" shared
    turn "no limit" shared 'requests: {cpu: 1}'
    set_kubelet_policy static >&2
    turn "kubelet static" pinned
    set_kubelet_policy none >&2
    install_chart
    turn corepin pinned
    turn "corepin again" pinned
    quietly helm uninstall corepin --namespace kube-system
    expect "corepin is gone" "" kubectl get pods --namespace kube-system --selector app.kubernetes.io/name=corepin -o name >&2
  done >"$work/turns"
  echo "A request takes Redis $request_micros µs."
  "$driver" service-table <"$work/turns"
}
