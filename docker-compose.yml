# docker compose up                   a small model on the embedded engine, at http://127.0.0.1:8400
# docker compose --profile vllm up    also vLLM on a GPU, with a gateway before it at http://127.0.0.1:8401
#
# For gateways to share what they remember, or keep it over a restart:
# TOKENWEIR_STORE=valkey://valkey docker compose --profile valkey up
#
# Set TOKENWEIR_API_KEYS before you publish a port beyond loopback.

x-gateway: &gateway
  build: .
  environment:
    - TOKENWEIR_API_KEYS
    - TOKENWEIR_STORE
    - HF_TOKEN
  volumes:
    - gateway-cache:/cache
  stop_grace_period: 70s  # open streams get `shutdown_grace`, 60 s, to finish
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]

services:
  tokenweir:
    <<: *gateway
    ports: ["127.0.0.1:8400:8400"]

  tokenweir-vllm:
    <<: *gateway
    profiles: [vllm]
    command: [serve, --upstream, "http://vllm:8000"]
    ports: ["127.0.0.1:8401:8400"]
    depends_on: [vllm]  # so that vLLM outlasts the gateway's open streams

  valkey:  # it publishes no port, and writes nothing to a disk
    profiles: [valkey]
    image: valkey/valkey:8
    command: [--save, "", --maxmemory, 512mb, --maxmemory-policy, allkeys-lru]

  vllm:
    profiles: [vllm]
    image: vllm/vllm-openai:${VLLM_VERSION:-latest}
    command: ["${MODEL:-Qwen/Qwen3-0.6B}"]  # no parser flags: the gateway reads the token ids
    environment:
      - HF_TOKEN
    volumes:
      - vllm-cache:/root/.cache/huggingface
    shm_size: 2gb
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}

volumes:
  gateway-cache:
  vllm-cache:
