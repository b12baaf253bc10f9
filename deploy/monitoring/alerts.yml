# Prometheus rules for the nodes of one site, scraped as the job `substrate`.
groups:
  - name: substrate
    rules:
      - alert: SubstrateNodeDown
        expr: up{job="substrate"} == 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} cannot be scraped."}
      - alert: SubstrateProbeFailing
        expr: substrate_probe_answered == 0
        for: 2m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} is drained, or its models do not answer."}
      - alert: SubstrateErrorBudgetSpent
        # The node that has heard of most minutes knows best.
        expr: max by (region) (substrate_error_budget_left_seconds) < 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.region }} is under 99.99% uptime over 30 days."}
      - alert: SubstrateDeadlinesMissed
        expr: >
          sum by (model) (rate(substrate_requests_total{outcome="missed"}[5m]))
          / sum by (model) (rate(substrate_budgets_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "Over 1% of the budgets for {{ $labels.model }} are accepted and then missed."}
      - alert: SubstrateRefusing
        expr: >
          sum by (model) (rate(substrate_overloads_total[5m]))
          / sum by (model) (rate(substrate_requests_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Over 5% of the requests for {{ $labels.model }} need more nodes or longer budgets."}
      - alert: SubstrateRequestsFailing
        expr: sum by (model) (rate(substrate_requests_total{outcome="failed"}[5m])) > 0
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "Requests for {{ $labels.model }} fail; the nodes' logs say where."}
      - alert: SubstrateRecordsNotStored
        expr: sum without (file) (rate(substrate_write_failures_total[5m])) > 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} cannot write its records; its disk may be full."}
      - alert: SubstrateNatsLost
        expr: substrate_grid_nats_up == 0
        for: 2m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} serves without NATS, and takes no admin changes."}
      - alert: SubstrateBridgeStalled
        expr: substrate_bridge_oldest_seconds > 300
        labels: {severity: warning}
        annotations: {summary: "Results for {{ $labels.route }} have waited over five minutes."}
      - alert: SubstrateOutboxFilling
        expr: substrate_bridge_backlog_bytes / substrate_bridge_outbox_bytes > 0.8
        labels: {severity: warning}
        annotations: {summary: "The outbox of {{ $labels.route }} is over 80% full."}
      - alert: SubstrateBridgeDropping
        expr: max_over_time(substrate_bridge_full[5m]) > 0
        labels: {severity: critical}
        annotations: {summary: "Results for {{ $labels.route }} are being lost."}
