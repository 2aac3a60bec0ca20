"""A program that uses all of the Python API. Its argument is a model's folder."""

import sys
from pathlib import Path

import tokenweir
from tokenweir import CallArguments, CallEnd, CallStart, Reasoning, Stop, Text

model = tokenweir.load_model(Path(sys.argv[1]), stop_scope="content")
tools = [{"type": "function", "function": {"name": "get_weather", "parameters": {"type": "object"}}}]
messages = [{"role": "user", "content": "Is it raining in Oslo?"}]
prompt = model.render(messages, tools)
print(isinstance(model, tokenweir.Model), isinstance(prompt, tokenweir.Prompt), repr(prompt.text), prompt.ids)
print(repr(model.render(messages, reasoning_effort="none").text))
print(repr(model.render(messages, chat_template_kwargs={"enable_thinking": False}).text))
print(repr(model.render(messages, add_generation_prompt=False).text))
print(repr(model.render([*messages, {"role": "assistant", "content": "It"}], continue_final_message=True).text))

call = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
ids = model.encode(f"<think>\nHm.\n</think>\n\nOne moment 🌧\n{call}")
decoder = model.decoder(prompt, stops=["Observation:"])
events, structure = [], ""
for token in ids:
    events += decoder.feed(token)
    structure += "s" if decoder.in_structure else "-"
for event in events + decoder.finish():
    assert isinstance(event, tokenweir.Event)
    match event:
        case Reasoning(text=text) | Text(text=text):
            print(type(event).__name__, event.tokens, repr(text))
        case CallStart(index=index, id=call_id, name=name):
            print("CallStart", event.tokens, index, call_id.startswith("call_"), name)
        case CallArguments(index=index, text=text):
            print("CallArguments", event.tokens, index, repr(text))
        case CallEnd(index=index, outcome=outcome):
            print("CallEnd", event.tokens, index, outcome, event.complete)
print(isinstance(decoder, tokenweir.Decoder), structure)
print(decoder.stopped, decoder.finish_reason, decoder.stop_reason, decoder.token_count)

decoder.reset()
print(decoder.stopped, decoder.token_count)
print((decoder.feed(ids[:-4]) + decoder.finish("length"))[-1].outcome, decoder.finish_reason)

for stop in (Stop("two", visible=True), "two", *model.encode(" two")):
    plain = model.decoder(stops=[stop])
    text = "".join(event.text for event in plain.feed(model.encode("one two three")))
    print(repr(text), plain.stopped, plain.finish_reason, repr(plain.stop_reason), plain.token_count)

try:
    model.render([{"role": "nobody"}])
except tokenweir.TokenweirError:
    print("a bad conversation is refused")

print(callable(tokenweir.create_app(Path(__file__).with_name("least.yaml"))))
