apiVersion: kubeadm.k8s.io/v1beta3
kind: JoinConfiguration
nodeRegistration:
  kubeletExtraArgs:
    reserved-cpus: "2-3"
    topology-manager-policy: restricted
    cpu-manager-policy-options: full-pcpus-only=true
