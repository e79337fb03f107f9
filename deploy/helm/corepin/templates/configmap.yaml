apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "corepin.metadata" (list .) | nindent 2 }}
data:
  config.yaml: |
    {{- toYaml (.Values.config | default dict) | nindent 4 }}
