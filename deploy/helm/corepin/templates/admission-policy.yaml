{{- /* RBAC cannot say "only your own node", so this policy does. It goes by the node's name in the pod's token. */}}
{{- $taint := include "corepin.startupTaint" . }}
{{- $changesNodesOrPods := or $taint (include "corepin.nodeCondition" .) (include "corepin.reschedules" .) }}
{{- $publishes := or (include "corepin.cpuMap" .) .Values.nodeResourceTopology.enabled }}
{{- $enabled := dig "enabled" true (.Values.admissionPolicy | default dict) }}
{{- $supported := semverCompare ">=1.30-0" .Capabilities.KubeVersion.Version }}
{{- if and $enabled $changesNodesOrPods (not $supported) }}
{{- fail "rescheduling, startupTaint and nodeCondition need Kubernetes 1.30 to confine each corepin to its own node; set admissionPolicy.enabled=false to grant their rights for the whole cluster" }}
{{- end }}
{{- if and $enabled $supported (or $changesNodesOrPods $publishes) }}
{{- $name := printf "%s.%s" (include "corepin.name" .) .Release.Namespace }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels:
    {{- include "corepin.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [corepin.nri], resources: [cpumaps], apiVersions: ["*"], operations: ["*"]}
      - {apiGroups: [topology.node.k8s.io], resources: [noderesourcetopologies], apiVersions: ["*"], operations: ["*"]}
      {{- if include "corepin.dra" . }}
      - {apiGroups: [resource.k8s.io], resources: [resourceslices], apiVersions: ["*"], operations: ["*"]}
      {{- end }}
      {{- if $changesNodesOrPods }}
      - {apiGroups: [""], resources: [nodes, nodes/status, pods/status, events], apiVersions: [v1], operations: [UPDATE]}
      - {apiGroups: [""], resources: [pods], apiVersions: [v1], operations: [DELETE]}
      {{- end }}
  matchConditions:
    - name: is-corepin
      expression: request.userInfo.username == "system:serviceaccount:{{ .Release.Namespace }}:{{ include "corepin.serviceAccount" . }}"
  variables:
    - name: ownNodes
      expression: request.userInfo.?extra[?"authentication.kubernetes.io/node-name"].orValue([])
    - name: old
      expression: dyn(oldObject)
    - name: new
      expression: dyn(object)
    - name: resource
      expression: request.resource.resource
    - name: isStatus
      expression: request.?subResource.orValue("") == "status"
    - name: objectsNode
      expression: 'variables.resource == "pods" ? variables.old.spec.?nodeName.orValue("") : request.?name.orValue("")'
    {{- if $changesNodesOrPods }}
    - name: ownCondition
      expression: 'variables.resource == "pods" ? "DisruptionTarget" : "CorepinReady"'
    {{- end }}
  validations:
    - message: corepin may change only what belongs to the node that its token was made for
      reason: Forbidden
      expression: variables.resource in ["events", "resourceslices"] || variables.objectsNode in variables.ownNodes
    {{- if include "corepin.dra" . }}
    - message: corepin may change only its own driver's ResourceSlices, of the node that its token was made for
      reason: Forbidden
      expression: >-
        variables.resource != "resourceslices" || [variables.old, variables.new].all(slice, slice == null ||
          slice.spec.driver == "cpu.corepin.nri" && slice.spec.?nodeName.orValue("") in variables.ownNodes &&
          slice.spec.pool.name.startsWith(slice.spec.nodeName + "/") &&
          slice.metadata.name.startsWith(slice.spec.nodeName + "-corepin-numa-"))
    {{- end }}
    {{- if $changesNodesOrPods }}
    - message: corepin may change only its own Events
      reason: Forbidden
      expression: variables.resource != "events" || request.name.startsWith("corepin-rescheduled-")
    - message: corepin may delete only a Pending pod that has a controller
      reason: Forbidden
      expression: >-
        variables.resource != "pods" || request.operation != "DELETE" ||
        variables.old.status.phase == "Pending" &&
        variables.old.metadata.?ownerReferences.orValue([]).exists(owner, owner.?controller.orValue(false))
    - message: corepin may not change the metadata of a Node or a pod
      reason: Forbidden
      expression: >-
        !(variables.resource in ["nodes", "pods"]) || request.operation != "UPDATE" ||
        ["labels", "annotations", "ownerReferences", "finalizers"].all(key,
          variables.new.metadata[?key] == variables.old.metadata[?key])
    - message: corepin may change nothing in a status but its own condition
      reason: Forbidden
      expression: >-
        !variables.isStatus ||
        [variables.old.status, variables.new.status].all(status, status.all(key,
          key == "conditions" || variables.new.status[?key] == variables.old.status[?key])) &&
        variables.new.status.?conditions.orValue([]).filter(condition, condition.type != variables.ownCondition) ==
        variables.old.status.?conditions.orValue([]).filter(condition, condition.type != variables.ownCondition)
    - message: corepin may change nothing in a Node's spec but to remove the start-up taint
      reason: Forbidden
      expression: >-
        variables.resource != "nodes" || variables.isStatus ||
        [variables.old.spec, variables.new.spec].all(spec, spec.all(key,
          key == "taints" || variables.new.spec[?key] == variables.old.spec[?key])) &&
        variables.new.spec.?taints.orValue([]) ==
        variables.old.spec.?taints.orValue([]).filter(taint, taint.key != {{ quote $taint }})
    {{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels:
    {{- include "corepin.labels" . | nindent 4 }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
{{- end }}
