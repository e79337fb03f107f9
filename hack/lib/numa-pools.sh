# shellcheck shell=bash
# The sections of hack/e2e-numa about homes, the reserved pool, mixed containers, room to grow and lending.
# They use its helpers, and its shared pod `web`.
# shellcheck disable=SC2154 # hack/e2e-numa has set the variables

# shared_pod NAME REQUEST LIMIT [SCRIPT [ANNOTATIONS]]
shared_pod() {
  pod_of "$1" "containers: [$(container app "$3" "${4-}" | sed "s/resources: {/resources: {requests: {cpu: $2}, /")]" "${5-}"
  await "$1"
}

# best_effort NAME
best_effort() { pod_of "$1" "containers: [{name: app, image: '$busybox_image', imagePullPolicy: Never}]" && await "$1"; }

crash_and_recover() {
  on_node kill -9 "$(on_node pgrep -xo corepin)"
  expect "corepin is back after kill -9" active status .state
}

homes() {
  shared_pod near 500m 3
  shared_pod far 100m 1
  configure 'shared: {locality: numa}'
  expect "a reload gives two shared pods a NUMA node each" "0-3 4-7" cpus near far
  guaranteed db 1
  at_once "a pinned start takes a CPU from one home, and leaves the other alone" "1 0,2-3 4-7" cpus db near far
  resize db 2
  expect "a home that would be too small for its limit is changed" "1-2 4-7 4-7" cpus db near far
  delete db
  crash_and_recover
  stays "nobody moves back, through an exit and a crash" "4-7 4-7" cpus near far
  at_once "status names the home" "1" status '.containers[] | select(.pod == "near") | .home.nodes'
  expect "verify agrees" "ok *" corepin verify
  configure 'version: 1'
  expect "another reload ends the homes" "0-7 0-7" cpus near far
  delete near far
}

more_pools() {
  configure '{reserved: {cpus: 0-1, namespaces: [default, kube-system]}, trustedNamespaces: [default]}'
  expect "a pod of a reserved namespace runs on the reserved CPUs" "0-1" cpus web
  # shellcheck disable=SC2016 # the node's shell expands it
  at_once "corepin itself does not" "0-7" on_node sh -c 'look allowed $(pgrep -xo corepin)'
  guaranteed db 2 '' 'grow-to.corepin.nri: "4"'
  at_once "a whole-CPU pod there is pinned, and with grow-to where four fit" "4-5" cpus db
  configure '{reserved: {cpus: 0-1}, trustedNamespaces: [default]}'
  guaranteed mixed 2500m '' 'pool.corepin.nri: mixed'
  at_once "a mixed pod of 2500m has two CPUs that others lack, and the shared pool" "0-3,6-7 0-1,6-7" cpus mixed web
  at_once "and no quota" "max max" quotas mixed
  at_once "its environment names both parts" "COREPIN_CPUS=2-3 COREPIN_SHARED_CPUS=0-1,6-7" \
    on_node sh -c "tr '\\0' '\\n' </proc/$(look pid mixed)/environ | grep '^COREPIN.*CPUS' | sort | xargs"
  resize db 4
  expect "the first grows on its own node, and the mixed pod leaves those CPUs" "4-7 0-3 0-1" cpus db mixed web
  expect "its status shows that" "4 4 0 *" size db
  on_node rm /var/lib/corepin/state.json
  crash_and_recover
  stays "a crash moves nobody" "4-7 0-3 0-1" cpus db mixed web
  resize db 1
  expect "a shrink keeps a CPU that it began with" "4 0-3,5-7" cpus db mixed
  resize mixed 1500m
  expect "a mixed pod is resized" "0-3,5-7 0-1,3,5-7" cpus mixed web
  shared_pod agent 10m 1 '' 'pool.corepin.nri: reserved'
  at_once "a trusted pod chooses the reserved CPUs" "0-1" cpus agent
  expect "verify agrees" "ok *" corepin verify
  delete db mixed agent
  configure 'version: 1'
}

lending() {
  configure 'lending: spare'
  best_effort batch
  # It keeps three CPUs busy while the file is there.
  guaranteed owner 4 'for i in 1 2 3; do (while sleep 2; do while [ -e /busy ]; do :; done; done) & done; wait'
  local root
  root=/proc/$(look pid owner)/root
  expect "an idle owner of two cores lends one, with both its threads, to BestEffort alone" "4-7 0-3,6-7 0-3" cpus owner batch web
  expect "status says so, and verify agrees" "6-7 ok *" lent_and_verified
  on_node touch "$root/busy"
  expect "a busy owner has it back" "0-3" cpus batch
  on_node rm "$root/busy"
  expect "and lends it again" "0-3,6-7" cpus batch
  on_node systemctl restart kubelet
  local process
  process=$(on_node systemctl show --property MainPID --value kubelet)
  # A kubelet that cannot set up its cgroups exits only after some seconds, and is then started again.
  watch_for=30 stays "kubelet restarts during a loan, and keeps running" "${process/#0/none}" \
    on_node systemctl show --property MainPID --value kubelet
  guaranteed db 2
  at_once "and starts a pinned pod, on whose CPUs nobody is" "2-3 0-1*" cpus db batch
  configure 'lending: none'
  expect "a reload ends the loan" "0-1" cpus batch
  delete owner batch db
}

lent_and_verified() { echo "$(status .pools.lent) $(corepin verify)"; }
