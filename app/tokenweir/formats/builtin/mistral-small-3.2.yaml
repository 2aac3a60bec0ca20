extends: mistral
calls:
  open: ["[TOOL_CALLS]{name}[CALL_ID]{id}[ARGS]", "[TOOL_CALLS]{name}[ARGS]"]
