{{- include "corepin.checkValues" . }}
{{- range $group := include "corepin.groups" . | fromJsonArray }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "corepin.groupMetadata" (list $ $group) | nindent 2 }}
  annotations:
    # When a rollback takes this away, corepin takes its fences and its boot plugin with it.
    corepin.nri/knows-fences: "true"
data:
  config.yaml: |
    {{- toYaml $group.config | nindent 4 }}
{{- end }}
