# Ministral 3, Magistral and later
reasoning: {open: "[THINK]", close: "[/THINK]"}
calls:
  open: "[TOOL_CALLS]{name}[ARGS]"
