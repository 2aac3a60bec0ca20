# Reasoning in think tags, and no calls. Most other formats extend it.
reasoning:
  open: "<think>\n"
  close: "\n</think>\n\n"
