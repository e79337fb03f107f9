# The DPDK pod of docs/recipes.md. Set the image, and the name under which your device plugin offers the NIC.
apiVersion: v1
kind: Pod
metadata:
  name: dpdk
  annotations:
    smt.corepin.nri: whole-cores
    numa.corepin.nri: single-numa-node
    memory.corepin.nri: local
spec:
  containers:
    - name: testpmd
      image: registry.example/dpdk
      command:
        - sh
        - -c
        - exec dpdk-testpmd -l "$COREPIN_CPUS" -a "$PCIDEVICE_INTEL_COM_SRIOV" --in-memory -- --stats-period 10
      resources:
        limits: {cpu: 4, memory: 1Gi, hugepages-1Gi: 2Gi, intel.com/sriov: 1}
      securityContext:
        capabilities: {add: [IPC_LOCK]}
      volumeMounts:
        - {name: hugepages, mountPath: /dev/hugepages}
  volumes:
    - {name: hugepages, emptyDir: {medium: HugePages}}
