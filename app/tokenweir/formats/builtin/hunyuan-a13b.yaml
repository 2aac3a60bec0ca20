# The model wraps its answer in tags that its template never shows.
extends: nemotron-v2
reasoning: {open: "<think>\n", close: "\n</think>\n"}
text: {open: ["助手：", "<answer>\n"], close: "\n</answer>"}
calls:
  section: {open: "<tool_calls>[", close: "]</tool_calls>"}
