# Each request is sent in turn. A fault is the fake server's: what goes wrong, and after how many tokens.
parts:
  - &hello [{role: user, content: Hello}]
  - &schema {type: object, properties: {city: {type: string}}, required: [city]}
  - &turn "<think>\nIt may rain.\n</think>\n\nOne moment 🌧\n<tool_call>\n{\"name\": \"get_weather\", \"arguments\": {\"city\": \"Oslo\"}}\n</tool_call>"
  - &chat {messages: *hello, tools: [{type: function, function: {name: get_weather, parameters: *schema}}]}
  - &responses {input: Hello, store: false, tools: [{type: function, name: get_weather, parameters: *schema}]}
  - &messages {messages: *hello, max_tokens: 100, tools: [{name: get_weather, input_schema: *schema}]}
  - &extras {logprobs: true, top_logprobs: 1, return_token_ids: true, return_prompt_token_ids: true, return_prompt_text: true}
  - &refused_midway [[error, 2], [400, 0]]

with flags:
  chat: {ask: POST /v1/chat/completions, body: *chat, model writes: *turn}
  chat, streamed: {ask: POST /v1/chat/completions, body: {<<: *chat, stream: true}, model writes: *turn}
  chat, with usage apart:
    ask: POST /v1/chat/completions
    body: {messages: *hello, stream: true, stream_options: {include_usage: true}, stop: there}
    pause: 0.1  # so that the stop is always found before the server has told its cached tokens
  chat, with extras: {ask: POST /v1/chat/completions, body: {<<: *extras, messages: *hello, n: 2}}
  chat, with extras, streamed:
    ask: POST /v1/chat/completions
    body: {<<: *extras, messages: *hello, stream: true}
    model writes: Hi
  chat, cut by the limit: {ask: POST /v1/chat/completions, body: {messages: *hello, max_tokens: 1}}
  chat, failed over: {ask: POST /v1/chat/completions, body: {messages: *hello}, faults: [[cut, 1]]}
  chat, failed midway: {ask: POST /v1/chat/completions, body: {messages: *hello, stream: true}, faults: *refused_midway}
  chat, with an unknown id: {ask: POST /v1/chat/completions, body: {messages: *hello}, model writes: [17250, 99999]}
  chat, with a bad field: {ask: POST /v1/chat/completions, body: {messages: *hello, temperature: 9}}
  chat, with an unknown model: {ask: POST /v1/chat/completions, body: {messages: *hello, model: other}}
  chat, with a turn to recall:
    ask: POST /v1/chat/completions
    body: {messages: [{role: user, content: Hello}, {role: assistant, content: Hi}, {role: user, content: More}]}
  chat, with a slip and a mend:
    ask: POST /v1/chat/completions
    body: {messages: *hello, tools: [{function: {name: add, parameters: {properties: {terms: {type: array}}}}}]}
    model writes: "<tool_call>\n{\"name\": \"Add\", \"arguments\": {\"terms\": \"[1, 2]\"}}\n</tool_call>"
  chat, with functions:
    ask: POST /v1/chat/completions
    body: {messages: *hello, functions: [{name: get_weather, parameters: *schema}]}
    model writes: *turn
  chat, with an old image:
    ask: POST /v1/chat/completions
    body: {messages: [{role: user, content: [{type: image_url, image_url: "data:,"}]}, {role: user, content: More}]}
  embeddings: {ask: POST /v1/embeddings, body: {input: Hello}, server answers: {data: [{index: 0, embedding: [0.5]}], usage: {prompt_tokens: 1}}}
  rerank: {ask: POST /v1/rerank, body: {query: a, documents: [b]}, server answers: {results: [{index: 0, relevance_score: 0.5}]}}
  responses, stored: {ask: POST /v1/responses, body: {input: Hello}}
  responses, after an unknown one: {ask: POST /v1/responses, body: {input: Hello, previous_response_id: resp_0}}
  an unknown response: {ask: GET /v1/responses/resp_0}
  completions: {ask: POST /v1/completions, body: {prompt: Hello, logprobs: 1}}
  completions, streamed: {ask: POST /v1/completions, body: {prompt: Hello, stream: true, echo: true}}
  responses: {ask: POST /v1/responses, body: *responses, model writes: *turn}
  responses, streamed: {ask: POST /v1/responses, body: {<<: *responses, stream: true}, model writes: *turn}
  responses, cut by the limit: {ask: POST /v1/responses, body: {<<: *responses, stream: true, max_output_tokens: 1}}
  responses, with a custom tool:
    ask: POST /v1/responses
    body: {<<: *responses, stream: true, tools: [{type: custom, name: shell}]}
    model writes: "<tool_call>\n{\"name\": \"shell\", \"arguments\": {\"input\": \"ls -l\"}}\n</tool_call>"
  responses, failed midway: {ask: POST /v1/responses, body: {<<: *responses, stream: true}, faults: *refused_midway}
  messages: {ask: POST /v1/messages, body: *messages, model writes: *turn}
  messages, streamed: {ask: POST /v1/messages, body: {<<: *messages, stream: true}, model writes: *turn}
  messages, with a stop: {ask: POST /v1/messages, body: {<<: *messages, stop_sequences: [there]}, pause: 0.1}
  messages, failed midway: {ask: POST /v1/messages, body: {<<: *messages, stream: true}, faults: *refused_midway}
  messages, with a bad field: {ask: POST /v1/messages, body: {<<: *messages, messages: 1}}
  count_tokens: {ask: POST /v1/messages/count_tokens, body: {messages: *hello}}
  tokenize: {ask: POST /tokenize, body: {prompt: Hi there.}}
  tokenize messages: {ask: POST /tokenize, body: {messages: *hello}}
  detokenize: {ask: POST /detokenize, body: {tokens: [17250, 612, 13]}}
  models: {ask: GET /v1/models}
  one model: {ask: GET /v1/models/fake}
  health: {ask: GET /health}
  ready: {ask: GET /ready}
  the inspector: {ask: GET /, only headers: [content-type, x-content-type-options]}
  a request's own id: {ask: GET /v1/models, headers: {x-request-id: mine}, only headers: [x-request-id]}
  a misspelt field:
    ask: POST /v1/chat/completions
    body: {messages: *hello, temprature: 0}
    only headers: [x-tokenweir-ignored]
  llama-server's chat path: {ask: POST /chat/completions, body: {messages: *hello, n_predict: 2}}
  llama-server's properties: {ask: GET /props}
  input tokens: {ask: POST /v1/responses/input_tokens, body: {input: Hello}}
  an unknown route: {ask: GET /v1/nothing}
  a wrong method: {ask: GET /v1/chat/completions}

