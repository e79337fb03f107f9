apiVersion: machineconfiguration.openshift.io/v1
kind: KubeletConfig
metadata:
  name: pinned
spec:
  kubeletConfig:
    reservedSystemCPUs: "2-3"
    topologyManagerPolicy: restricted
    cpuManagerPolicyOptions:
      full-pcpus-only: "true"
