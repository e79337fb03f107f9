groups:
  - name: corepin
    rules:
      - alert: CorepinNotManaging
        expr: corepin_connected == 0 or up{job="corepin"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: New containers on {{ $labels.node }} start unpinned, because corepin is down or not connected.
      - alert: CorepinTrouble
        expr: corepin_trouble{kind!="Disconnected"} == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: corepin on {{ $labels.node }} reports {{ $labels.kind }}; corepin status has the remedy.
      - alert: CorepinRefusingPods
        expr: sum by (node, reason) (increase(corepin_refusals_total[10m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: corepin on {{ $labels.node }} keeps refusing a container ({{ $labels.reason }}).
      - alert: CorepinUnpinnedContainers
        expr: corepin_unpinned_containers > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Containers on {{ $labels.node }} should have exclusive CPUs and run in the shared pool; corepin status names them.
      - alert: CorepinIncompleteContainers
        expr: corepin_incomplete_containers > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Containers on {{ $labels.node }} lack corepin's variables or mounts until they restart; corepin status names them.
      - alert: CorepinDegradedContainers
        expr: corepin_degraded_containers > 0
        for: 30m
        labels: {severity: info}
        annotations:
          summary: Containers on {{ $labels.node }} have less than they asked for; corepin status names them.
      - alert: CorepinSlowReplies
        expr: histogram_quantile(0.99, sum by (node, le) (rate(corepin_reply_duration_seconds_bucket[10m]))) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Replies on {{ $labels.node }} are nearing the runtime's 2 s deadline.
      # The rest need --container-metrics (Helm: metrics.containers).
      - alert: CorepinPoolStarving
        # Where the kernel does not say how long containers wait, a full pool is enough.
        expr: >-
          sum by (node, pool) (rate(corepin_pool_cpu_seconds_total{pool!="exclusive", mode="busy"}[5m]))
          / sum by (node, pool) (rate(corepin_pool_cpu_seconds_total[5m])) >= 0.9
          unless on (node, pool) rate(corepin_pool_waited_seconds_total[5m]) < 0.25
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.pool }} pool of {{ $labels.node }} is too small for its containers; corepin top shows who uses it.
      - alert: CorepinIdleExclusiveCpus
        # CPUs that a pod lends are not wasted.
        expr: >-
          sum by (node, namespace, pod) (rate(corepin_container_used_seconds_total[30m]))
          / sum by (node, namespace, pod) (corepin_container_held_cpus) < 0.1
          unless on (node, namespace, pod) corepin_container_lent_cpus > 0
        for: 24h
        labels: {severity: info}
        annotations:
          summary: Pod {{ $labels.namespace }}/{{ $labels.pod }} has used under a tenth of its exclusive CPUs for a day; it could request fewer.
      - alert: CorepinPinnedContainerThrottled
        expr: rate(corepin_container_throttled_periods_total[5m]) > 1
        for: 15m
        labels: {severity: info}
        annotations:
          summary: Pinned container {{ $labels.namespace }}/{{ $labels.pod }}/{{ $labels.container }} is throttled by the {{ $labels.quota }}'s CPU quota.
