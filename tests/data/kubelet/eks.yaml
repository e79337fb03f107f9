apiVersion: node.eks.aws/v1alpha1
kind: NodeConfig
spec:
  kubelet:
    config:
      topologyManagerPolicy: restricted
      cpuManagerPolicyOptions:
        full-pcpus-only: "true"
    flags:
      - --node-labels=pool=pinned
      - --reserved-cpus=2-3
