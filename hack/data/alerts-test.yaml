# For `promtool test rules`. Each alert has series that set it off, and look-alikes that must not.
rule_files: [../../deploy/helm/corepin/files/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'corepin_connected{node="cut-off"}', values: 0x40}
      - {series: 'corepin_connected{node="restarted"}', values: 1 1 1 0 0 0 1x34}
      - {series: 'up{job="corepin", node="down"}', values: 0x40}
      - {series: 'up{job="another", node="restarted"}', values: 0x40}
      - {series: 'corepin_trouble{node="cut-off", kind="Disconnected"}', values: 1x40}
      - {series: 'corepin_trouble{node="a", kind="Standby"}', values: 1x40}
      - {series: 'corepin_trouble{node="a", kind="ConfigRejected"}', values: 0x40}
      - {series: 'corepin_refusals_total{node="a", reason="whole_cores"}', values: 0+5x40}
      - {series: 'corepin_refusals_total{node="once", reason="whole_cores"}', values: 0x25 1x15}
      - {series: 'corepin_unpinned_containers{node="a"}', values: 1x40}
      - {series: 'corepin_unpinned_containers{node="briefly"}', values: 0x25 1x15}
      - {series: 'corepin_incomplete_containers{node="a"}', values: 1x40}
      - {series: 'corepin_incomplete_containers{node="briefly"}', values: 0x20 1x20}
      - {series: 'corepin_degraded_containers{node="a"}', values: 2x40}
      - {series: 'corepin_degraded_containers{node="briefly"}', values: 0x20 1x20}
      - {series: 'corepin_reply_duration_seconds_bucket{node="a", le="0.25"}', values: 0+90x40}
      - {series: 'corepin_reply_duration_seconds_bucket{node="a", le="1.0"}', values: 0+100x40}
      - {series: 'corepin_reply_duration_seconds_bucket{node="a", le="+Inf"}', values: 0+100x40}
      - {series: 'corepin_reply_duration_seconds_bucket{node="quick", le="0.25"}', values: 0+100x40}
      - {series: 'corepin_reply_duration_seconds_bucket{node="quick", le="+Inf"}', values: 0+100x40}
    alert_rule_test:
      - alertname: CorepinNotManaging
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, node: cut-off}
            exp_annotations: {summary: "New containers on cut-off start unpinned, because corepin is down or not connected."}
          - exp_labels: {severity: critical, node: down, job: corepin}
            exp_annotations: {summary: "New containers on down start unpinned, because corepin is down or not connected."}
      - alertname: CorepinTrouble
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, node: a, kind: Standby}
            exp_annotations: {summary: corepin on a reports Standby; corepin status has the remedy.}
      - alertname: CorepinRefusingPods
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, node: a, reason: whole_cores}
            exp_annotations: {summary: corepin on a keeps refusing a container (whole_cores).}
      - alertname: CorepinUnpinnedContainers
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, node: a}
            exp_annotations: {summary: Containers on a should have exclusive CPUs and run in the shared pool; corepin status names them.}
      - alertname: CorepinIncompleteContainers
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, node: a}
            exp_annotations: {summary: Containers on a lack corepin's variables or mounts until they restart; corepin status names them.}
      - alertname: CorepinDegradedContainers
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: info, node: a}
            exp_annotations: {summary: Containers on a have less than they asked for; corepin status names them.}
      - alertname: CorepinSlowReplies
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, node: a}
            exp_annotations: {summary: Replies on a are nearing the runtime's 2 s deadline.}

  - interval: 1m
    input_series:
      - {series: 'corepin_pool_cpu_seconds_total{node="starving", pool="shared", mode="busy"}', values: 0+57x30}
      - {series: 'corepin_pool_cpu_seconds_total{node="starving", pool="shared", mode="idle"}', values: 0+3x30}
      - {series: 'corepin_pool_waited_seconds_total{node="starving", pool="shared"}', values: 0+30x30}
      - {series: 'corepin_pool_cpu_seconds_total{node="no-psi", pool="reserved", mode="busy"}', values: 0+60x30}
      # Full of BestEffort work, so nobody with a request waits.
      - {series: 'corepin_pool_cpu_seconds_total{node="batch", pool="shared", mode="busy"}', values: 0+60x30}
      - {series: 'corepin_pool_waited_seconds_total{node="batch", pool="shared"}', values: 0+3x30}
      # Containers wait for their own quotas, in a pool with room.
      - {series: 'corepin_pool_cpu_seconds_total{node="capped", pool="shared", mode="busy"}', values: 0+30x30}
      - {series: 'corepin_pool_cpu_seconds_total{node="capped", pool="shared", mode="idle"}', values: 0+30x30}
      - {series: 'corepin_pool_waited_seconds_total{node="capped", pool="shared"}', values: 0+60x30}
      - {series: 'corepin_pool_cpu_seconds_total{node="pollers", pool="exclusive", mode="busy"}', values: 0+60x30}
      - {series: 'corepin_container_throttled_periods_total{namespace="shop", pod="db", container="app", quota="pod"}', values: 0+300x30}
      - {series: 'corepin_container_throttled_periods_total{namespace="shop", pod="db", container="app", quota="container"}', values: 900x30}
    alert_rule_test:
      - alertname: CorepinPoolStarving
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, node: starving, pool: shared}
            exp_annotations: {summary: The shared pool of starving is too small for its containers; corepin top shows who uses it.}
          - exp_labels: {severity: warning, node: no-psi, pool: reserved}
            exp_annotations: {summary: The reserved pool of no-psi is too small for its containers; corepin top shows who uses it.}
      - alertname: CorepinPinnedContainerThrottled
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: info, namespace: shop, pod: db, container: app, quota: pod}
            exp_annotations: {summary: Pinned container shop/db/app is throttled by the pod's CPU quota.}

  - interval: 5m
    input_series:
      - {series: 'corepin_container_held_cpus{node="a", namespace="shop", pod="idle"}', values: 8x312}
      - {series: 'corepin_container_used_seconds_total{node="a", namespace="shop", pod="idle"}', values: 0+60x312}
      # It needs its CPUs for an hour a day.
      - {series: 'corepin_container_held_cpus{node="a", namespace="shop", pod="peak"}', values: 8x312}
      - {series: 'corepin_container_used_seconds_total{node="a", namespace="shop", pod="peak"}', values: 0x150 0+2000x12 24000x148}
      - {series: 'corepin_container_held_cpus{node="a", namespace="shop", pod="lender"}', values: 8x312}
      - {series: 'corepin_container_used_seconds_total{node="a", namespace="shop", pod="lender"}', values: 0+60x312}
      - {series: 'corepin_container_lent_cpus{node="a", namespace="shop", pod="lender"}', values: 6x312}
      # Its use cannot be read.
      - {series: 'corepin_container_held_cpus{node="a", namespace="shop", pod="unknown"}', values: 8x312}
    alert_rule_test:
      - alertname: CorepinIdleExclusiveCpus
        eval_time: 25h
        exp_alerts:
          - exp_labels: {severity: info, node: a, namespace: shop, pod: idle}
            exp_annotations: {summary: Pod shop/idle has used under a tenth of its exclusive CPUs for a day; it could request fewer.}
