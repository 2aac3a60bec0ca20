reasoning: {open: "<|channel>thought\n", close: "\n<channel|>"}
calls:
  arguments: literal
  open: "<|tool_call>call:{name}"
  quote: {open: '<|"|>', close: '<|"|>'}
  close: "<tool_call|>"
