apiVersion: performance.openshift.io/v2
kind: PerformanceProfile
metadata:
  name: radio
  annotations:
    kubeletconfig.experimental: '{"topologyManagerScope": "pod"}'
spec:
  cpu:
    isolated: "4-31"
    reserved: "0-3"
  numa:
    topologyPolicy: single-numa-node
