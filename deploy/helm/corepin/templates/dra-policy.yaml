{{- /* Gives the pinned pods of dra.namespaces a claim. docs/dra.md says which pods it leaves alone, and why. */}}
{{- $dra := .Values.dra | default dict }}
{{- if $dra.namespaces }}
{{- $maxCpus := dig "maxCpus" 8 $dra | int }}
{{- $prefix := printf "%s-cpus-" (include "corepin.name" .) }}
{{- $name := printf "%s.%s" (include "corepin.name" .) .Release.Namespace }}
{{- $version := "v1" }}
{{- if semverCompare "<1.36-0" .Capabilities.KubeVersion.Version }}
{{- $version = "v1beta1" }}
{{- if not (.Capabilities.APIVersions.Has "admissionregistration.k8s.io/v1beta1") }}
{{- fail "dra.namespaces needs Kubernetes 1.36, or an API server with --feature-gates=MutatingAdmissionPolicy=true and --runtime-config=admissionregistration.k8s.io/v1beta1=true" }}
{{- end }}
{{- end }}
{{- range $namespace := $dra.namespaces }}
{{- range $size := untilStep 1 (add1 $maxCpus | int) 1 }}
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: {{ $prefix }}{{ $size }}
  namespace: {{ quote $namespace }}
  labels:
    {{- include "corepin.labels" $ | nindent 4 }}
spec:
  spec:
    devices:
      requests:
        - name: cpus
          exactly: {deviceClassName: cpu.corepin.nri, capacity: {requests: {cpu: {{ quote $size }}}}}
{{- end }}
{{- end }}
---
apiVersion: admissionregistration.k8s.io/{{ $version }}
kind: MutatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels:
    {{- include "corepin.labels" . | nindent 4 }}
spec:
  failurePolicy: Ignore
  reinvocationPolicy: Never
  paramKind: {apiVersion: resource.k8s.io/v1, kind: ResourceClaimTemplate}
  matchConstraints:
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: In, values: {{ toJson $dra.namespaces }}}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
  matchConditions:
    - name: goes-to-the-stock-scheduler
      expression: >-
        object.spec.?nodeName.orValue("") == "" &&
        object.spec.?schedulerName.orValue("default-scheduler") == "default-scheduler" &&
        !object.metadata.?ownerReferences.orValue([]).exists(owner, owner.kind == "DaemonSet")
    - name: preempts-nobody
      expression: object.spec.?priority.orValue(0) <= 0 || object.spec.?preemptionPolicy.orValue("") == "Never"
    - name: is-an-ordinary-pod
      expression: >-
        !has(object.spec.resourceClaims) && !has(object.spec.resources) && !has(object.spec.runtimeClassName) &&
        object.spec.?os.?name.orValue("linux") == "linux" &&
        object.spec.?nodeSelector[?"kubernetes.io/os"].orValue("linux") == "linux"
    - name: has-no-placement-of-its-own
      expression: >-
        object.metadata.?annotations.orValue({}).all(key,
          !key.contains("corepin.nri") || key.matches("^(cpu-files|lend|memory|quota|wake-latency)[.]"))
  variables:
    - name: init
      expression: dyn(object).spec.?initContainers.orValue([])
    - name: isPinned
      expression: >-
        (dyn(object).spec.containers + variables.init).all(container,
          ["cpu", "memory"].all(key, container.?resources.?limits[?key].hasValue() &&
            container.resources.?requests[?key] == container.resources.limits[?key] &&
            string(container.resources.limits[key]) != "0") &&
          container.resources.limits.all(key, !key.contains("/")))
    # The whole CPUs of each container, and 0 for one that is shared.
    - name: mainCpus
      expression: >-
        (dyn(object).spec.containers + variables.init.filter(container, has(container.restartPolicy)))
          .map(container, string(container.resources.limits.cpu)).map(cpu, cpu.matches("^[0-9]+$") ? int(cpu) : 0)
    - name: initCpus
      expression: >-
        variables.init.map(container, string(container.resources.limits.cpu))
          .map(cpu, cpu.matches("^[0-9]+$") ? int(cpu) : 0)
    # An init container ends before the next one starts, and only sidecars run beside it.
    - name: size
      expression: >-
        ([variables.mainCpus.sum()] + variables.init.transformList(last, _, variables.init.transformList(index, container,
          index == last || index < last && has(container.restartPolicy) ? variables.initCpus[index] : 0).sum())).max()
  mutations:
    - patchType: JSONPatch
      jsonPatch:
        expression: >-
          !variables.isPinned || variables.size < 1 || variables.size > {{ $maxCpus }} ? [] : [JSONPatch{
            op: "add", path: "/spec/resourceClaims",
            value: [{"name": "corepin-cpus", "resourceClaimTemplateName": {{ quote $prefix }} + string(variables.size)}]}]
---
apiVersion: admissionregistration.k8s.io/{{ $version }}
kind: MutatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels:
    {{- include "corepin.labels" . | nindent 4 }}
spec:
  policyName: {{ $name }}
  # A namespace that was deleted and made again has no templates until the next helm upgrade.
  paramRef: {name: {{ $prefix }}1, parameterNotFoundAction: Allow}
{{- end }}
