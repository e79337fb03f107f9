{{- include "corepin.checkValues" . }}
{{- range $group := include "corepin.groups" . | fromJsonArray }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "corepin.groupMetadata" (list $ $group) | nindent 2 }}
data:
  config.yaml: |
    {{- toYaml $group.config | nindent 4 }}
{{- end }}
