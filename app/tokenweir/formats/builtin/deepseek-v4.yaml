# DeepSeek V4. Only ｜DSML｜ is a token, so each tag spans several.
reasoning: {open: "<think>", close: "</think>"}
calls:
  arguments: tags
  section: {open: "\n\n<｜DSML｜tool_calls>\n", close: "\n</｜DSML｜tool_calls>"}
  open: "<｜DSML｜invoke name=\"{name}\">\n"
  parameter:
    open: '<｜DSML｜parameter name="{key}" string="{type}">'
    close: "</｜DSML｜parameter>\n"
  close: "</｜DSML｜invoke>"
  separator: "\n"
