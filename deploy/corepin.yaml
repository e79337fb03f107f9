# Made from the chart by hack/generate. Set the image, then: kubectl apply -f corepin.yaml
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: corepin
  namespace: kube-system
  labels:
    app.kubernetes.io/instance: corepin
    app.kubernetes.io/name: corepin
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: corepin
  namespace: kube-system
  labels:
    app.kubernetes.io/instance: corepin
    app.kubernetes.io/name: corepin
  annotations:
    # When a rollback takes this away, corepin takes its fences and its boot plugin with it.
    corepin.nri/knows-fences: "true"
data:
  config.yaml: |
    version: 1
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: cpumaps.corepin.nri
  labels:
    app.kubernetes.io/instance: corepin
    app.kubernetes.io/name: corepin
spec:
  group: corepin.nri
  scope: Cluster
  names: {kind: CpuMap, plural: cpumaps, singular: cpumap}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: State, type: string, jsonPath: .status.state}
        - {name: Free, type: integer, jsonPath: .status.summary.freeCpus}
        - {name: Exclusive, type: integer, jsonPath: .status.summary.exclusiveCpus}
        - {name: Largest, type: integer, jsonPath: .status.summary.largestSingleNodeRequest}
        - {name: Waiting, type: integer, jsonPath: .status.summary.waitingContainers}
        - {name: Unpinned, type: integer, jsonPath: .status.summary.unpinnedContainers}
        - {name: Incomplete, type: integer, jsonPath: .status.summary.incompleteContainers}
        - {name: Troubles, type: string, jsonPath: .status.summary.troubles}
        - {name: Version, type: string, jsonPath: .status.version, priority: 1}
        - {name: Runtime, type: string, jsonPath: .status.runtime, priority: 1}
      schema:
        openAPIV3Schema:
          description: Who has which CPU on the Node of the same name. corepin writes it, and nothing acts on it.
          type: object
          properties:
            status:
              type: object
              # Nodes run different releases during an upgrade, and a newer one may add keys.
              x-kubernetes-preserve-unknown-fields: true
              properties:
                state: {type: string, description: "active, connecting, standby, unpinned or stopped."}
                version: {type: string, description: corepin's version.}
                summary:
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                  properties:
                    freeCpus: {type: integer, description: How many CPUs can still be granted.}
                    exclusiveCpus: {type: integer, description: How many CPUs pinned containers hold.}
                    largestSingleNodeRequest:
                      type: integer
                      description: The most CPUs that one more container could get on a single NUMA node.
                    waitingContainers: {type: integer, description: How many containers were refused and still ask.}
                    unpinnedContainers: {type: integer, description: How many should be pinned and run in the shared pool.}
                    incompleteContainers: {type: integer, description: How many lack corepin's variables or mounts.}
                    troubles: {type: string, description: The kinds of the node's present troubles.}
---
# All that `kubectl corepin status` and `explain` need. Nobody has it until you bind it.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kube-system:corepin-viewer
  labels:
    app.kubernetes.io/instance: corepin
    app.kubernetes.io/name: corepin
rules:
  - apiGroups: [corepin.nri]
    resources: [cpumaps]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kube-system:corepin
  labels:
    app.kubernetes.io/instance: corepin
    app.kubernetes.io/name: corepin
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
  - apiGroups: [corepin.nri]
    resources: [cpumaps]
    verbs: [get, create, update, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: kube-system:corepin
  labels:
    app.kubernetes.io/instance: corepin
    app.kubernetes.io/name: corepin
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: kube-system:corepin
subjects:
  - kind: ServiceAccount
    name: corepin
    namespace: kube-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: corepin
  namespace: kube-system
  labels:
    app.kubernetes.io/instance: corepin
    app.kubernetes.io/name: corepin
rules:
  - apiGroups: [apps]
    resources: [daemonsets]
    verbs: [list]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames:
      - corepin
    verbs: [watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: corepin
  namespace: kube-system
  labels:
    app.kubernetes.io/instance: corepin
    app.kubernetes.io/name: corepin
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: corepin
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
    app.kubernetes.io/instance: corepin
    app.kubernetes.io/name: corepin
spec:
  selector:
    matchLabels:
      app.kubernetes.io/instance: corepin
      app.kubernetes.io/name: corepin
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 10%
      maxUnavailable: 0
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
      # To see the host's processes, and to reach the runtime's plugin directory.
      hostPID: true
      enableServiceLinks: false
      # Only an uninstall takes more than a moment.
      terminationGracePeriodSeconds: 60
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
            - name: COREPIN_POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - {name: COREPIN_HTTP_LISTEN, value: "[$(POD_IP)]:9742"}
            - {name: COREPIN_CONFIG, value: /etc/corepin/config.yaml}
            - {name: COREPIN_SOCKET, value: "/var/run/nri/nri.sock"}
            - {name: COREPIN_STATE_DIR, value: "/var/lib/corepin"}
            - {name: COREPIN_CGROUP_ROOT, value: /host/cgroup}
            - {name: COREPIN_KUBELET_DIR, value: "/var/lib/kubelet"}
            - {name: COREPIN_NRI_PLUGIN_DIR, value: "/opt/nri/plugins"}
            - {name: COREPIN_BOOT_PLUGIN, value: "true"}
            - {name: COREPIN_BOOT_WAIT, value: "180"}
            - {name: COREPIN_LOG_FORMAT, value: text}
            - {name: COREPIN_LOG_LEVEL, value: info}
            - {name: COREPIN_KUBELET_URL, value: "https://127.0.0.1:10250"}
            - name: COREPIN_NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - {name: COREPIN_NO_EVENTS, value: "false"}
            - {name: COREPIN_PUBLISH_TOPOLOGY, value: "false"}
            - {name: COREPIN_DAEMONSET, value: "kube-system/corepin"}
          lifecycle:
            preStop:
              exec: {command: [corepin, pre-stop]}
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
            requests:
              cpu: 50m
              memory: 24Mi
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
            runAsUser: 0
          volumeMounts:
            # The directory, because the runtime makes the socket anew at every start. It is writable and at the
            # node's own path, because corepin keeps files there that the runtime mounts into containers.
            - {name: nri, mountPath: "/var/run/nri"}
            # Without subPath, so that edits arrive.
            - {name: config, mountPath: /etc/corepin, readOnly: true}
            - {name: state, mountPath: "/var/lib/corepin"}
            - {name: cgroup, mountPath: /host/cgroup}
            - {name: systemd, mountPath: /run/systemd, readOnly: true}
            # Without propagation this mount would keep other pods' volumes busy.
            - {name: kubelet, mountPath: "/var/lib/kubelet", readOnly: true, mountPropagation: HostToContainer}
            # Empty directories cover other pods' secrets and volumes, and kubelet's keys.
            - {name: cover, mountPath: "/var/lib/kubelet/pods", readOnly: true}
            - {name: cover, mountPath: "/var/lib/kubelet/plugins"}
            - {name: cover-pki, mountPath: "/var/lib/kubelet/pki", readOnly: true}
      volumes:
        - {name: nri, hostPath: {path: "/var/run/nri", type: DirectoryOrCreate}}
        - {name: config, configMap: {name: corepin}}
        - {name: state, hostPath: {path: "/var/lib/corepin", type: DirectoryOrCreate}}
        - {name: cgroup, hostPath: {path: /sys/fs/cgroup, type: Directory}}
        - {name: systemd, hostPath: {path: /run/systemd, type: DirectoryOrCreate}}
        - {name: kubelet, hostPath: {path: "/var/lib/kubelet", type: Directory}}
        - {name: cover, emptyDir: {}}
        # Not every node has pki, and a mount point cannot be made in a read-only mount. This makes both.
        - {name: cover-pki, hostPath: {path: "/var/lib/kubelet/pki/corepin-empty", type: DirectoryOrCreate}}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: corepin.kube-system
  labels:
    app.kubernetes.io/instance: corepin
    app.kubernetes.io/name: corepin
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [corepin.nri], resources: [cpumaps], apiVersions: ["*"], operations: ["*"]}
      - {apiGroups: [topology.node.k8s.io], resources: [noderesourcetopologies], apiVersions: ["*"], operations: ["*"]}
  matchConditions:
    - name: is-corepin
      expression: request.userInfo.username == "system:serviceaccount:kube-system:corepin"
  variables:
    - name: ownNodes
      expression: request.userInfo.?extra[?"authentication.kubernetes.io/node-name"].orValue([])
    - name: old
      expression: dyn(oldObject)
    - name: new
      expression: dyn(object)
    - name: resource
      expression: request.resource.resource
    - name: isStatus
      expression: request.?subResource.orValue("") == "status"
    - name: objectsNode
      expression: 'variables.resource == "pods" ? variables.old.spec.?nodeName.orValue("") : request.?name.orValue("")'
  validations:
    - message: corepin may change only what belongs to the node that its token was made for
      reason: Forbidden
      expression: variables.resource in ["events", "resourceslices"] || variables.objectsNode in variables.ownNodes
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: corepin.kube-system
  labels:
    app.kubernetes.io/instance: corepin
    app.kubernetes.io/name: corepin
spec:
  policyName: corepin.kube-system
  validationActions: [Deny]
