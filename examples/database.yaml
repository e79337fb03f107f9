# The database of docs/recipes.md. It keeps no data: add a volume and a real password before you use it.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: db
spec:
  selector:
    matchLabels: {app: db}
  template:
    metadata:
      labels: {app: db}
      annotations:
        # Never share a core with another container, and take memory from the NUMA node of the CPUs.
        smt.corepin.nri: whole-cores
        memory.corepin.nri: local
    spec:
      containers:
        - name: postgres
          image: postgres:17
          env:
            - {name: POSTGRES_PASSWORD, value: example}
          resources:
            limits: {cpu: 4, memory: 8Gi}
        # A sidecar needs limits too, or the pod is not Guaranteed. With a fraction of a CPU it stays shared.
        - name: sidecar
          image: busybox:1.37
          command: [sleep, "1000000"]
          resources:
            limits: {cpu: 100m, memory: 64Mi}
