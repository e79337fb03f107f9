apiVersion: v1
kind: ConfigMap
metadata:
  name: kubelet-config
  namespace: kube-system
data:
  kubelet: |
    kind: KubeletConfiguration
    reservedSystemCPUs: 2-3
    topologyManagerPolicy: restricted
    cpuManagerPolicyOptions:
      full-pcpus-only: "true"
