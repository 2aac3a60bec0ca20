# Prometheus alert rules. They expect the gateways to be scraped as the job `tokenweir`.
# promtool test rules deploy/monitoring/alerts.test.yaml
groups:
  - name: tokenweir
    rules:
      - alert: TokenweirDown
        expr: absent(up{job="tokenweir"} == 1)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "No gateway answers Prometheus."

      - alert: TokenweirGatewayDown
        expr: up{job="tokenweir"} == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The gateway at {{ $labels.instance }} does not answer Prometheus."

      - alert: TokenweirModelDown
        expr: max by (model) (tokenweir_replica_healthy) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "No gateway has a replica of {{ $labels.model }} in service."

      - alert: TokenweirReplicaDown
        expr: min by (model, replica) (tokenweir_replica_healthy) == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.replica }} is out of service for {{ $labels.model }}, on one gateway or more."

      # A stream that fails midway has the status 200, so this goes by how replies end.
      - alert: TokenweirRepliesFailing
        expr: |
          sum by (model) (rate(tokenweir_finish_reasons_total{reason="error"}[5m]))
            / sum by (model) (rate(tokenweir_requests_total[5m])) > 0.05
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Over 5% of the requests for {{ $labels.model }} fail."

      - alert: TokenweirSlowFirstToken
        expr: |
          histogram_quantile(0.95, sum by (model, le) (rate(tokenweir_time_to_first_token_seconds_bucket[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One request in twenty waits over 10 s for the first token of {{ $labels.model }}."

      - alert: TokenweirStoreFailing
        expr: sum by (instance) (rate(tokenweir_store_failures_total[1m])) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The store fails {{ $labels.instance }}. Stored ids are not found, and each gateway holds the keys' limits alone."

      - alert: TokenweirReloadFailed
        expr: increase(tokenweir_reloads_total{outcome="failed"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has rejected a changed config. Its log says why."

      - alert: TokenweirRecordsLost
        expr: increase(tokenweir_records_lost_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot write its records."

      - alert: TokenweirGatewayBusy
        expr: rate(process_cpu_seconds_total{job="tokenweir"}[5m]) > 0.8
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has nearly filled its core. Add a gateway."
