channels: true
reasoning:
  open: "<|think|>"
  close: &end ["<|end|><|begin|>assistant", "<|end|>"]
text: {open: "<|content|>", close: *end}
calls:
  section: {open: "<|tool_calls|>"}
  open: "<|tool_call:begin|>{id}<|tool_call:name|>{name}<|tool_call:args|>"
  close: "<|tool_call:end|>"
