"""The model that the gateway's tests talk to: think tags and tagged JSON calls, over GPT-2's vocabulary."""

import json

from tests.support.models import vocabulary_with, write_folder

END = "<|end|>"
REPLY_HEADER = "<|turn|>assistant\n"
MARKERS = ("<|turn|>", "<think>", "</think>", "<tool_call>", "</tool_call>")
TEMPLATE = r"""
{%- if tools %}
    {{- '<|turn|>system\nTools: ' ~ (tools | tojson) ~ '<|end|>\n' }}
{%- endif %}
{%- for message in messages %}
    {{- '<|turn|>' ~ message.role ~ '\n' }}
    {%- if message.reasoning_content %}
        {{- '<think>\n' ~ message.reasoning_content ~ '\n</think>\n\n' }}
    {%- endif %}
    {{- message.content }}
    {%- for call in message.tool_calls or [] %}
        {{- '\n' if message.content or not loop.first else '' }}
        {{- '<tool_call>\n{"name": "' ~ call.function.name ~ '", "arguments": ' }}
        {{- (call.function.arguments | tojson) ~ '}\n</tool_call>' }}
    {%- endfor %}
    {{- '<|end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|turn|>assistant\n' }}
    {{- '<think>\n\n</think>\n\n' if enable_thinking is false else '' }}
{%- endif %}"""

HELLO = [{"role": "user", "content": "Hello"}]


def chat_vocabulary():
    return vocabulary_with(END, *MARKERS)


def write_chat_folder(folder, **generation_config):
    return write_folder(folder, TEMPLATE, MARKERS, END, **generation_config)


def tool(name, **types):
    properties = {key: {"type": kind} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": list(types)}
    return {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": parameters}}


WEATHER, CLOCK = tool("get_weather", city="string"), tool("get_time", zone="string")


def thought(text):
    return f"<think>\n{text}\n</think>\n\n"


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"
