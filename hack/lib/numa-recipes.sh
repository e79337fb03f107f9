# shellcheck shell=bash
# The section of hack/e2e-numa that runs the commands of docs/recipes.md as they stand there.
# shellcheck source=hack/lib/guest.sh
source "$(dirname "${BASH_SOURCE[0]}")/guest.sh"
# shellcheck source=hack/lib/manual.sh
source "$repo/hack/lib/manual.sh"

# Lets the API server reach kubelet, for kubectl exec and logs.
open_kubelet() {
  ip address add 10.0.2.15/32 dev lo
  ssh_guest -O forward -L 10.0.2.15:10250:127.0.0.1:10250
  on_node sh -c 'cat >>/var/lib/kubelet/config.yaml && systemctl restart kubelet' <<'YAML'
authentication: {anonymous: {enabled: true}}
authorization: {mode: AlwaysAllow}
YAML
  expect "kubectl exec works" "" kubectl exec web -- true
}

# fit_example NAME FILTER: gives its containers the guest's image and little memory, and then passes each through jq.
fit_example() {
  local stand_in=".image = \"$busybox_image\" | .resources.limits |= {cpu, memory: \"48Mi\"} | del(.volumeMounts)"
  kubectl create --dry-run=client -o json -f "$repo/examples/$1.yaml" |
    jq "(.spec.template.spec // .spec) |= (del(.volumes) | .hostNetwork = true | .terminationGracePeriodSeconds = 0
      | .containers[] |= ($stand_in | $2))" >"examples/$1.yaml"
}

recipes_without_a_cluster() {
  # The checks of the GitOps and sizing recipes.
  at_once "the values are valid" "# ok*" typed 'config check'
  at_once "the database fits a dpdk node" "*refused*none*" typed '--group dpdk'
  typed '> eight.yaml'
  at_once "seven of eight fit" "*fits       7 pods*refused    default/db-7/postgres*" typed 'threads=2 eight.yaml'
  at_once "and seven pass" "*refused*none*" typed 'replicas: 7'
  at_once "a pod with room to grow stays on one node" "*exclusive CPUs 16-19, NUMA node 1" typed 'grow-to.yaml'
}

recipes_with_devices() {
  # The random number generator stands in for the NIC and for the GPU.
  local device with_device
  device=$(on_node sh -c 'cd /sys/bus/pci/devices && grep -l 0x1005 */device | cut -d/ -f1')
  on_node sh -c "echo 1 >/sys/bus/pci/devices/$device/numa_node"
  with_device=".resources.limits.cpu = 2 | .env = [{name: \"PCIDEVICE_INTEL_COM_SRIOV\", value: \"$device\"}]"
  fit_example dpdk "$with_device | del(.command)"
  kubectl apply -f examples/dpdk.yaml >/dev/null && await dpdk
  at_once "the DPDK pod is on its device's NUMA node" "1?1" typed 'exec dpdk'
  delete dpdk
  fit_example gpu-job "$with_device | .command[2] |= sub(\"nvidia-smi.*\"; \"true\")"
  at_once "the GPU job ends" "*condition met" typed 'gpu-job.yaml &&'
  at_once "and was there too" "CPUs 4-5 on NUMA node 1" typed 'logs job'
  kubectl delete job trainer --cascade=foreground >/dev/null
}

recipes_for_one_pod() {
  fit_example database .
  at_once "the database starts" "*complete*" typed 'database.yaml &&'
  at_once "with two cores and their memory" "Cpus_allowed_list:	4-7?Mems_allowed_list:	1" typed '-c postgres'
  at_once "and its sidecar on the others" "*	0-3" typed '-c sidecar'
  kubectl delete statefulset db --cascade=foreground >/dev/null

  guaranteed filler 2 && guaranteed worker 2 '' 'cpu-files.corepin.nri: "true"' && delete filler
  at_once "a program reads its CPUs from a file" "4-5" typed 'exec worker'
  at_once "it is resized" "*patched" typed 'patch pod worker'
  expect "the file follows" 4-7 typed 'exec worker'
  at_once "as the kernel has it" 4-7 cpus worker
  delete worker

  configure '{trustedNamespaces: [default], reserved: {cpus: 0-1, namespaces: [kube-system, monitoring]}}'
  guaranteed router 2500m '' 'pool.corepin.nri: mixed'
  at_once "a mixed container has both its parts" "2-3 / 0-1,4-7" typed 'exec router'
  delete router
  kubectl create namespace monitoring >/dev/null
  kubectl config set-context --current --namespace monitoring >/dev/null
  retry "$patience" kubectl get serviceaccount default &>/dev/null
  burstable agent && await agent
  kubectl config set-context --current --namespace default >/dev/null
  at_once "a system pod is on the reserved CPUs" "*	0-1" typed 'monitoring agent'
  expect "and its node has no trouble" "*numa+( )active*" typed 'get cpumaps'
  delete --namespace monitoring agent
  configure 'version: 1'
}

recipes_for_the_chart() {
  at_once "homes are turned on" "*deployed*" typed 'shared.locality=numa'
  pod_of web-0 "containers: [$(container app 500m)]" && await web-0
  expect "a shared pod has one NUMA node" "*	@(0-3|4-7)" typed 'exec web-0'
  delete web-0

  # The guest is the recipe's worker-1. Its worker-2 is a Node without a machine.
  kubectl create -f - >/dev/null <<<'{"apiVersion": "v1", "kind": "Node", "metadata": {"name": "worker-2"}}'
  # shellcheck disable=SC2317 # the typed commands call it
  kubectl() { command kubectl "${@/#worker-1/numa}"; }
  at_once "node groups are added" "*deployed*" typed 'reuse-values -f'
  at_once "and the nodes labelled" "*labeled*labeled" eval "typed 'label node worker-1' && typed 'label node worker-2'"
  unset -f kubectl
  kubectl delete node worker-2 >/dev/null
  expect "the guest's pod is of its group" "NAME*NODE-GROUP?corepin-dpdk-*1/1*Running*numa*dpdk" typed 'get pods'
  expect "whose configuration is in force" "*whole-cores*" in_force
  # As docs/install.md says for groups without a node.
  # shellcheck disable=SC2317 # the typed command calls it
  helm() { command helm "$@" --filter name=corepin-dpdk-test; }
  at_once "and which pins" "*corepin-dpdk-test*Succeeded*" typed 'helm test'
  unset -f helm
  kubectl label node numa pool- >/dev/null
  install_chart --reset-values
  expect "the node is back in no group" "version: 1" in_force
}

recipes() {
  open_page "$repo/docs/recipes.md" "$work"
  mkdir "$work/recipes" "$work/bin"
  cp -r "$repo/examples" "$repo/deploy" "$work/recipes"
  tar -xOf "$COREPIN_IMAGE" layer.tar | tar -xO ./usr/bin/corepin >"$work/bin/corepin"
  chmod +x "$work/bin/corepin"
  pushd "$work/recipes" >/dev/null || return
  # In these commands `corepin` is the program on this machine, not the function that reaches the guest.
  local in_guest
  in_guest=$(declare -f corepin)
  unset -f corepin
  PATH=$work/bin:$PATH recipes_without_a_cluster
  eval "$in_guest"
  open_kubelet
  recipes_with_devices
  recipes_for_one_pod
  recipes_for_the_chart
  popd >/dev/null || return
  at_once "no command of the page is left out" "" not_typed
}
