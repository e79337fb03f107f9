# The worked example of docs/reference/placement.md.
kind: Scenario
shape: sockets=2,caches=2,cores=4,threads=2
config:
  reserved: {cpus: "0-1"}
steps:
  - start: {name: small, cpu: 4}
  - start: {name: large, cpu: 8}
  - start: {name: medium, cpu: 6}
