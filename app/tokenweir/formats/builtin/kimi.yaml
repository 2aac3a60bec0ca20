# Kimi K2 and K2.5. The call's id is the only place where its name appears.
reasoning: {open: "<think>", close: "</think>"}
calls:
  section: {open: "<|tool_calls_section_begin|>", close: "<|tool_calls_section_end|>"}
  open:
    - "<|tool_call_begin|>functions.{name}:{index}<|tool_call_argument_begin|>"
    - "<|tool_call_begin|>{name}:{index}<|tool_call_argument_begin|>"
    - "<|tool_call_begin|>functions.{name}<|tool_call_argument_begin|>"
  close: "<|tool_call_end|>"
