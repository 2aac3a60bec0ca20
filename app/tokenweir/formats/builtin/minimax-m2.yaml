extends: think
calls:
  arguments: tags
  section: {open: "<minimax:tool_call>\n", close: "\n</minimax:tool_call>"}
  open: "<invoke name=\"{name}\">\n"
  parameter: {open: '<parameter name="{key}">', close: "</parameter>\n"}
  close: "</invoke>"
  separator: "\n"
