# The image sets the host and the port, and the Secret the API keys.
server:
  log_format: json
  shutdown_grace: 60

models:
  # With no `name`, every model that the servers list is served, with the tokenizer that they name.
  - upstreams:
      - url: http://model-servers:8000
        resolve: dns  # each pod behind the headless Service is a replica
