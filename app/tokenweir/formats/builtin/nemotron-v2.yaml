extends: think
calls:
  section: {open: "<TOOLCALL>[", close: "]</TOOLCALL>"}
  envelope: '{"name": "{name}", "arguments": {arguments}}'
  separator: ", "
