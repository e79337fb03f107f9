image:
  # No registry has this image: build it, and push it to yours.
  repository: localhost/corepin
  # The chart's appVersion if empty.
  tag: ""
  # Such as sha256:0123...; if set, the tag is not used.
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# corepin's configuration (docs/reference/configuration.md). Changes apply in place, without a rollout.
config:
  version: 1

# Nodes that need another configuration. Each group gets a DaemonSet of its own. A node belongs to the first group
# that selects it, and if none does, it gets `config` above.
nodeGroups: []
#  - name: dpdk
#    nodeSelector: {pool: dpdk}
#    # The whole configuration: nothing is inherited from `config` above.
#    config:
#      placement: {smt: whole-cores}
#    # Optional. Single keys of `paths` can be set here, and `resources` as a whole.
#    paths: {}
#    resources: {}

# The nodes that corepin runs on, in every group.
nodeSelector:
  kubernetes.io/os: linux
affinity: {}
tolerations:
  - operator: Exists
priorityClassName: system-node-critical

# For each DaemonSet. A node's new pod starts beside its old one, and takes over when that ends.
updateStrategy:
  # Or OnDelete.
  type: RollingUpdate
  rollingUpdate:
    # How many nodes are upgraded at a time, unless maxSurge says so.
    maxUnavailable: 10%
    # With 0 the old pod ends first. The node then needs no room for a second, and is unmanaged for a second or two.
    # maxSurge: 0
# How long a new pod must be ready before the rollout goes on.
minReadySeconds: 0

# No CPU limit: a throttled reply can miss the runtime's deadline. The request is a share of a busy
# node, not what corepin uses (docs/dev/benchmarks.md).
resources:
  requests:
    cpu: 50m
    memory: 24Mi

# On the node.
paths:
  nriSocket: /var/run/nri/nri.sock
  stateDir: /var/lib/corepin
  # From where the runtime starts plugins: containerd's plugin_path, or CRI-O's nri_plugin_dir.
  nriPluginDir: /opt/nri/plugins
  # kubelet's root directory.
  kubeletDir: /var/lib/kubelet
  # The next three matter where kubelet's /configz is closed. docs/reference/kubelet.md has them for each distribution.
  # kubelet's --config, if it is not config.yaml in kubeletDir.
  kubeletConfig: ""
  # Its --config-dir.
  kubeletConfigDir: ""
  # Files with its flags, besides kubeadm-flags.env in kubeletDir.
  kubeletFlagFiles: []

# Leaves a plugin on each node that, after a reboot, holds back pinned containers until corepin is up.
bootPlugin:
  enabled: true
  # After this it gives up, and removes itself.
  waitSeconds: 180

# A pod that no other is meant to follow undoes everything on its node. It reads the DaemonSets to tell.
restoreOnUninstall:
  enabled: true

kubelet:
  # Asks kubelet's /configz for its settings, and where that is closed, the Node. If false, only files are read.
  ask: true
  # Off loopback, kubelet's certificate must be signed by the cluster's CA. $(POD_IP) is the node's address.
  url: https://127.0.0.1:10250

http:
  # On the node's own address, since the pod is in the host's network.
  port: 9742

log:
  format: text
  level: info

events:
  enabled: true

# Publishes a CpuMap for each node, for `kubectl get cpumaps` and `kubectl corepin` (docs/reference/cluster.md).
cpuMap:
  enabled: true

# Removes this taint from a node once corepin manages it. You register new nodes with the taint.
startupTaint:
  enabled: false
  key: corepin.nri/not-ready

# Keeps a condition on each Node that says whether corepin manages it.
nodeCondition:
  enabled: false

# Confines corepin's rights to write to the node that its pod runs on. Needs Kubernetes 1.30.
admissionPolicy:
  enabled: true

# Serves kubelet's podresources API with corepin's CPUs in it (docs/reference/podresources.md).
podResources:
  enabled: false

# Lets the scheduler place pinned pods by NUMA node, by Dynamic Resource Allocation (docs/dra.md).
dra:
  # Publishes each NUMA node's CPUs, and serves claims.
  enabled: false
  # The pinned pods of these namespaces get a claim, with no change to their manifests. The namespaces must exist.
  namespaces: []
  # A larger pod gets no claim. Keep this within what one NUMA node can grant, or such a pod stays Pending.
  maxCpus: 8

metrics:
  # If false, corepin opens no port.
  enabled: true
  # Adds series for each pinned container: CPUs held and used, waiting and throttling.
  containers: false

# Publishes a NodeResourceTopology for each node. Its CRD must be installed.
nodeResourceTopology:
  enabled: false

# The annotation that exempts corepin's own pod from the runtime's required_plugins.
tolerateMissingPluginsAnnotation: tolerate-missing-nri-plugins.noderesource.dev

podMonitor:
  enabled: false
  interval: 30s
  labels: {}
prometheusRule:
  enabled: false
  labels: {}
# A ConfigMap for Grafana's dashboard sidecar.
dashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"

# `helm test` starts a Guaranteed pod on one node of each group, and fails unless it is pinned and the
# group's configuration is valid for that node.
test:
  # Put that pod into the output of `helm template` too.
  alwaysRender: false
  # How many CPUs that pod asks for. 0 means 1, or 2 in a group with smt: whole-cores or one-thread.
  cpus: 0

serviceAccount:
  # If false, the chart binds its roles to an existing account of that name.
  create: true
  # The release's name if empty.
  name: ""
  annotations: {}

# Of corepin's container. SECURITY.md says why it is privileged.
securityContext:
  privileged: true
  readOnlyRootFilesystem: true
  runAsUser: 0
podSecurityContext: {}

# For every object of the chart, and for corepin's pods.
commonLabels: {}
podAnnotations: {}
podLabels: {}
extraEnv: []
# More flags for `corepin run`, such as --audit-interval=5.
extraArgs: []
extraVolumes: []
extraVolumeMounts: []
