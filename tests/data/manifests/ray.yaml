apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: ray
spec:
  headGroupSpec:
    template:
      spec:
        containers:
          - name: head
  workerGroupSpecs:
    - groupName: cpu
      replicas: 2
      template:
        spec:
          containers:
            - name: worker
              resources:
                limits:
                  cpu: 4
---
apiVersion: v1
kind: LimitRange
metadata:
  name: defaults
spec:
  limits:
    - type: Container
      default:
        cpu: 1
        memory: 512Mi
