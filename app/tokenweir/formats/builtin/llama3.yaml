# Llama 3.1 to 3.3. With no marker, the object is a call only if it names a declared tool.
calls:
  open: ["", "<|python_tag|>"]
  envelope: '{"name": "{name}", "parameters": {arguments}}'
  separator: "; "
