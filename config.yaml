# tokenweir serve --config config.yaml
# Every key is described in docs/configuration.md. Flags beat TOKENWEIR_* variables, which beat this file.

server:
  host: 127.0.0.1
  port: 8400
  api_keys: []                   # such as ["${GATEWAY_KEY}"]; with none, any program that can connect is served

models:
  # No upstreams: a small model runs inside the gateway.
  - name: smollm2                # what clients ask for
    tokenizer: HuggingFaceTB/SmolLM2-360M-Instruct

  # Two replicas of one model. While they are down, they are retried and the other models are served.
  - name: qwen3
    aliases: ["claude-*", "gpt-*"]
    tokenizer: null              # a hub id or a folder; null takes the one that the upstream reports
    chat_template: null          # a file that replaces the model's own
    format: auto                 # or a built-in name, or a format written in place
    thinking_budget: 4096
    upstreams:
      - url: http://127.0.0.1:8000
        kind: auto               # vllm, sglang, llamacpp
        model: null              # the upstream's name for the model; null finds it
        # api_key: ${VLLM_KEY}
      - url: http://127.0.0.1:30000

  # No name: every model that the server lists is served under its own.
  - upstreams:
      - url: http://127.0.0.1:8080
