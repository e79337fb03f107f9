# The GPU job of docs/recipes.md. It prints where its CPUs and its GPU are.
apiVersion: batch/v1
kind: Job
metadata:
  name: trainer
spec:
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: trainer
          image: nvidia/cuda:12.4.1-base-ubuntu22.04
          command: [sh, -c, 'echo "CPUs $COREPIN_CPUS on NUMA node $COREPIN_NUMA_NODES" && nvidia-smi topo -m']
          resources:
            limits: {cpu: 8, memory: 32Gi, nvidia.com/gpu: 1}
