apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "corepin.metadata" (list .) | nindent 2 }}
{{- if include "corepin.usesApi" . }}
{{- $name := printf "%s:%s" .Release.Namespace (include "corepin.name" .) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  labels:
    {{- include "corepin.selector" . | nindent 4 }}
rules:
  {{- if include "corepin.kubeletUrl" . }}
  - apiGroups: [""]
    resources: [nodes/configz]
    verbs: [get]
  {{- end }}
  {{- if or (include "corepin.kubeletUrl" .) .Values.nodeResourceTopology.enabled }}
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get]
  {{- end }}
  {{- if .Values.events.enabled }}
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  {{- end }}
  {{- if .Values.nodeResourceTopology.enabled }}
  - apiGroups: [topology.node.k8s.io]
    resources: [noderesourcetopologies]
    verbs: [create, patch, delete]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}
  labels:
    {{- include "corepin.selector" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ $name }}
subjects:
  - kind: ServiceAccount
    name: {{ include "corepin.name" . }}
    namespace: {{ .Release.Namespace }}
{{- end }}
