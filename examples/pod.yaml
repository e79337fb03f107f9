# An ordinary Guaranteed pod: limits without requests, and a whole number of CPUs.
apiVersion: v1
kind: Pod
metadata:
  name: pinned
spec:
  terminationGracePeriodSeconds: 1
  containers:
    - name: app
      image: busybox:1.37
      command: [sleep, "1000000"]
      resources:
        limits: {cpu: 1, memory: 32Mi}
