{{- $strategy := .Values.updateStrategy | default dict }}
{{- $nodesAtATime := dig "rollingUpdate" "maxUnavailable" "10%" $strategy }}
{{- $surge := dig "rollingUpdate" "maxSurge" $nodesAtATime $strategy }}
{{- $bootPlugin := .Values.bootPlugin | default dict }}
{{- range $group := include "corepin.groups" . | fromJsonArray }}
{{- $paths := $group.paths }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "corepin.groupMetadata" (list $ $group) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- toYaml $group.selector | nindent 6 }}
  {{- with $.Values.minReadySeconds }}
  minReadySeconds: {{ int . }}
  {{- end }}
  updateStrategy:
    type: {{ $strategy.type | default "RollingUpdate" }}
    rollingUpdate:
      maxSurge: {{ $surge }}
      maxUnavailable: {{ ternary $nodesAtATime 0 (eq (toString $surge) "0") }}
  template:
    metadata:
      labels:
        {{- toYaml (merge (dict) $group.selector ($.Values.podLabels | default dict) ($.Values.commonLabels | default dict)) | nindent 8 }}
        {{- with $group.name }}
        corepin.nri/node-group: {{ quote . }}
        {{- end }}
      annotations:
        pool.corepin.nri: shared
        {{ $.Values.tolerateMissingPluginsAnnotation }}: "true"
        {{- with $.Values.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      serviceAccountName: {{ include "corepin.serviceAccount" $ }}
      automountServiceAccountToken: {{ include "corepin.usesApi" $ | default "false" }}
      priorityClassName: {{ $.Values.priorityClassName | quote }}
      # With required_plugins the network plugin's pod waits for corepin, so corepin cannot wait for it.
      hostNetwork: true
      # To see the host's processes, and to reach the runtime's plugin directory.
      hostPID: true
      enableServiceLinks: false
      {{- with $.Values.podSecurityContext }}
      securityContext:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      # Only an uninstall takes more than a moment.
      terminationGracePeriodSeconds: 60
      {{- include "corepin.scheduling" (list $ $group) | trim | nindent 6 }}
      containers:
        - name: corepin
          image: {{ include "corepin.image" $ | quote }}
          imagePullPolicy: {{ $.Values.image.pullPolicy }}
          args:
            - run
            {{- if include "corepin.cpuMap" $ }}
            - --publish-cpumap
            {{- end }}
            {{- with include "corepin.startupTaint" $ }}
            - --startup-taint={{ . }}
            {{- end }}
            {{- if include "corepin.nodeCondition" $ }}
            - --node-condition
            {{- end }}
            {{- if include "corepin.containerMetrics" $ }}
            - --container-metrics
            {{- end }}
            {{- with $.Values.extraArgs }}{{ toYaml . | nindent 12 }}{{ end }}
          # These are variables rather than flags, so that commands run by `kubectl exec` have them too.
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: COREPIN_POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            {{- if include "corepin.servesMetrics" $ }}
            - {name: COREPIN_HTTP_LISTEN, value: "[$(POD_IP)]:{{ $.Values.http.port }}"}
            {{- else }}
            - {name: COREPIN_HTTP_LISTEN, value: "off"}
            {{- end }}
            - {name: COREPIN_CONFIG, value: /etc/corepin/config.yaml}
            - {name: COREPIN_SOCKET, value: {{ $paths.nriSocket | quote }}}
            - {name: COREPIN_STATE_DIR, value: {{ $paths.stateDir | quote }}}
            - {name: COREPIN_CGROUP_ROOT, value: /host/cgroup}
            - {name: COREPIN_KUBELET_DIR, value: {{ $paths.kubeletDir | quote }}}
            - {name: COREPIN_NRI_PLUGIN_DIR, value: {{ $paths.nriPluginDir | default "/opt/nri/plugins" | quote }}}
            - {name: COREPIN_BOOT_PLUGIN, value: {{ dig "enabled" true $bootPlugin | quote }}}
            - {name: COREPIN_BOOT_WAIT, value: {{ dig "waitSeconds" 180 $bootPlugin | quote }}}
            - {name: COREPIN_LOG_FORMAT, value: {{ $.Values.log.format }}}
            - {name: COREPIN_LOG_LEVEL, value: {{ $.Values.log.level }}}
            {{- with $paths.kubeletConfig }}
            - {name: COREPIN_KUBELET_CONFIG, value: {{ printf "/host/kubelet-config/%s" (base .) | quote }}}
            {{- end }}
            {{- if $paths.kubeletConfigDir }}
            - {name: COREPIN_KUBELET_CONFIG_DIR, value: /host/kubelet-config-dir}
            {{- end }}
            {{- $flagFiles := list }}
            {{- range $index, $file := $paths.kubeletFlagFiles }}
            {{- $flagFiles = append $flagFiles (printf "/host/kubelet-flags-%d/%s" $index (base $file)) }}
            {{- end }}
            {{- with $flagFiles }}
            - {name: COREPIN_KUBELET_FLAGS, value: {{ join "," . | quote }}}
            {{- end }}
            {{- with include "corepin.kubeletUrl" $ }}
            - {name: COREPIN_KUBELET_URL, value: {{ . | quote }}}
            {{- end }}
            {{- if include "corepin.usesApi" $ }}
            - name: COREPIN_NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - {name: COREPIN_NO_EVENTS, value: {{ not $.Values.events.enabled | quote }}}
            - {name: COREPIN_PUBLISH_TOPOLOGY, value: {{ $.Values.nodeResourceTopology.enabled | quote }}}
            {{- end }}
            {{- if include "corepin.restoresOnUninstall" $ }}
            - {name: COREPIN_DAEMONSET, value: {{ printf "%s/%s" $.Release.Namespace (include "corepin.name" $) | quote }}}
            {{- end }}
            {{- if include "corepin.dra" $ }}
            - {name: COREPIN_DRA, value: "true"}
            {{- end }}
            {{- if ($.Values.podResources | default dict).enabled }}
            - {name: COREPIN_PODRESOURCES_SOCKET, value: {{ printf "%s/pod-resources/kubelet.sock" $paths.stateDir | quote }}}
            {{- end }}
            {{- with $.Values.extraEnv }}{{ toYaml . | nindent 12 }}{{ end }}
          {{- if include "corepin.restoresOnUninstall" $ }}
          lifecycle:
            preStop:
              exec: {command: [corepin, pre-stop]}
          {{- end }}
          # The HTTP port is not declared. It would be a host port, and keep a second pod off the node in an upgrade.
          # The probes do not use it, since another program may have it.
          # Liveness does not depend on the runtime: restarting corepin would not bring it back.
          livenessProbe:
            exec: {command: [corepin, probe, live]}
            periodSeconds: 20
            timeoutSeconds: 5
          readinessProbe:
            exec: {command: [corepin, probe, ready]}
            periodSeconds: 10
            timeoutSeconds: 5
          resources:
            {{- toYaml $group.resources | nindent 12 }}
          securityContext:
            {{- $securityContext := dict "privileged" true "readOnlyRootFilesystem" true "runAsUser" 0 }}
            {{- range $key, $value := $.Values.securityContext }}{{ $_ := set $securityContext $key $value }}{{ end }}
            {{- toYaml $securityContext | nindent 12 }}
          volumeMounts:
            # The directory, because the runtime makes the socket anew at every start. It is writable and at the
            # node's own path, because corepin keeps files there that the runtime mounts into containers.
            - {name: nri, mountPath: {{ dir $paths.nriSocket | quote }}}
            # Without subPath, so that edits arrive.
            - {name: config, mountPath: /etc/corepin, readOnly: true}
            - {name: state, mountPath: {{ $paths.stateDir | quote }}}
            - {name: cgroup, mountPath: /host/cgroup}
            - {name: systemd, mountPath: /run/systemd, readOnly: true}
            # Without propagation this mount would keep other pods' volumes busy.
            - {name: kubelet, mountPath: {{ $paths.kubeletDir | quote }}, readOnly: true, mountPropagation: HostToContainer}
            # Empty directories cover other pods' secrets and volumes, and kubelet's keys.
            - {name: cover, mountPath: {{ print $paths.kubeletDir "/pods" | quote }}, readOnly: true}
            - {name: cover, mountPath: {{ print $paths.kubeletDir "/plugins" | quote }}}
            - {name: cover-pki, mountPath: {{ print $paths.kubeletDir "/pki" | quote }}, readOnly: true}
            {{- if include "corepin.dra" $ }}
            - {name: dra-plugin, mountPath: {{ print $paths.kubeletDir "/plugins/cpu.corepin.nri" | quote }}}
            - {name: dra-registry, mountPath: {{ print $paths.kubeletDir "/plugins_registry" | quote }}}
            {{- end }}
            {{- if $paths.kubeletConfig }}
            - {name: kubelet-config, mountPath: /host/kubelet-config, readOnly: true}
            {{- end }}
            {{- if $paths.kubeletConfigDir }}
            - {name: kubelet-config-dir, mountPath: /host/kubelet-config-dir, readOnly: true}
            {{- end }}
            {{- range $index, $file := $paths.kubeletFlagFiles }}
            - {name: kubelet-flags-{{ $index }}, mountPath: /host/kubelet-flags-{{ $index }}, readOnly: true}
            {{- end }}
            {{- with $.Values.extraVolumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        - {name: nri, hostPath: {path: {{ dir $paths.nriSocket | quote }}, type: DirectoryOrCreate}}
        - {name: config, configMap: {name: {{ $group.fullname }}}}
        - {name: state, hostPath: {path: {{ $paths.stateDir | quote }}, type: DirectoryOrCreate}}
        - {name: cgroup, hostPath: {path: /sys/fs/cgroup, type: Directory}}
        - {name: systemd, hostPath: {path: /run/systemd, type: DirectoryOrCreate}}
        - {name: kubelet, hostPath: {path: {{ $paths.kubeletDir | quote }}, type: Directory}}
        - {name: cover, emptyDir: {}}
        # Not every node has pki, and a mount point cannot be made in a read-only mount. This makes both.
        - {name: cover-pki, hostPath: {path: {{ print $paths.kubeletDir "/pki/corepin-empty" | quote }}, type: DirectoryOrCreate}}
        {{- if include "corepin.dra" $ }}
        - {name: dra-plugin, hostPath: {path: {{ print $paths.kubeletDir "/plugins/cpu.corepin.nri" | quote }}, type: DirectoryOrCreate}}
        - {name: dra-registry, hostPath: {path: {{ print $paths.kubeletDir "/plugins_registry" | quote }}, type: Directory}}
        {{- end }}
        {{- with $paths.kubeletConfig }}
        - {name: kubelet-config, hostPath: {path: {{ dir . | quote }}, type: Directory}}
        {{- end }}
        {{- with $paths.kubeletConfigDir }}
        - {name: kubelet-config-dir, hostPath: {path: {{ quote . }}, type: Directory}}
        {{- end }}
        {{- range $index, $file := $paths.kubeletFlagFiles }}
        - {name: kubelet-flags-{{ $index }}, hostPath: {path: {{ dir $file | quote }}, type: Directory}}
        {{- end }}
        {{- with $.Values.extraVolumes }}{{ toYaml . | nindent 8 }}{{ end }}
{{- end }}
