apiVersion: k0s.k0sproject.io/v1beta1
kind: ClusterConfig
spec:
  workerProfiles:
    - name: pinned
      values:
        reservedSystemCPUs: "2-3"
        topologyManagerPolicy: restricted
        cpuManagerPolicyOptions:
          full-pcpus-only: "true"
