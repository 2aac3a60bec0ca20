# Hermes, Qwen2.5, Qwen3, QwQ, Granite 4, MiMo-VL
extends: think
calls:
  open: "<tool_call>\n"
  envelope: '{"name": "{name}", "arguments": {arguments}}'
  close: "\n</tool_call>"
  separator: "\n"
