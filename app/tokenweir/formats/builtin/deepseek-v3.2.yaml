extends: deepseek-v4
calls:
  section: {open: "\n\n<｜DSML｜function_calls>\n", close: "\n</｜DSML｜function_calls>"}
