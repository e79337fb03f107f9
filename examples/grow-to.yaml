# Room to grow, from docs/recipes.md. Without the annotation, db starts on NUMA node 0 and grows into node 1.
kind: Scenario
shape: sockets=2,cores=8,threads=2
steps:
  - start: {name: other, cpu: 12}
  - start: {name: db, cpu: 2, annotations: {grow-to.corepin.nri: "4"}}
  - resize: {name: db, cpu: 4}
