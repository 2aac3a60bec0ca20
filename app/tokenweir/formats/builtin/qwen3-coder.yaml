# Qwen3-Coder, Qwen3.5 and later, Nemotron 3
extends: think
calls:
  arguments: tags
  section: {open: "<tool_call>\n", close: "\n</tool_call>"}
  section_per_call: true
  open: "<function={name}>\n"
  parameter: {open: "<parameter={key}>\n", close: "\n</parameter>\n"}
  close: "</function>"
  separator: "\n"
