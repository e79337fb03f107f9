{{- if .Values.podMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "corepin.metadata" (list . .Values.podMonitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: corepin
    matchExpressions:
      - key: app.kubernetes.io/instance
        operator: In
        values:
          {{- range include "corepin.groups" . | fromJsonArray }}
          - {{ get .selector "app.kubernetes.io/instance" | quote }}
          {{- end }}
  podMetricsEndpoints:
    - interval: {{ .Values.podMonitor.interval }}
      # The series for each container have namespace, pod and container labels of their own.
      honorLabels: true
      relabelings:
        # The pods declare no port. A node has two of them during an upgrade, and both have its address.
        - {sourceLabels: [__meta_kubernetes_pod_ip], regex: "([^:]+)", targetLabel: __address__, replacement: "$1:{{ .Values.http.port }}"}
        - {sourceLabels: [__meta_kubernetes_pod_ip], regex: "(.*:.*)", targetLabel: __address__, replacement: "[$1]:{{ .Values.http.port }}"}
        - {sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
        - {targetLabel: job, replacement: corepin}
{{- end }}
{{- if .Values.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "corepin.metadata" (list . .Values.prometheusRule.labels) | nindent 2 }}
spec:
  {{- .Files.Get "files/alerts.yaml" | trim | nindent 2 }}
{{- end }}
{{- if .Values.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "corepin.name" . }}-dashboard
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "corepin.labels" . | nindent 4 }}
    {{- with .Values.dashboard.labels }}{{ toYaml . | nindent 4 }}{{ end }}
data:
  corepin.json: |
    {{- .Files.Get "files/dashboard.json" | trim | nindent 4 }}
{{- end }}
