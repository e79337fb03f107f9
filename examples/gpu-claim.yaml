# A GPU and 2 exclusive CPUs on one NUMA node. Put in the DeviceClass of your GPU's or NIC's DRA driver.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: gpu-and-cpus
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly: {deviceClassName: gpu.example.com}
        - name: cpus
          exactly:
            deviceClassName: cpu.corepin.nri
            capacity: {requests: {cpu: "2"}}
      constraints:
        - matchAttribute: resource.kubernetes.io/numaNode
---
apiVersion: v1
kind: Pod
metadata:
  name: trainer
spec:
  resourceClaims:
    - {name: devices, resourceClaimTemplateName: gpu-and-cpus}
  containers:
    - name: app
      image: registry.example/trainer
      resources:
        # The claim holds the CPUs. These limits are still what gets the container pinned.
        limits: {cpu: "2", memory: 256Mi}
        claims:
          - {name: devices, request: gpu}
