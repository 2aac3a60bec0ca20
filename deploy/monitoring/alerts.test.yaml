# promtool test rules deploy/monitoring/alerts.test.yaml
# A case with no `exp_alerts` says that the alert is silent at that time.
rule_files: [alerts.yaml]

tests:
  - name: a restart is no outage, but a gateway that stays away is, and then the last one
    interval: 1m
    input_series:
      - {series: 'up{job="tokenweir", instance="a"}', values: 1 0 1 0x10}
      - {series: 'up{job="tokenweir", instance="b"}', values: 1x7 0x5}
    alert_rule_test:
      - {alertname: TokenweirGatewayDown, eval_time: 2m}
      - alertname: TokenweirGatewayDown
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, job: tokenweir, instance: a}
            exp_annotations:
              summary: "The gateway at a does not answer Prometheus."
      - {alertname: TokenweirDown, eval_time: 7m}
      - alertname: TokenweirDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: "No gateway answers Prometheus."

  - name: one replica goes, and then the other
    interval: 1m
    input_series:
      - {series: 'tokenweir_replica_healthy{model="m", replica="one"}', values: 1 0x10}
      - {series: 'tokenweir_replica_healthy{model="m", replica="two"}', values: 1x5 0x5}
    alert_rule_test:
      - alertname: TokenweirReplicaDown
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: warning, model: m, replica: one}
            exp_annotations:
              summary: "one is out of service for m, on one gateway or more."
      - {alertname: TokenweirModelDown, eval_time: 5m}
      - alertname: TokenweirModelDown
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: critical, model: m}
            exp_annotations:
              summary: "No gateway has a replica of m in service."

  - name: one error in a hundred is borne, and one in ten is not
    interval: 1m
    input_series:
      - {series: 'tokenweir_requests_total{model="m", status="200"}', values: 0+100x20}
      - {series: 'tokenweir_finish_reasons_total{model="m", reason="error"}', values: 0+1x10 20+10x9}
    alert_rule_test:
      - {alertname: TokenweirRepliesFailing, eval_time: 10m}
      - alertname: TokenweirRepliesFailing
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: critical, model: m}
            exp_annotations:
              summary: "Over 5% of the requests for m fail."

  - name: first tokens become slow
    interval: 1m
    input_series:
      - {series: 'tokenweir_time_to_first_token_seconds_bucket{model="m", le="10"}', values: 0+100x14 1400x20}
      - {series: 'tokenweir_time_to_first_token_seconds_bucket{model="m", le="30"}', values: 0+100x35}
      - {series: 'tokenweir_time_to_first_token_seconds_bucket{model="m", le="+Inf"}', values: 0+100x35}
    alert_rule_test:
      - {alertname: TokenweirSlowFirstToken, eval_time: 14m}
      - alertname: TokenweirSlowFirstToken
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, model: m}
            exp_annotations:
              summary: "One request in twenty waits over 10 s for the first token of m."

  - name: one failed call of the store is borne, and a run of them is not
    interval: 1m
    input_series:
      - {series: 'tokenweir_store_failures_total{instance="a", operation="get"}', values: 0 1x5 2+9x10}
    alert_rule_test:
      - {alertname: TokenweirStoreFailing, eval_time: 3m}
      - alertname: TokenweirStoreFailing
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: "The store fails a. Stored ids are not found, and each gateway holds the keys' limits alone."

  - name: a config is rejected, and records are lost
    interval: 1m
    input_series:
      - {series: 'tokenweir_reloads_total{instance="a", outcome="applied"}', values: 0+1x10}
      - {series: 'tokenweir_reloads_total{instance="a", outcome="failed"}', values: 0x5 1x5}
      - {series: 'tokenweir_records_lost_total{instance="a"}', values: 0x5 3x5}
    alert_rule_test:
      - {alertname: TokenweirReloadFailed, eval_time: 4m}
      - alertname: TokenweirReloadFailed
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, outcome: failed}
            exp_annotations:
              summary: "a has rejected a changed config. Its log says why."
      - {alertname: TokenweirRecordsLost, eval_time: 4m}
      - alertname: TokenweirRecordsLost
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: "a cannot write its records."

  - name: one gateway fills its core, and the other half of it
    interval: 1m
    input_series:
      - {series: 'process_cpu_seconds_total{job="tokenweir", instance="a"}', values: 0+57x20}
      - {series: 'process_cpu_seconds_total{job="tokenweir", instance="b"}', values: 0+30x20}
    alert_rule_test:
      - alertname: TokenweirGatewayBusy
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: warning, job: tokenweir, instance: a}
            exp_annotations:
              summary: "a has nearly filled its core. Add a gateway."
