# shellcheck shell=bash
# The sections of hack/e2e-numa about what corepin mounts into containers. They use its helpers, and its shared pod `web`.
# shellcheck source=hack/lib/guest.sh
source "$(dirname "${BASH_SOURCE[0]}")/guest.sh"

install_pin_threads() {
  [[ ! -e $work/pin-threads ]] || return 0
  quietly rustc --edition 2024 -C panic=abort -C strip=symbols -C target-feature=+crt-static -o "$work/pin-threads" "$repo/tests/data/pin-threads.rs"
  on_node sh -c 'mkdir -p /opt/tools && cat >/opt/tools/pin-threads && chmod 755 /opt/tools/pin-threads' <"$work/pin-threads"
}

# threaded_pod NAME METADATA CONTAINER_NAME CPU MODE: it runs pin-threads, and not as root.
threaded_pod() {
  local fields='securityContext: {runAsUser: 107}, volumeMounts: [{name: tools, mountPath: /tools, readOnly: true}],'
  kubectl create -f - >/dev/null <<<"---
{apiVersion: v1, kind: Pod, metadata: {name: $1, $2}, spec: {terminationGracePeriodSeconds: 0, hostNetwork: true,
  automountServiceAccountToken: false, volumes: [{name: tools, hostPath: {path: /opt/tools}}],
  containers: [$(container "$3" "$4" "exec /tools/pin-threads $5 $1" "$fields")]}}"
}

# threads POD: where each may run by /proc, as "MAIN / OTHERS".
threads() {
  # shellcheck disable=SC2016 # the guest's shell expands it
  on_node sh -c 'cd /proc/$(pgrep -of "^/tools/pin-threads .* $0$") && grep -h Cpus_allowed_list status task/*/status' "$1" |
    cut -f2 | { read -r main && echo "$main / $(awk -v main="$main" '$0 != main || seen++' | sort -n | xargs)"; }
}

# cpu_lists POD: "EXCLUSIVE|SHARED|NUMA_NODES" as the container sees them.
cpu_lists() { on_node sh -c "cd /proc/$(look pid "$1")/root/run/corepin && paste -d '|' exclusive shared numa-nodes"; }
cpu_file_dirs() { on_node sh -c 'ls /run/nri/corepin-mounts/cpu-files | wc -l'; }

restart_corepin_pod() {
  kubectl --namespace kube-system delete pods --selector app.kubernetes.io/name=corepin >/dev/null
  expect "corepin is back after a restart" active status .state
}

cpu_files() {
  local asks='cpu-files.corepin.nri: "true"'
  install_pin_threads
  configure 'trustedNamespaces: [default]'
  guaranteed filler 2
  threaded_pod db "annotations: {$asks}" app 2 follow && await db && delete filler
  expect "each of two threads has pinned itself to an exclusive CPU" "4-5 / 4 5" threads db
  at_once "the files name those and their NUMA node, and no others" "4-5||1" cpu_lists db
  resize db 4
  expect "after a resize to 4 there are four" "4-7 / 4 5 6 7" threads db
  restart_corepin_pod
  resize db 1
  expect "and after one to 1 there is one" "4 / 4" threads db
  expect "with no restart, which a missing or partial file would have caused" "1 1 0 *" size db
  delete db
  expect "the directory goes with its container" 0 cpu_file_dirs

  threaded_pod mixed "annotations: {$asks, pool.corepin.nri: mixed}" app 2500m follow && await mixed
  expect "a mixed container keeps its main thread on the shared CPUs" "0-1,4-7 / 2 3" threads mixed
  guaranteed four 4
  expect "which follows when the pool shrinks" "0-1 / 2 3" threads mixed
  delete four
  resize mixed 3500m
  expect "and a resize gives it a third hot thread" "0,4-7 / 1 2 3" threads mixed
  delete mixed

  # runc gives such a container a minute to start, which under emulation takes more than a small CPU limit.
  pod_fields='hostUsers: false,' pod_of mapped "containers: [$(container app 1500m 'cat /run/corepin/shared; exec sleep 1000000')]" "$asks"
  await mapped
  expect "a container in a user namespace reads its CPUs as its first act" "*stdout F 0-7" first_cpus mapped
  delete mapped
  configure 'version: 1'
}

# add_housekeeping CGROUP CPU: what virt-handler does for isolateEmulatorThread.
add_housekeeping() {
  on_node sh -es "$1" "$2" <<'SCRIPT'
cd "$1"
echo +cpuset >cgroup.subtree_control
mkdir housekeeping
echo threaded >housekeeping/cgroup.type
echo +cpuset >housekeeping/cgroup.subtree_control
echo "$2" >housekeeping/cpuset.cpus
for thread in $(cat cgroup.threads); do
  grep -q 'CPU .*KVM' "/proc/$thread/comm" || echo "$thread" >housekeeping/cgroup.threads
done
SCRIPT
}

# An audit has run when a cpuset that was tampered with is right again.
await_audit() {
  local before
  before=$(cpus web)
  on_node sh -c "echo 0 >$(cgroup_of web)/cpuset.cpus"
  expect "an audit has run" "$before" cpus web
}

kubevirt() {
  local label='labels: {kubevirt.io: virt-launcher}' cgroup
  install_pin_threads
  configure '{kubevirt: true, onShortage: share}'
  threaded_pod vm "$label" compute 4 vm && await vm
  expect "virt-launcher pins a vCPU to each of its CPUs but the last" "4-7 / 4 5 6" threads vm
  cgroup=$(cgroup_of vm/compute)
  add_housekeeping "$cgroup" 7
  at_once "virt-handler moves the emulator to a threaded child on that one" "7 / 4 5 6" threads vm
  await_audit
  at_once "an audit leaves every thread where it is" "7 / 4 5 6" threads vm
  restart_corepin_pod
  guaranteed db 2
  await_audit
  at_once "and so do a restart of corepin and a neighbour's start" "7 / 4 5 6" threads vm
  at_once "the child has kept its cpuset, and the neighbours are off the CPUs" "7 2-3 0-1" echo "$(on_node cat "$cgroup/housekeeping/cpuset.cpus") $(cpus db web)"
  expect "verify agrees" "ok *" corepin verify
  at_once "nothing of the machine was repaired" "" status '.history[] | select(.kind == "Repaired") | tostring | select(test("compute"))'
  delete db

  # That leaves one CPU to grant, while the scheduler still counts three.
  configure '{kubevirt: true, onShortage: share, reserved: {cpus: 0-2}}'
  threaded_pod second "$label" compute 2 vm
  expect "a machine that does not fit is refused, in spite of onShortage: share" "*Refused*" events second
  delete second
  guaranteed ordinary 2
  at_once "while another pod starts shared" "0-3" cpus ordinary
  at_once "and the first machine has not moved" "7 / 4 5 6" threads vm
  delete ordinary vm
  configure 'version: 1'
}
