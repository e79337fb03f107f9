# corepin simulate examples/walk-through.yaml
#
# Steps: start, apply (a file of manifests), stop, restart, resize, offline, online. See docs/reference/simulate.md.
kind: Scenario
shape: cores=4,threads=2
config:
  reserved: {cpus: "0"}
steps:
  - start: {name: db, cpu: 2}
  - start: {name: web, cpu: 500m, replicas: 2}
  - start: {name: cache, cpu: 1}
  - stop: cache
