extends: nemotron-v2
reasoning: {open: "Here are my reasoning steps:\n", close: "\n[BEGIN FINAL RESPONSE]\n"}
calls:
  section: {open: "\n<tool_calls>[", close: "]</tool_calls>"}
