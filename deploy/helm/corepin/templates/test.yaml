{{- /*
Only helm runs a hook as a test. The output of helm template may go to kubectl apply, which would create this pod at
once, and there lookup finds nothing.
*/}}
{{- if or ($.Values.test | default dict).alwaysRender (lookup "v1" "Namespace" "" "kube-system") }}
{{- range $group := include "corepin.groups" . | fromJsonArray }}
{{- $wholeCores := has (toString ($group.config.placement | default dict).smt) (list "whole-cores" "one-thread") }}
---
# For `helm test`. It has none of corepin's labels or rights: it is an ordinary pod that should be pinned.
apiVersion: v1
kind: Pod
metadata:
  name: {{ $group.fullname }}-test
  namespace: {{ $.Release.Namespace }}
  labels:
    app.kubernetes.io/name: corepin-test
    app.kubernetes.io/instance: {{ $.Release.Name | quote }}
  annotations:
    helm.sh/hook: test
    # A failed pod stays, for its log.
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  restartPolicy: Never
  automountServiceAccountToken: false
  enableServiceLinks: false
  {{- include "corepin.scheduling" (list $ $group) | trim | nindent 2 }}
  containers:
    - name: test
      image: {{ include "corepin.image" $ | quote }}
      imagePullPolicy: {{ $.Values.image.pullPolicy }}
      args: [probe, pinned, --config=/etc/corepin/config.yaml]
      terminationMessagePolicy: FallbackToLogsOnError
      resources:
        limits:
          cpu: {{ ($.Values.test | default dict).cpus | default (ternary 2 1 $wholeCores) | int }}
          memory: 64Mi
      securityContext:
        runAsNonRoot: true
        runAsUser: 65534
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
        seccompProfile: {type: RuntimeDefault}
      volumeMounts:
        - {name: config, mountPath: /etc/corepin, readOnly: true}
  volumes:
    - {name: config, configMap: {name: {{ $group.fullname }}}}
{{- end }}
{{- end }}
