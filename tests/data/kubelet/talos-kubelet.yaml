apiVersion: v1alpha1
kind: KubeletConfig
config:
  topologyManagerPolicy: restricted
  cpuManagerPolicyOptions:
    full-pcpus-only: "true"
extraArgs:
  reserved-cpus: "2-3"
