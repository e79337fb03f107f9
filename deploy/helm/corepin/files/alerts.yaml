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
