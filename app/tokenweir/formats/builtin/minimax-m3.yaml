reasoning: {open: "<mm:think>\n", close: "\n</mm:think>\n\n"}
