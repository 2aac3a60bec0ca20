# The name is the object's only key.
reasoning: {open: "<|inner_prefix|>", close: "<|inner_suffix|>"}
calls:
  section: {open: "<|tools_prefix|>[", close: "]<|tools_suffix|>"}
  open: '{"{name}": '
  close: "}"
  separator: ", "
