# Every key. All but `host` have a value that is not the default.
server:
  host: 127.0.0.1
  port: 8411
  api_keys:
    - first-key
    - {name: team, key: team-key, models: [other], max_streams: 1, operator: true}
    - {name: batch, key: batch-key, requests_per_minute: 600, tokens_per_minute: 90000, priority: 5}
    - {name: scraper, key_file: scraper.txt, only_metrics: true}
  api_key_file: keys.txt
  cors_origins: ["https://app.example"]
  inspector: false
  log_format: json
  reasoning_field: reasoning
  max_body_bytes: 400
  max_streams: 2
  connect_timeout: 30
  first_token_timeout: 61
  token_timeout: 62
  send_timeout: 63
  ping_interval: 64
  health_interval: 65
  shutdown_grace: 1
  max_attempts: 1
  store: "off"
  store_max_bytes: 1000000
  store_expiry: 66
  store_timeout: 2
  records_file: /dev/null
  records: faults
  record_logprobs: true
  recent_replies: 5
  lend_upstream_keys: true
  share_prefix_cache: true
  forward_headers: [x-tenant]
  read_ahead: false
models:
  - name: mine
    aliases: ["gpt-*"]
    fallbacks: [spare]
    defaults: {temperature: 0.5}
    plain_readings: false
    tokenizer: ${MODEL}
    revision: v1
    chat_template: template.jinja
    chat_template_kwargs: {motto: Be brief.}
    format:
      extends: hermes
      reasoning: {open: "<muse>", close: "</muse>"}
    reasoning_field: reasoning
    thinking_budget: 50
    ensure_answer: true
    calls_in_reasoning: false
    greedy_structure: true
    stop_scope: all
    skip_special_tokens: false
    special_replacements: {"<|endoftext|>": "¶"}
    metaspace_escape: ["\uE000", "\uE001"]
    trust_control_tokens: true
    strict_tools: true
    loop_limit: 100
    max_images: 3
    image_placeholder: "<|endoftext|>"
    upstreams:
      - url: ${UPSTREAM}/v1
        kind: vllm
        model: fake
        api_key: secret
        resolve: dns
        headers: {x-route: near}
  - name: spare
    tokenizer: ${MODEL}
    upstreams:
      - {url: "${UPSTREAM}", kind: vllm, model: fake, on_demand: true}
