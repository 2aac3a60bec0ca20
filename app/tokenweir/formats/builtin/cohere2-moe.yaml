extends: command-r
text: {open: "<|START_TEXT|>", close: "<|END_TEXT|>"}
