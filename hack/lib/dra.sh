# shellcheck shell=bash
# What the kind and guest parts of hack/e2e-dra share.

# shellcheck disable=SC2034 # both parts use them
dra_gates=DRAConsumableCapacity=true,MutatingAdmissionPolicy=true policy_api=--runtime-config=admissionregistration.k8s.io/v1beta1=true

slices() { kubectl get resourceslices --field-selector spec.driver=cpu.corepin.nri "$@"; }
capacity() { slices -o 'jsonpath={.items[*].spec.devices[0].capacity.cpu.value}'; }
corepin() { on_node sh -c "/proc/\$(pgrep -xo corepin)/exe $*"; }
claims() { corepin status -o json | jq -r '[.claims[] | "\(.pod)=\(.cpus)"] | sort | join(" ")'; }
# with_capacity COMMAND...
with_capacity() { echo "$("$@") $(capacity)"; }
cpus() { on_node cat "$(cgroup_of "$1")/cpuset.cpus"; }
first_cpus() { on_node sh -c "cat /var/log/pods/*_$1_$(field "$1" '{.metadata.uid}')/app/0.log" | cut -f2; }

# claimed_size POD_SPEC_FIELDS [METADATA_FIELDS]: the size of the claim that the policy would give it, or "none".
claimed_size() {
  kubectl create --dry-run=server -o json -f - <<<"---
{apiVersion: v1, kind: Pod, metadata: {name: tried, ${2-}}, spec: {$1}}" |
    jq -r '.spec.resourceClaims[0].resourceClaimTemplateName // "none" | ltrimstr("corepin-cpus-")'
}
