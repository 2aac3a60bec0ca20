server:
  log_format: json
  shutdown_grace: 60

models:
  - tokenizer: /models/Qwen3-8B
    upstreams:
      - url: http://model-servers:8000
        resolve: dns
