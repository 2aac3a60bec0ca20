reasoning: {open: "<think>", close: "</think>"}
calls:
  section: {open: "<｜tool▁calls▁begin｜>", close: "<｜tool▁calls▁end｜>"}
  open: "<｜tool▁call▁begin｜>{name}<｜tool▁sep｜>"
  close: "<｜tool▁call▁end｜>"
