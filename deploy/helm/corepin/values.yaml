image:
  # No registry has this image: build it, and push it to yours.
  repository: localhost/corepin
  # The chart's appVersion if empty.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# corepin's configuration (docs/configuration.md). Changes apply in place, without a rollout.
config:
  version: 1

# For a mixed fleet, install one release for each kind of node, with selectors that do not overlap.
nodeSelector:
  kubernetes.io/os: linux
affinity: {}
tolerations:
  - operator: Exists
priorityClassName: system-node-critical

# No CPU limit: a throttled reply can miss the runtime's deadline. The request is a share of a busy
# node, not what corepin uses (docs/performance.md).
resources:
  requests:
    cpu: 50m
    memory: 24Mi

# On the node.
paths:
  nriSocket: /var/run/nri/nri.sock
  stateDir: /var/lib/corepin
  kubeletDir: /var/lib/kubelet
  # Only if it is not config.yaml in kubeletDir.
  kubeletConfig: ""

http:
  # On the node's own address, since the pod is in the host's network.
  port: 9742

log:
  format: text
  level: info

events:
  enabled: true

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

podAnnotations: {}
podLabels: {}
extraEnv: []
