# Made from the chart by hack/generate. Set the image, then: kubectl apply -f corepin.yaml
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: corepin
  namespace: kube-system
  labels:
    app.kubernetes.io/name: corepin
    app.kubernetes.io/instance: corepin
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: corepin
  namespace: kube-system
  labels:
    app.kubernetes.io/name: corepin
    app.kubernetes.io/instance: corepin
data:
  config.yaml: |
    version: 1
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kube-system:corepin
  labels:
    app.kubernetes.io/name: corepin
    app.kubernetes.io/instance: corepin
rules:
  - apiGroups: [""]
    resources: [nodes/configz]
    verbs: [get]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: kube-system:corepin
  labels:
    app.kubernetes.io/name: corepin
    app.kubernetes.io/instance: corepin
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: kube-system:corepin
subjects:
  - kind: ServiceAccount
    name: corepin
    namespace: kube-system
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: corepin
  namespace: kube-system
  labels:
    app.kubernetes.io/name: corepin
    app.kubernetes.io/instance: corepin
spec:
  selector:
    matchLabels:
      app.kubernetes.io/instance: corepin
      app.kubernetes.io/name: corepin
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      # Two instances on one node would fail every container's creation.
      maxSurge: 0
      maxUnavailable: 10%
  template:
    metadata:
      labels:
        app.kubernetes.io/instance: corepin
        app.kubernetes.io/name: corepin
      annotations:
        pool.corepin.nri: shared
        tolerate-missing-nri-plugins.noderesource.dev: "true"
    spec:
      serviceAccountName: corepin
      automountServiceAccountToken: true
      priorityClassName: "system-node-critical"
      # With required_plugins the network plugin's pod waits for corepin, so corepin cannot wait for it.
      hostNetwork: true
      # For `corepin verify` and `corepin doctor`.
      hostPID: true
      enableServiceLinks: false
      terminationGracePeriodSeconds: 10
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      containers:
        - name: corepin
          image: "localhost/corepin:0.1.0"
          imagePullPolicy: IfNotPresent
          args:
            - run
            - --publish-cpumap
          # These are variables rather than flags, so that commands run by `kubectl exec` have them too.
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - {name: COREPIN_HTTP_LISTEN, value: "[$(POD_IP)]:9742"}
            - {name: COREPIN_CONFIG, value: /etc/corepin/config.yaml}
            - {name: COREPIN_SOCKET, value: "/var/run/nri/nri.sock"}
            - {name: COREPIN_STATE_DIR, value: "/var/lib/corepin"}
            - {name: COREPIN_CGROUP_ROOT, value: /host/cgroup}
            - {name: COREPIN_KUBELET_DIR, value: "/var/lib/kubelet"}
            - {name: COREPIN_LOG_FORMAT, value: text}
            - {name: COREPIN_LOG_LEVEL, value: info}
            - {name: COREPIN_KUBELET_URL, value: "https://127.0.0.1:10250"}
            - name: COREPIN_NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - {name: COREPIN_NO_EVENTS, value: "false"}
            - {name: COREPIN_PUBLISH_TOPOLOGY, value: "false"}
          ports:
            - {name: http, containerPort: 9742}
          # The probes do not use that port, since another program may have it.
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
            requests:
              cpu: 50m
              memory: 24Mi
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
            runAsUser: 0
          volumeMounts:
            # The directory, because the runtime makes the socket anew at every start.
            - {name: nri, mountPath: "/var/run/nri"}
            # Without subPath, so that edits arrive.
            - {name: config, mountPath: /etc/corepin, readOnly: true}
            - {name: state, mountPath: "/var/lib/corepin"}
            - {name: cgroup, mountPath: /host/cgroup}
            - {name: systemd, mountPath: /run/systemd, readOnly: true}
            # Without propagation this mount would keep other pods' volumes busy.
            - {name: kubelet, mountPath: "/var/lib/kubelet", readOnly: true, mountPropagation: HostToContainer}
      volumes:
        - {name: nri, hostPath: {path: "/var/run/nri", type: DirectoryOrCreate}}
        - {name: config, configMap: {name: corepin}}
        - {name: state, hostPath: {path: "/var/lib/corepin", type: DirectoryOrCreate}}
        - {name: cgroup, hostPath: {path: /sys/fs/cgroup, type: Directory}}
        - {name: systemd, hostPath: {path: /run/systemd, type: DirectoryOrCreate}}
        - {name: kubelet, hostPath: {path: "/var/lib/kubelet", type: Directory}}
