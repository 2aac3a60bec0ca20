# Cohere's Command R7B and Command A
reasoning: {open: "<|START_THINKING|>", close: "<|END_THINKING|>"}
text: {open: "<|START_RESPONSE|>", close: "<|END_RESPONSE|>"}
calls:
  section: {open: "<|START_ACTION|>[\n    ", close: "\n]<|END_ACTION|>"}
  envelope: '{"tool_call_id": "{index}", "tool_name": "{name}", "parameters": {arguments}}'
  separator: ",\n    "
