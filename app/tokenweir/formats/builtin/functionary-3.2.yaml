# The prompt ends with the first >>>.
channels: true
text: {open: ">>>all\n"}
calls:
  open: ">>>{name}\n"
