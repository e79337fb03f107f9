# shellcheck shell=bash
# Pods and checks for the end-to-end tests. The caller defines `on_node COMMAND...`.
# shellcheck source=hack/lib/node-image.sh
source "$(dirname "${BASH_SOURCE[0]}")/node-image.sh"
# shellcheck source=hack/lib/checks.sh
source "$repo/hack/lib/checks.sh"

chart=$repo/deploy/helm/corepin
# Over WebSockets, `kubectl exec` now and then logs a race of its own into a check's output.
export KUBECTL_REMOTE_COMMAND_WEBSOCKETS=false
# More fields for every pod's spec, each with a trailing comma.
pod_fields=

# container NAME CPU [SCRIPT [FIELDS]]: its first act is to log where it may run.
container() {
  printf '{name: %s, image: "%s", imagePullPolicy: Never, %s resources: {limits: {cpu: "%s", memory: 48Mi}},
    command: [sh, -c, "grep Cpus_allowed_list /proc/self/status; %s"]}' \
    "$1" "$busybox_image" "${4-}" "$2" "${3:-exec sleep 1000000}"
}

# pod_of NAME SPEC_FIELDS [ANNOTATIONS]
pod_of() {
  kubectl create -f - >/dev/null <<<"---
{apiVersion: v1, kind: Pod, metadata: {name: $1, annotations: {${3-}}},
  spec: {terminationGracePeriodSeconds: 0, automountServiceAccountToken: false, $pod_fields $2}}"
}

await() { kubectl wait --for=condition=Ready --timeout="$((patience * 2))s" "${@/#/pod/}" >/dev/null; }

# guaranteed NAME CPU [SCRIPT [ANNOTATIONS]]
guaranteed() { pod_of "$1" "containers: [$(container app "$2" "${3-}")]" "${4-}" && await "$1"; }

# burstable NAME [SCRIPT]
burstable() { pod_of "$1" "containers: [$(container app 1 "${2-}" | sed 's/limits: {cpu: "1"/requests: {cpu: 1m/')]"; }

# Waits until kubelet has stopped the containers, which a grace period of 0 would not.
delete() { kubectl delete pod --grace-period=1 "$@" >/dev/null; }

# resize POD AMOUNT [RESOURCE]
resize() {
  local amounts="{${3:-cpu}: '$2'}"
  kubectl patch pod "$1" --subresource resize \
    --patch "spec: {containers: [{name: app, resources: {requests: $amounts, limits: $amounts}}]}" >/dev/null
}

# field POD JSONPATH
field() { kubectl get pod "$1" -o "jsonpath=$2"; }

# container_id POD[/CONTAINER]
container_id() {
  local name=app
  [[ $1 != */* ]] || name=${1#*/}
  field "${1%/*}" "{.status.containerStatuses[?(@.name=='$name')].containerID}" | sed 's|.*//||'
}

# cgroup_of POD[/CONTAINER] [CONTROLLER]
cgroup_of() {
  on_node sh -c "cd /sys/fs/cgroup; [ -e cgroup.controllers ] || cd ${2:-cpuset}; find \$PWD/kube* -maxdepth 4 -name '*$(container_id "$1")*'"
}

events() { kubectl get events --sort-by=.metadata.creationTimestamp --field-selector "source=corepin,involvedObject.name=$1" -o 'jsonpath={range .items[*]}{.reason}: {.message}{"\n"}{end}'; }

corepin_restarts() { kubectl --namespace kube-system get pods --selector app.kubernetes.io/name=corepin -o 'jsonpath={..restartCount}'; }

# These nodes have no kube-proxy.
api_on_loopback='extraEnv=[{"name":"KUBERNETES_SERVICE_HOST","value":"127.0.0.1"},{"name":"KUBERNETES_SERVICE_PORT","value":"6443"}]'

# install_chart HELM_FLAGS...
install_chart() {
  quietly helm upgrade --install corepin "$chart" --namespace kube-system --set-json "$api_on_loopback" "$@"
  rolled_out corepin
}

no_old_corepin() { [[ -z $(kubectl --namespace kube-system get pods --selector app.kubernetes.io/name=corepin -o 'jsonpath={..deletionTimestamp}') ]]; }

# rolled_out DAEMONSET: kubectl is content as soon as the new pods are ready, while they still wait for the old ones.
rolled_out() {
  quietly kubectl --namespace kube-system rollout status "daemonset/$1" --timeout="$((patience * 2))s"
  retry "$patience" no_old_corepin || die "an old pod of corepin's has not ended"
}

chart_image=localhost/corepin:$(sed -n 's/^appVersion: //p' "$chart/Chart.yaml")

# Kills it, and takes its image away so that it cannot come back.
keep_corepin_down() {
  on_node sh -c "ctr -n k8s.io images tag $chart_image localhost/aside:1 && ctr -n k8s.io images rm $chart_image && pkill -9 -x corepin" >/dev/null
}

bring_corepin_back() {
  on_node sh -c "ctr -n k8s.io images tag localhost/aside:1 $chart_image && ctr -n k8s.io images rm localhost/aside:1" >/dev/null
  # A new pod has no back-off to wait for.
  kubectl --namespace kube-system delete pods --selector app.kubernetes.io/name=corepin >/dev/null
}

# set_kubelet_policy static|none: as docs/migrate.md has it.
set_kubelet_policy() {
  on_node sh -c "systemctl stop kubelet && cd /var/lib/kubelet && rm -f cpu_manager_state &&
    sed -i '/^cpuManagerPolicy:/d' config.yaml && echo 'cpuManagerPolicy: $1' >>config.yaml && systemctl start kubelet"
  expect "kubelet's policy is $1" "*\"policyName\":\"$1\"*" on_node cat /var/lib/kubelet/cpu_manager_state
}
