# shellcheck shell=bash
# The sections of hack/e2e-numa about fences and idle threads. They use its helpers, and its shared pod `web`.
# shellcheck source=hack/lib/guest.sh
source "$(dirname "${BASH_SOURCE[0]}")/guest.sh"

install_fence_checks() {
  on_node sh -c 'cat >/usr/local/bin/fenced && chmod +x /usr/local/bin/fenced' <<'SCRIPT'
#!/bin/bash
shopt -s nullglob
cd /sys/fs/cgroup
case $1 in
  # What the kernel lets the host's three cgroups and kubelet's two use.
  cgroups) for dir in system.slice user.slice init.scope kubepods{.slice/kubepods-,/}b{urstable,esteffort}{.slice,}; do
    [[ ! -d $dir ]] || { read -r cpus <"$dir/cpuset.cpus.effective" && seen+=("$cpus"); }
  done ;;
  properties) mapfile -t seen < <(systemctl show --value -p AllowedCPUs system.slice user.slice init.scope kubepods-b{urstable,esteffort}.slice | grep .) ;;
  # The ticks that CPUs 2 and 3 spend on user programs, while this login shell runs eight busy loops for 5 s.
  time)
    user_ticks() { local name user nice; ticks=0; while read -r name user nice _; do [[ $name != cpu[23] ]] || ((ticks += user + nice)); done </proc/stat; }
    user_ticks; before=$ticks
    for _ in {1..8}; do (while ((SECONDS < 5)); do :; done) & done
    wait
    user_ticks; seen=("$((ticks - before))") ;;
esac
echo "${seen[*]}"
SCRIPT
}

fenced() { on_node fenced "$1"; }
five_times() { echo "$1 $1 $1 $1 $1"; }

fences() {
  install_fence_checks
  configure 'version: 1'
  expect "without a grant there is no fence" "$(five_times 0-7)" fenced cgroups
  on_node systemd-run --quiet --unit=busy sh -c 'while :; do :; done'
  at_once "and a service and a login shell get time on CPUs 2-3" "+([0-9])[0-9]" fenced time
  on_node systemctl kill --signal=STOP busy
  guaranteed db 2
  at_once "a pinned container's first process has exactly its grant" 2-3 first_cpus db
  at_once "the host's cgroups and kubelet's have left it" "$(five_times 0-1,4-7)" fenced cgroups
  on_node systemctl kill --signal=CONT busy
  at_once "the service and the shell get no tick there" 0 fenced time
  on_node systemctl stop busy
  at_once "verify finds no other process that could run there" "true 0" verify_others
  expect "systemd has been told" "$(five_times '0-1 4-7')" fenced properties
  fences_outlast_restarts
  fences_give_way
  delete db
  expect "with the last grant every fence ends" "$(five_times 0-7)" fenced cgroups
  expect "in systemd too" "" fenced properties
  expect "and its record goes" "" lines_with fences on_node ls /run/nri
}

fences_outlast_restarts() {
  keep_corepin_down
  expect "corepin is dead" "" lines_with '^corepin$' on_node ps -e -o comm=
  on_node sh -c 'systemctl daemon-reload && systemctl restart kubelet'
  burstable orphan && await orphan
  at_once "a Burstable pod that starts meanwhile has no cpuset, and is off the grant" " / 0-1,4-7" echo "$(look cpuset.cpus orphan) / $(first_cpus orphan)"
  on_node systemctl restart containerd
  at_once "the fences outlast a daemon-reload, and restarts of kubelet and containerd" "$(five_times 0-1,4-7)" fenced cgroups
  at_once "the node's capacity is whole" 8 kubectl get node numa -o 'jsonpath={.status.capacity.cpu}'
  pod_of late "containers: [$(container app 1)]"
  expect "after containerd's restart the boot plugin holds a pinned pod back" "*waits until corepin has started*" field late '{..waiting.message}'
  bring_corepin_back
  await late
  at_once "which starts on its grant, outside the fence that its runtime is in" 1 first_cpus late
  at_once "and so does an exec" 1 on_node sh -c "ctr -n k8s.io task exec --exec-id look $(container_id late) grep Cpus_allowed_list /proc/self/status | cut -f2"
  delete orphan late
}

fences_give_way() {
  on_node systemctl set-property --runtime user.slice AllowedCPUs=0-4
  expect "a fence keeps within the administrator's AllowedCPUs" "0-1,4-7 0-1,4 *" fenced cgroups
  on_node systemd-run --quiet --unit=bound --property=CPUAffinity=1 sleep 1000000
  resize db 3
  expect "a service that is bound to a CPU keeps it when that is granted" "0-1,4-7 0,4 0,4-7 0,4-7 0,4-7" fenced cgroups
  at_once "which is reported" "FenceIncomplete*bound.service*" status '.troubles[] | "\(.kind) \(.message)"'
  on_node systemctl stop bound
  expect "until it stops" "0,4-7 0,4 0,4-7 0,4-7 0,4-7" fenced cgroups
  configure 'fences: pods'
  expect "the administrator's value comes back" "0-7 0-4 0-7 0,4-7 0,4-7" fenced cgroups
  expect "in systemd too" "0-4 0 4-7 0 4-7" fenced properties
  on_node sh -c 'systemctl set-property --runtime user.slice AllowedCPUs=0-7 && systemctl set-property --runtime user.slice AllowedCPUs='
  configure 'trustedNamespaces: [default]'
  pod_of opted "containers: [$(container_with app 'requests: {cpu: 2}, limits: {cpu: 2}')]" 'pool.corepin.nri: exclusive' && await opted
  at_once "a Burstable pod with a grant gets through its own fence only" "4-5 / 0,6-7 0,6-7 0,6-7 0,4-7 0,6-7" echo "$(first_cpus opted) / $(fenced cgroups)"
  delete opted
}

one_thread() {
  guaranteed db 4 '' 'smt.corepin.nri: one-thread'
  at_once "a request of 4 runs on one thread of two cores, and nobody on the others" "4,6 0-3 0-3" echo "$(first_cpus db) $(cpus web) $(on_node look allowed 1)"
  at_once "verify agrees" "true 0" verify_others
  delete db
}

# Last, since it removes corepin.
uninstall() {
  install_fence_checks
  install_chart --reset-values
  kubectl --namespace kube-system delete pods --selector app.kubernetes.io/name=corepin >/dev/null
  expect "corepin is active" active status .state
  guaranteed db 2
  at_once "before, the host is fenced" "0-1,4-7 *" fenced cgroups
  quietly helm uninstall corepin --namespace kube-system
  expect "corepin's pod goes" "" kubectl get pods --namespace kube-system -o name
  at_once "helm uninstall has ended every fence" "*(0-7 )0-7" fenced cgroups
  at_once "and the pin" "0-7 0-7 200000 200000" echo "$(cpus db web) $(quotas db)"
  at_once "systemd has no property left" "" fenced properties
}
