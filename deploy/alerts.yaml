# Prometheus alert rules. They expect a job named rehost, which scrapes /metrics at one address of
# the ingress. docs/monitoring.md has that job.
groups:
  - name: rehost
    rules:
      - alert: RehostUnreachable
        expr: up{job="rehost"} == 0 or absent(up{job="rehost"})
        for: 2m
        labels: {severity: page}
        annotations:
          summary: Prometheus cannot read the ingress's metrics. It is down, or refuses the key.

      - alert: RehostModelFailed
        expr: max by (model) (rehost_model_state{state="failed"}) == 1
        for: 1m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.model }} cannot serve. `rehost status` says why."

      - alert: RehostModelErrors
        expr: |
          sum by (model) (rate(rehost_requests_total{status=~"5.."}[5m]))
            / sum by (model) (rate(rehost_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: page}
        annotations:
          summary: >-
            {{ $labels.model }} fails {{ $value | humanizePercentage }} of its requests.
            `rehost logs --errors` has their causes.

      # An endpoint also fails when its model is missing, or its pipeline runs out of time.
      - alert: RehostEndpointErrors
        expr: |
          sum by (endpoint) (rate(rehost_endpoint_requests_total{status=~"5.."}[5m]))
            / sum by (endpoint) (rate(rehost_endpoint_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.endpoint }} fails {{ $value | humanizePercentage }} of its requests."

      - alert: RehostModelSlow
        expr: |
          histogram_quantile(0.99, sum by (model, le) (rate(rehost_request_seconds_bucket[10m]))) > 1
            > 3 * histogram_quantile(
              0.99, sum by (model, le) (rate(rehost_request_seconds_bucket[1h] offset 1h))
            )
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            The p99 of {{ $labels.model }} is {{ $value | humanizeDuration }}, over three times that
            of an hour ago. The console shows in which stage.

      - alert: RehostWorkersRestarting
        expr: sum by (model) (increase(rehost_worker_restarts_total[15m])) >= 2
        labels: {severity: warning}
        annotations:
          summary: The workers of {{ $labels.model }} keep crashing, hanging or running out of memory.

      - alert: RehostReplicasMissing
        expr: max by (model) (rehost_replicas_wanted - rehost_replicas_running) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} lacks replicas. `rehost status` says what it waits for."

      - alert: RehostReleaseFailed
        expr: max by (model) (rehost_release_failed) == 1
        labels: {severity: warning}
        annotations:
          summary: The last release of {{ $labels.model }} failed. The earlier revision serves on.

      - alert: RehostUnknownNames
        expr: sum(increase(rehost_unknown_name_requests_total[1h])) > 0
        labels: {severity: info}
        annotations:
          summary: Callers ask for names that do not exist. `rehost status` lists them.
