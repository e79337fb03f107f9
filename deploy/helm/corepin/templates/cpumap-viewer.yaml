{{- if include "corepin.cpuMap" . }}
# All that `kubectl corepin status` and `explain` need. Nobody has it until you bind it.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ .Release.Namespace }}:{{ include "corepin.name" . }}-viewer
  labels:
    {{- include "corepin.labels" . | nindent 4 }}
rules:
  - apiGroups: [corepin.nri]
    resources: [cpumaps]
    verbs: [get, list, watch]
{{- end }}
