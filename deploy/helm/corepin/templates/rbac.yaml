{{- $serviceAccount := .Values.serviceAccount | default dict }}
{{- if dig "create" true $serviceAccount }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "corepin.serviceAccount" . }}
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "corepin.labels" . | nindent 4 }}
  {{- with $serviceAccount.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- else if not $serviceAccount.name }}
{{- fail "serviceAccount.create is false; give the account's name in serviceAccount.name" }}
{{- end }}
{{- if include "corepin.usesApi" . }}
{{- $cpuMap := include "corepin.cpuMap" . }}
{{- $taint := include "corepin.startupTaint" . }}
{{- $condition := include "corepin.nodeCondition" . }}
{{- $restores := include "corepin.restoresOnUninstall" . }}
{{- $name := printf "%s:%s" .Release.Namespace (include "corepin.name" .) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  labels:
    {{- include "corepin.labels" . | nindent 4 }}
rules:
  {{- if include "corepin.kubeletUrl" . }}
  - apiGroups: [""]
    resources: [nodes/configz]
    verbs: [get]
  {{- end }}
  {{- if or (include "corepin.kubeletUrl" .) .Values.nodeResourceTopology.enabled $cpuMap $taint $condition $restores (include "corepin.dra" .) }}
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
  {{- if $cpuMap }}
  - apiGroups: [corepin.nri]
    resources: [cpumaps]
    verbs: [get, create, update, delete]
  {{- end }}
  {{- if include "corepin.dra" . }}
  - apiGroups: [resource.k8s.io]
    resources: [resourceslices]
    verbs: [watch, create, patch, delete]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs: [get]
  {{- end }}
  {{- if $taint }}
  - apiGroups: [""]
    resources: [nodes]
    verbs: [patch]
  {{- end }}
  {{- if $condition }}
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
  {{- end }}
  {{- if include "corepin.reschedules" . }}
  - apiGroups: [""]
    resources: [pods]
    verbs: [delete]
  - apiGroups: [""]
    resources: [pods/status]
    verbs: [patch]
  {{- if .Values.events.enabled }}
  # The nodes share each owner's back-off through an Event.
  - apiGroups: [""]
    resources: [events]
    verbs: [get, patch]
  {{- end }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}
  labels:
    {{- include "corepin.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ $name }}
subjects:
  - kind: ServiceAccount
    name: {{ include "corepin.serviceAccount" . }}
    namespace: {{ .Release.Namespace }}
{{- if $restores }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "corepin.metadata" (list .) | nindent 2 }}
rules:
  - apiGroups: [apps]
    resources: [daemonsets]
    verbs: [list]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames:
      - {{ include "corepin.name" . }}
    verbs: [watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "corepin.metadata" (list .) | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ include "corepin.name" . }}
subjects:
  - kind: ServiceAccount
    name: {{ include "corepin.serviceAccount" . }}
    namespace: {{ .Release.Namespace }}
{{- end }}
{{- end }}
