# DeepSeek V3, R1 and its distills
extends: deepseek-v3.1
reasoning: {open: "<think>\n", close: "\n</think>\n\n"}
calls:
  open: "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{name}\n```json\n"
  close: ["\n```<｜tool▁call▁end｜>", "<｜tool▁call▁end｜>"]
  separator: "\n"