with every key:
  no key: {ask: GET /v1/models}
  no key for messages: {ask: POST /v1/messages, body: {}}
  no key for a probe: {ask: GET /ready}
  no inspector: {ask: GET /, headers: &key {authorization: Bearer first-key}}
  an alias, and the file's key:
    ask: POST /v1/chat/completions
    headers: {x-api-key: second-key, x-request-id: logged}
    body: {model: gpt-5, messages: *hello, return_prompt_text: true}
    model writes: <muse>Hm.</muse>Hi<|endoftext|>there.
  another key's model: {ask: POST /v1/chat/completions, headers: {x-api-key: team-key}, body: {model: mine, messages: *hello}}
  a key for metrics: {ask: GET /v1/models, headers: {x-api-key: scraper-key}}
  too many streams: {ask: POST /v1/chat/completions, headers: *key, body: {model: mine, messages: *hello, n: 3}}
  too large: {ask: POST /v1/completions, headers: *key, body: {a: *chat, b: *chat, c: *chat}}
  one attempt: {ask: POST /v1/chat/completions, headers: *key, body: {model: mine, messages: *hello}, faults: [[500, 0]]}
  another origin:
    ask: GET /v1/models
    headers: {<<: *key, origin: "https://app.example"}
    only headers: [access-control-allow-origin]
