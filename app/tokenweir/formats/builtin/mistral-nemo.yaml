extends: nemotron-v2
reasoning: null
calls:
  section: {open: "[TOOL_CALLS][", close: "]"}
  envelope: '{"name": "{name}", "arguments": {arguments}, "id": "{id}"}'
