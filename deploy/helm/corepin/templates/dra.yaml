{{- $dra := .Values.dra | default dict }}
{{- if and $dra.namespaces (not $dra.enabled) }}
{{- fail "dra.namespaces needs dra.enabled; set that too" }}
{{- end }}
{{- if $dra.enabled }}
{{- if not (.Capabilities.APIVersions.Has "resource.k8s.io/v1") }}
{{- fail "dra.enabled needs the API resource.k8s.io/v1, which Kubernetes has from 1.34; upgrade the cluster" }}
{{- end }}
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: cpu.corepin.nri
  labels:
    {{- include "corepin.labels" . | nindent 4 }}
spec:
  selectors:
    - cel: {expression: device.driver == "cpu.corepin.nri"}
{{- end }}
