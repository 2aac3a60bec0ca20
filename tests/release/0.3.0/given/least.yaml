# Only what is required, so that all the rest is a default.
models:
  - upstreams:
      - url: http://127.0.0.1:8000
