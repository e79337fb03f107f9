{{- define "corepin.name" -}}
{{- if contains "corepin" .Release.Name }}{{ .Release.Name }}{{ else }}{{ printf "%s-corepin" .Release.Name }}{{ end -}}
{{- end }}

{{- define "corepin.selector" -}}
app.kubernetes.io/name: corepin
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end }}

{{/* Takes the root context and any further labels. */}}
{{- define "corepin.metadata" -}}
{{- $root := index . 0 -}}
name: {{ include "corepin.name" $root }}
namespace: {{ $root.Release.Namespace }}
labels:
  {{- include "corepin.selector" $root | nindent 2 }}
  {{- range rest . }}{{ with . }}{{ toYaml . | nindent 2 }}{{ end }}{{ end }}
{{- end }}

{{/* Empty if kubelet is not asked. An upgrade with --reuse-values can lack the whole key. */}}
{{- define "corepin.kubeletUrl" -}}
{{- $kubelet := .Values.kubelet | default dict -}}
{{- if dig "ask" true $kubelet }}{{ dig "url" "https://127.0.0.1:10250" $kubelet }}{{ end -}}
{{- end }}

{{- define "corepin.usesApi" -}}
{{- if or (include "corepin.kubeletUrl" .) .Values.events.enabled .Values.nodeResourceTopology.enabled }}true{{ end -}}
{{- end }}
