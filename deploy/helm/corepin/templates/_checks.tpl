{{/* What values.schema.json cannot check. hack/check-chart compares the verdicts with `corepin config check`. */}}
{{- define "corepin.checkValues" -}}
{{- include "corepin.checkConfig" (list "config" .Values.config) -}}
{{- if and .Values.podMonitor.enabled (not (include "corepin.servesMetrics" .)) -}}
  {{- fail "podMonitor.enabled has nothing to scrape while metrics.enabled is false; change one of them" -}}
{{- end -}}
{{- $names := list -}}
{{- range $index, $group := .Values.nodeGroups -}}
  {{- if has $group.name $names -}}
    {{- fail (printf "nodeGroups: two groups are named %s; rename one" $group.name) -}}
  {{- end -}}
  {{- $names = append $names $group.name -}}
  {{- if gt (len (print $.Release.Name "-" $group.name)) 63 -}}
    {{- fail (printf "nodeGroups: the label %s-%s is longer than 63 characters; shorten the group's name" $.Release.Name $group.name) -}}
  {{- end -}}
  {{- range $key, $value := $.Values.nodeSelector -}}
    {{- if ne (dig $key $value $group.nodeSelector) $value -}}
      {{- fail (printf "nodeGroups: %s selects nodes outside the release's nodeSelector (%s: %s); remove that label from one of the two" $group.name $key $value) -}}
    {{- end -}}
  {{- end -}}
  {{- include "corepin.checkConfig" (list (printf "nodeGroups[%d].config" $index) $group.config) -}}
{{- end -}}
{{- end }}

{{/* Takes the value's path and a configuration. */}}
{{- define "corepin.checkConfig" -}}
{{- $path := index . 0 -}}
{{- $config := index . 1 | default dict -}}
{{- if gt (len (toYaml $config)) (mul 256 1024) -}}
  {{- fail (printf "%s is larger than 256 KiB, which is the most that corepin reads; shorten it" $path) -}}
{{- end -}}
{{- $reserved := $config.reserved | default dict -}}
{{- if not (kindIs "invalid" $reserved.cpus) -}}
  {{- if not (kindIs "invalid" $reserved.count) -}}
    {{- fail (printf "%s.reserved has both cpus and count; keep one" $path) -}}
  {{- end -}}
  {{- include "corepin.checkCpuList" (list (print $path ".reserved.cpus") $reserved.cpus) -}}
{{- end -}}
{{- end }}

{{/* Takes the value's path and a CPU list: a number, a string, or a list of those. */}}
{{- define "corepin.checkCpuList" -}}
{{- $path := index . 0 -}}
{{- $list := index . 1 | join "," | trim -}}
{{- if not $list -}}
  {{- fail (printf "%s is empty; name at least one CPU, or remove the key" $path) -}}
{{- end -}}
{{- range $part := splitList "," $list -}}
  {{- if not (regexMatch `^\s*[0-9]+\s*(-\s*[0-9]+\s*)?$` $part) -}}
    {{- fail (printf "%s: %q is not a CPU number or range; write a list such as \"0-3,8\"" $path $part) -}}
  {{- end -}}
  {{- $ends := nospace $part | splitList "-" -}}
  {{- $low := first $ends | float64 -}}
  {{- $high := last $ends | float64 -}}
  {{- if gt $low $high -}}
    {{- fail (printf "%s: the range %q runs backwards; put the lower number first" $path $part) -}}
  {{- else if gt $high 8191.0 -}}
    {{- fail (printf "%s: %q is past the highest supported CPU, 8191" $path $part) -}}
  {{- end -}}
{{- end -}}
{{- end }}
