# gpt-oss. The model writes the recipient after the channel, and its template before it.
channels: true
reasoning:
  open: ["<|channel|>analysis<|message|>", "<|channel|>analysis{any}<|message|>"]
  close: &end ["<|end|><|start|>assistant", "<|end|>"]
text:
  open: ["<|channel|>final<|message|>", "<|channel|>{any}<|message|>", "<|channel|>{any}<|constrain|>{any}<|message|>"]
  close: *end
calls:
  open:
    - "<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>"
    - "<|channel|>{any} to=functions.{name} {any}<|message|>"
    - "<|channel|>{any} to=functions.{name} {any}<|constrain|>{any}<|message|>"
    - "<|channel|>{any} to=functions.{name} {any}<|channel|>{any}<|message|>"
    - "<|channel|>{any} to=functions.{name} {any}<|channel|>{any}<|constrain|>{any}<|message|>"
    - " to=functions.{name}<|channel|>{any}<|message|>"
    - " to=functions.{name}<|channel|>{any}<|constrain|>{any}<|message|>"
    - "<|channel|>commentary to={name} {any}<|message|>"
    - "<|channel|>commentary to={name} {any}<|constrain|>{any}<|message|>"
  separator: "<|end|><|start|>assistant"
