# GLM-4.7 and later. GLM-4.5 and 4.6 differ only in line breaks.
reasoning: {open: "<think>", close: "</think>"}
calls:
  arguments: tags
  open: "<tool_call>{name}"
  parameter: {open: "<arg_key>{key}</arg_key><arg_value>", close: "</arg_value>"}
  close: "</tool_call>"
