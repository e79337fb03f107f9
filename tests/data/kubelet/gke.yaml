kubeletConfig:
  cpuManagerPolicy: static
  topologyManager:
    policy: restricted
    scope: pod
  memoryManager:
    policy: Static
