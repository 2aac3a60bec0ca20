# Granite 3.1 to 3.3. Their templates ask for these calls in words, and never render one.
extends: nemotron-v2
calls:
  section: {open: "<|tool_call|>[", close: "]"}
