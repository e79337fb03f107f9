# Local shared containers, from docs/recipes.md.
kind: Scenario
shape: sockets=2,cores=8,threads=2
config:
  shared: {locality: numa}
steps:
  - start: {name: web, cpu: 1500m, replicas: 2}
