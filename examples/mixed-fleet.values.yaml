# Helm values for the mixed fleet of docs/recipes.md.

# For every node that no group selects.
config:
  version: 1

nodeGroups:
  - name: dpdk
    nodeSelector: {pool: dpdk}
    config:
      placement: {numa: single-numa-node, smt: whole-cores}
      memory: local
      interrupts: steer
  - name: batch
    nodeSelector: {pool: batch}
    config:
      onShortage: share
