version: v1alpha1
machine:
  type: worker
  kubelet:
    extraConfig:
      topologyManagerPolicy: restricted
      cpuManagerPolicyOptions:
        full-pcpus-only: "true"
    extraArgs:
      reserved-cpus: "2-3"
