reasoning: {open: "<think>", close: "</think>"}
calls:
  arguments: python
  section: {open: "<|tool_call_start|>[", close: "]<|tool_call_end|>"}
  open: "{name}"
  separator: ", "
