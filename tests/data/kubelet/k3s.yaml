write-kubeconfig-mode: "0644"
kubelet-arg:
  - reserved-cpus=2-3
  - topology-manager-policy=restricted
  - cpu-manager-policy-options=full-pcpus-only=true
