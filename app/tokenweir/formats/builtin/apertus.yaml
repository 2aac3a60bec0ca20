# The name is the object's only key.
calls:
  section: {open: "<|tools_prefix|>[", close: "]<|tools_suffix|>"}
  open: '{"{name}": '
  close: "}"
  separator: ", "
