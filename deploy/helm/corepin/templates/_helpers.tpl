{{- define "corepin.name" -}}
{{- if contains "corepin" .Release.Name }}{{ .Release.Name }}{{ else }}{{ printf "%s-corepin" .Release.Name }}{{ end -}}
{{- end }}

{{- define "corepin.labels" -}}
{{- $own := dict "app.kubernetes.io/name" "corepin" "app.kubernetes.io/instance" .Release.Name -}}
{{- toYaml (merge $own (.Values.commonLabels | default dict)) -}}
{{- end }}

{{- define "corepin.serviceAccount" -}}
{{- (.Values.serviceAccount | default dict).name | default (include "corepin.name" .) -}}
{{- end }}

{{/* Takes the root context and any further labels. */}}
{{- define "corepin.metadata" -}}
{{- $root := index . 0 -}}
name: {{ include "corepin.name" $root }}
namespace: {{ $root.Release.Namespace }}
labels:
  {{- include "corepin.labels" $root | nindent 2 }}
  {{- range rest . }}{{ with . }}{{ toYaml . | nindent 2 }}{{ end }}{{ end }}
{{- end }}

{{- define "corepin.image" -}}
{{- with .Values.image.digest -}}
{{ $.Values.image.repository }}@{{ . }}
{{- else -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end -}}
{{- end }}

{{/*
The helpers below are empty for a feature that is off. They repeat the defaults of values.yaml, because an upgrade
with --reuse-values lacks every value that the installed chart did not have.
*/}}

{{- define "corepin.kubeletUrl" -}}
{{- $kubelet := .Values.kubelet | default dict -}}
{{- if dig "ask" true $kubelet }}{{ dig "url" "https://127.0.0.1:10250" $kubelet }}{{ end -}}
{{- end }}

{{- define "corepin.cpuMap" -}}
{{- if dig "enabled" true (.Values.cpuMap | default dict) }}true{{ end -}}
{{- end }}

{{- define "corepin.restoresOnUninstall" -}}
{{- if dig "enabled" true (.Values.restoreOnUninstall | default dict) }}true{{ end -}}
{{- end }}

{{/* The taint's key. */}}
{{- define "corepin.startupTaint" -}}
{{- $taint := .Values.startupTaint | default dict -}}
{{- if $taint.enabled }}{{ $taint.key | default "corepin.nri/not-ready" }}{{ end -}}
{{- end }}

{{- define "corepin.nodeCondition" -}}
{{- if (.Values.nodeCondition | default dict).enabled }}true{{ end -}}
{{- end }}

{{- define "corepin.containerMetrics" -}}
{{- if (.Values.metrics | default dict).containers }}true{{ end -}}
{{- end }}

{{/* Takes the root context, a key of the configuration and a value. "true" if any node group has that setting. */}}
{{- define "corepin.anyGroupHas" -}}
{{- $found := false -}}
{{- range include "corepin.groups" (index . 0) | fromJsonArray -}}
{{- if eq (toString (get .config (index $ 1))) (index $ 2) }}{{ $found = true }}{{ end -}}
{{- end -}}
{{- if $found }}true{{ end -}}
{{- end }}

{{/* With DRA, a pod that has lost a race for CPUs is handed back under every setting. */}}
{{- define "corepin.reschedules" -}}
{{- include "corepin.dra" . | default (include "corepin.anyGroupHas" (list . "onShortage" "reschedule")) -}}
{{- end }}

{{- define "corepin.dra" -}}
{{- if (.Values.dra | default dict).enabled }}true{{ end -}}
{{- end }}

{{- define "corepin.servesMetrics" -}}
{{- if dig "enabled" true (.Values.metrics | default dict) }}true{{ end -}}
{{- end }}

{{- define "corepin.usesApi" -}}
{{- $used := or .Values.events.enabled .Values.nodeResourceTopology.enabled -}}
{{- range list "kubeletUrl" "cpuMap" "startupTaint" "nodeCondition" "reschedules" "restoresOnUninstall" -}}
{{- if include (print "corepin." .) $ }}{{ $used = true }}{{ end -}}
{{- end -}}
{{- if $used }}true{{ end -}}
{{- end }}

{{/* A YAML list. A pod that did not tolerate the start-up taint could never remove it. */}}
{{- define "corepin.tolerations" -}}
{{- $tolerations := .Values.tolerations | default list -}}
{{- with include "corepin.startupTaint" . -}}
{{- $tolerations = append $tolerations (dict "key" . "operator" "Exists") -}}
{{- end -}}
{{- toYaml $tolerations -}}
{{- end }}
