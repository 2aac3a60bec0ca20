"""Small templates, each with one habit that real ones have, and short ways to write a conversation."""

import json

from tests.support.models import files_with
from tokenweir.decoding.events import ToolCall
from tokenweir.decoding.format import Calls, Delimiters, Format
from tokenweir.decoding.grammar import Grammar
from tokenweir.prompt.capabilities import probe_capabilities
from tokenweir.prompt.conversation import Conversation, Message
from tokenweir.prompt.renderer import Renderer

MARKERS = ("<|start|>", "<think>", "</think>", "<call>", "</call>", "<table>", "<|é|>")
FORMAT = Format(
    reasoning=Delimiters("<think>\n", "\n</think>\n"),
    calls=Calls(open="<call>{name} ", close="</call>"),
)
WEATHER = {
    "type": "function",
    "function": {"name": "weather", "description": "Sky.", "parameters": {"type": "object", "properties": {}}},
}

TOOLS = "{% for t in tools or [] %}[{{ t.function.name }}]{% endfor %}"
CALL = "<call>{{ c.function.name }} {{ c.function.arguments | tojson }}</call>"
CALLS = "{% for c in m.tool_calls %}" + CALL + "{% endfor %}"
TEXT = "{{ m.content }}"
REASONING = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"


def template(body=REASONING + TEXT + CALLS, head=TOOLS, reply=""):
    turns = "{% for m in messages %}<|start|>{{ m.role }}:" + body + "<|end|>{% endfor %}"
    return head + turns + "{% if add_generation_prompt %}<|start|>assistant:" + reply + "{% endif %}"


def refusing(condition):
    return "{% if " + condition + " %}{{ raise_exception('not allowed') }}{% endif %}"


LENIENT = template()
TEXT_ONLY = template(TEXT, head="")
ALTERNATING = template(refusing("m.role != loop.cycle('user', 'assistant')") + TEXT, head="")


def renderer(source=LENIENT, format=FORMAT, **settings):
    files = files_with(source, MARKERS)
    return Renderer(
        files, probe_capabilities(files.template), Grammar(format, files.vocabulary), files.end_ids, **settings
    )


def render(source, *messages, **fields):
    return renderer(source).render(Conversation(messages, **fields))


def controls_in(prompt):
    controls = files_with(LENIENT, MARKERS).vocabulary.controls
    return [controls[token].text for token in prompt.ids if token in controls]


def turns(source, *messages, **fields):
    """The messages that the model sees, each as `role:text`."""
    text = render(source, *messages, ending="closed", **fields).text
    return [turn.removesuffix("<|end|>") for turn in text.split("<|start|>")[1:]]


def system(text):
    return Message("system", text)


def user(text):
    return Message("user", text)


def assistant(text="", *calls, reasoning=""):
    return Message("assistant", text, reasoning, calls)


def call(id="1", arguments="{}", name="weather"):
    return ToolCall(id, name, arguments if isinstance(arguments, str) else json.dumps(arguments))


def result(text, id="1"):
    return Message("tool", text, call_id=id)
