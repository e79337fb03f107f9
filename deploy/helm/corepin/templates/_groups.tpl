{{/*
Every DaemonSet of the release, as a JSON list: one for each entry of nodeGroups, and last one for all other nodes.
Each has the fields name ("" for the last), fullname, selector, nodeSelector, affinity, config, paths and resources.
*/}}
{{- define "corepin.groups" -}}
{{- $groups := list -}}
{{- $others := dict "name" "" "config" .Values.config -}}
{{- range $group := append (.Values.nodeGroups | default list) $others -}}
  {{- $suffix := ternary "" (print "-" $group.name) (empty $group.name) -}}
  {{- /*
  A DaemonSet's selector cannot be changed, so the last one keeps the two labels that it has always had.
  The groups' pods get an instance label of their own, which that selector does not match.
  */ -}}
  {{- $selector := dict "app.kubernetes.io/name" "corepin" "app.kubernetes.io/instance" (print $.Release.Name $suffix) -}}
  {{- $nodeSelector := mergeOverwrite (dict) ($.Values.nodeSelector | default dict) ($group.nodeSelector | default dict) -}}
  {{- $affinity := include "corepin.affinityWithout" (list $.Values.affinity $group.name $nodeSelector $groups) | fromJson -}}
  {{- $groups = append $groups (dict
    "name" $group.name
    "fullname" (print (include "corepin.name" $) $suffix)
    "selector" $selector
    "nodeSelector" $nodeSelector
    "affinity" $affinity
    "config" ($group.config | default dict)
    "paths" (mergeOverwrite (dict) $.Values.paths ($group.paths | default dict))
    "resources" ($group.resources | default $.Values.resources)
  ) -}}
{{- end -}}
{{- toJson $groups -}}
{{- end }}

{{/*
Takes the user's affinity, a group's name, its node selector, and the groups before it. Returns, as JSON, that affinity
narrowed to the nodes that none of those groups selects, since two corepins cannot share a node.

A node is outside {a: 1, b: 2} if its a is not 1 or its b is not 2. In a node affinity "or" takes one term for each
alternative, so every earlier group multiplies the terms by the number of its labels.
*/}}
{{- define "corepin.affinityWithout" -}}
{{- $affinity := index . 0 | default dict | deepCopy -}}
{{- $name := index . 1 -}}
{{- $nodeSelector := index . 2 -}}
{{- $required := "requiredDuringSchedulingIgnoredDuringExecution" -}}
{{- $terms := dig "nodeAffinity" $required "nodeSelectorTerms" list $affinity | default (list dict) -}}
{{- range $earlier := index . 3 -}}
  {{- $canOverlap := true -}}
  {{- $alternatives := list -}}
  {{- range $key, $value := $earlier.nodeSelector -}}
    {{- if not (hasKey $nodeSelector $key) -}}
      {{- $alternatives = append $alternatives (dict "key" $key "operator" "NotIn" "values" (list $value)) -}}
    {{- else if ne (get $nodeSelector $key) $value -}}
      {{- $canOverlap = false -}}
    {{- end -}}
  {{- end -}}
  {{- if $canOverlap -}}
    {{- if and (not $alternatives) $name -}}
      {{- fail (printf "nodeGroups: %s would get no node, because %s comes first and selects them all; put the narrower group first" $name $earlier.name) -}}
    {{- else if not $alternatives -}}
      {{- fail (printf "nodeGroups: %s selects every node of the release; narrow its nodeSelector, or move its settings to config" $earlier.name) -}}
    {{- end -}}
    {{- $narrowed := list -}}
    {{- range $term := $terms -}}
      {{- range $alternatives -}}
        {{- $expressions := append ($term.matchExpressions | default list) . -}}
        {{- $narrowed = append $narrowed (set (deepCopy $term) "matchExpressions" $expressions) -}}
      {{- end -}}
    {{- end -}}
    {{- if gt (len $narrowed) 128 -}}
      {{- fail "nodeGroups: keeping the groups apart takes more than 128 node affinity terms; select each group by one label" -}}
    {{- end -}}
    {{- $terms = $narrowed -}}
    {{- $nodeAffinity := set ($affinity.nodeAffinity | default dict) $required (dict "nodeSelectorTerms" $terms) -}}
    {{- $affinity = set $affinity "nodeAffinity" $nodeAffinity -}}
  {{- end -}}
{{- end -}}
{{- toJson $affinity -}}
{{- end }}

{{/* Takes the root context and a group. */}}
{{- define "corepin.groupMetadata" -}}
{{- $root := index . 0 -}}
{{- $group := index . 1 -}}
name: {{ $group.fullname }}
namespace: {{ $root.Release.Namespace }}
labels:
  {{- include "corepin.labels" $root | nindent 2 }}
  {{- with $group.name }}
  corepin.nri/node-group: {{ quote . }}
  {{- end }}
{{- end }}

{{/* Takes the root context and a group. The fields of a pod's spec that choose its node and pull its image. */}}
{{- define "corepin.scheduling" -}}
{{- $root := index . 0 -}}
{{- $group := index . 1 -}}
{{- $fields := dict
  "imagePullSecrets" $root.Values.imagePullSecrets
  "nodeSelector" $group.nodeSelector
  "affinity" $group.affinity
  "tolerations" (include "corepin.tolerations" $root | fromYamlArray)
-}}
{{- range $key, $value := $fields }}
{{- with $value }}
{{ $key }}:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}
{{- end }}
