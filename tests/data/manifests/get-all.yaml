apiVersion: v1
kind: List
items:
- apiVersion: v1
  kind: Pod
  metadata:
    name: web-6d9f-x2k4q
    labels:
      pod-template-hash: 6d9f
    ownerReferences:
    - kind: ReplicaSet
      name: web-6d9f
  spec: &web
    containers:
    - name: app
      resources:
        limits:
          cpu: "2"
          memory: 1Gi
  status:
    phase: Running
- apiVersion: v1
  kind: Pod
  metadata:
    name: backup-2911-b7c8d
    ownerReferences:
    - kind: Job
      name: backup-2911
  spec: *web
  status:
    phase: Succeeded
- apiVersion: v1
  kind: Service
  metadata:
    name: web
- apiVersion: apps/v1
  kind: Deployment
  metadata:
    name: web
  spec:
    replicas: 1
    template:
      spec: *web
- apiVersion: apps/v1
  kind: ReplicaSet
  metadata:
    name: web-6d9f
    ownerReferences:
    - kind: Deployment
      name: web
  spec:
    replicas: 1
    template:
      spec: *web
- apiVersion: batch/v1
  kind: CronJob
  metadata:
    name: backup
  spec:
    jobTemplate:
      spec:
        template:
          spec: *web
- apiVersion: batch/v1
  kind: Job
  metadata:
    name: backup-2911
    ownerReferences:
    - kind: CronJob
      name: backup
  spec:
    template:
      spec: *web
