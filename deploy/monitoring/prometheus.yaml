# prometheus --config.file deploy/monitoring/prometheus.yaml --web.listen-address 127.0.0.1:9090
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: tokenweir  # the rules and the dashboard know it by this name
    authorization: {credentials_file: /etc/tokenweir/prometheus.key}  # a key with `only_metrics`
    static_configs:
      # Each gateway, and never the proxy before them: each counts only its own requests.
      - targets: ["127.0.0.1:8401", "127.0.0.1:8402", "127.0.0.1:8403"]
