"""Small chat templates in many shapes, each generated from a few strings."""

import json
import re
from dataclasses import dataclass
from functools import cache

from msgspec import structs

from tests.formats.vocabularies import END, small_files
from tokenweir.decoding.decoder import Decoder
from tokenweir.decoding.events import ToolCall, fold
from tokenweir.decoding.format import Start
from tokenweir.decoding.grammar import Grammar
from tokenweir.formats.choice import recognise
from tokenweir.prompt.adapt import render_text
from tokenweir.prompt.capabilities import probe_capabilities
from tokenweir.prompt.conversation import Conversation, Message

VARIABLES = {
    "NAME": "call.function.name",
    "ID": "call.id",
    "INDEX": "loop.index0",
    "NUMBER": "loop.index",
    "JSON": "call.function.arguments | tojson",
    "DICT": "call.function.arguments",
    "PRETTY": "call.function.arguments | tojson(indent=2)",
    "ENCODED": "call.function.arguments | tojson | tojson",
    "EACH": "each(call.function.arguments)",
    "KEY": "key",
    "RAW": "value if value is string else value | tojson",
    "PRINTED": "value",
    "CDATA": "'<![CDATA[' ~ value ~ ']]>' if value is string and '<' in value else value",
    "VALUE": "value | tojson",
    "REPR": "([value] | string)[1:-1]",
    "LITERAL": "literal(value)",
    "NESTED": "each(value) if value is mapping else items(value) if value is sequence and value is not string "
    "else value if value is string else value | tojson",
    "FLAG": "'true' if value is string else 'false'",
    "KIND": "'string' if value is string else 'number' if value is number else 'other'",
    "THOUGHT": "message.reasoning_content",
    "TEXT": "message.content",
}


def jinja(text):
    """Jinja that prints a text, in which `$WORD` stands for one of the `VARIABLES`."""
    parts = re.split(r"\$([A-Z]+)", text)
    return "".join(
        f"{{{{ {VARIABLES[part] if n % 2 else json.dumps(part)} }}}}" for n, part in enumerate(parts) if part
    )


@dataclass(frozen=True)
class Family:
    call: str = ""
    calls: tuple[str, str, str] = ("", "", "")  # before, between and after them
    argument: str = ""
    comma: str = ""
    quote: str = ""
    thought: str = ""
    no_thought: str = ""
    text: str = "$TEXT"
    no_text: str = ""
    text_before_calls: str | None = None
    last: str = ""
    header: str = "<|turn|>assistant\n"
    thinking_prompt: str = ""
    direct_prompt: str = ""
    system: str = "{% if tools %}{{ tools | tojson }}{% endif %}"
    end: str = END

    @property
    def template(self):
        before, between, after = map(jinja, self.calls)
        quote = jinja(self.quote)
        beside_calls = self.text if self.text_before_calls is None else self.text_before_calls
        return (
            f"{{% macro literal(value) %}}{{% if value is string %}}{quote}{{{{ value }}}}{quote}"
            "{% elif value is mapping %}{{ '{' }}{% for key, item in value.items() %}{{ key }}:{{ literal(item) }}"
            "{{ '' if loop.last else ',' }}{% endfor %}{{ '}' }}"
            "{% elif value is sequence %}[{% for item in value %}{{ literal(item) }}{{ '' if loop.last else ',' }}"
            "{% endfor %}]{% else %}{{ value | tojson }}{% endif %}{% endmacro %}"
            "{% macro items(values) %}{% for value in values %}{{ each({'item': value}) }}{% endfor %}{% endmacro %}"
            "{% macro each(arguments) %}{% for key, value in arguments.items() %}"
            f"{jinja(self.argument)}{{% if not loop.last %}}{jinja(self.comma)}{{% endif %}}"
            f"{{% endfor %}}{{% endmacro %}}{self.system}"
            "{% for message in messages %}{% if message.role != 'assistant' %}"
            f"<|turn|>{{{{ message.role }}}}:{{{{ message.content }}}}{END}{{% else %}}{jinja(self.header)}"
            f"{{% if message.reasoning_content %}}{jinja(self.thought)}"
            f"{{% else %}}{jinja(self.no_thought)}{{% endif %}}"
            f"{{% if not message.content %}}{jinja(self.no_text)}"
            f"{{% elif message.tool_calls %}}{jinja(beside_calls)}{{% else %}}{jinja(self.text)}{{% endif %}}"
            f"{{% for call in message.tool_calls %}}{{% if loop.first %}}{before}{{% else %}}{between}{{% endif %}}"
            f"{jinja(self.call)}{{% if loop.last %}}{after}{{% endif %}}{{% endfor %}}"
            f"{jinja(self.last + self.end)}{{% endif %}}{{% endfor %}}"
            f"{{% if add_generation_prompt %}}{jinja(self.header)}{{% if enable_thinking is false %}}"
            f"{jinja(self.direct_prompt)}{{% else %}}{jinja(self.thinking_prompt)}{{% endif %}}{{% endif %}}"
        )

    def files(self, *tokens):
        """Every tag with bars in it is a control token."""
        barred = re.findall(r"<\|[^<>]+?\|>|｜[A-Z]+｜", repr(self))
        return small_files(self.template, "<|turn|>", *barred, *tokens)


capabilities_of = cache(probe_capabilities)


def recognised(files, *setting, **options):
    return recognise(files, capabilities_of(files.template), *setting, **options)


ORDER = {
    "item": 'tea <green> & "mint",\n  it\'s 茶',
    "count": 3,
    "code": "007",
    "gift": False,
    "sizes": [1.5, "large"],
    "address": {"city": "Oban", "floor": None},
}
TYPES = {
    "item": "string",
    "count": "integer",
    "code": "string",
    "gift": "boolean",
    "sizes": "array",
    "address": "object",
}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": {"type": "object", "properties": properties}}}
    for name, properties in [("place_order", {key: {"type": kind} for key, kind in TYPES.items()}), ("shop.hours", {})]
]
REPLIES = [
    ("", "Use <div> when a < b, or [x] and {y}.\n\n  Done.", []),
    ("Tea, then.\n\nThat is all.", "Tea.", []),
    ("", "", [("place_order", ORDER)]),
    ("", "", [("shop.hours", {})]),
    ("", "", [("place_order", {"count": 1}), ("shop.hours", {}), ("place_order", {"item": "jam"})]),
    ("", "One moment.", [("place_order", {"item": "jam"})]),
    ("Look it up.", "", [("shop.hours", {}), ("place_order", {"item": "jam"})]),
]


def round_trip(files, grammar, reasoning, text, calls):
    """A reply as it is read, token by token, from the template's rendering of it."""
    capabilities = capabilities_of(files.template)
    made = [ToolCall(f"call{n}", name, json.dumps(arguments)) for n, (name, arguments) in enumerate(calls)]
    asked = Conversation([Message("user", "Well?")], TOOLS, effort="high" if reasoning else "none")
    answered = structs.replace(
        asked, messages=[*asked.messages, Message("assistant", text, reasoning, made)], ending="closed"
    )
    prompt, whole = (render_text(files.template, capabilities, conversation) for conversation in (asked, answered))
    assert whole.startswith(prompt)
    decoder = Decoder(grammar, Start.after(prompt, grammar.format), tools=TOOLS, end_ids=files.end_ids)
    ids = files.vocabulary.tokenizer.encode(whole.removeprefix(prompt))
    turn = fold([event for token in ids for event in decoder.feed(token)])
    return turn.reasoning, turn.text, [(call.name, json.loads(call.arguments)) for call in turn.calls]


def assert_round_trips(family, files, format):
    grammar = Grammar(format, files.vocabulary)
    for reasoning, text, calls in REPLIES:
        if (family.thought or not reasoning) and not (text and calls and family.text_before_calls == ""):
            assert round_trip(files, grammar, reasoning, text, calls) == (reasoning, text, calls)


OBJECT = '{"name": "$NAME", "arguments": $JSON}'
THINKS = {"thought": "<think>\n$THOUGHT\n</think>\n\n"}
OPENS_THINKING = {
    "thought": "<think>$THOUGHT</think>",
    "no_thought": "</think>",
    "thinking_prompt": "<think>",
    "direct_prompt": "</think>",
}
HERMES = Family(f"<tool_call>\n{OBJECT}\n</tool_call>", ("", "\n", ""), text_before_calls="$TEXT\n", **THINKS)

# Named after the families whose shapes they have.
FAMILIES = {
    "hermes": HERMES,
    "longcat": Family(f"<longcat_tool_call>\n{OBJECT}\n</longcat_tool_call>", ("", "\n", ""), **OPENS_THINKING),
    "internlm": Family('<|action_start|><|plugin|>\n{"name": "$NAME", "parameters": $JSON}<|action_end|>'),
    "ernie": Family(f"\n<tool_call>\n{OBJECT}\n</tool_call>\n", text="<response>\n$TEXT\n</response>\n", **THINKS),
    "exaone": Family(f"<tool_call>{OBJECT}</tool_call>", ("", "\n", ""), header="[|assistant|]\n", **THINKS),
    "granite-20b": Family(f"<function_call> {OBJECT}", ("", " ", "")),
    "gigachat": Family(f"<|message_sep|>\n\nfunction call<|role_sep|>\n{OBJECT}", header="assistant<|role_sep|>\n"),
    "minimax-m1": Family(OBJECT + "\n", ("<tool_calls>\n", "", "</tool_calls>")),
    "phi-4-mini": Family(OBJECT, ("<|tool_call|>[", ",", "]<|/tool_call|>")),
    "xlam": Family(OBJECT, ("[", ", ", "]")),
    "firefunction": Family(OBJECT, (" functools[", ", ", "]")),
    "command-r-plus": Family(
        '    {\n        "tool_name": "$NAME",\n        "parameters": $PRETTY\n    }',
        ("\nAction:\n```json\n[\n", ",\n", "\n]\n```"),
    ),
    "hunyuan-a13b": Family(
        OBJECT,
        ("<tool_calls>[", ", ", "]</tool_calls>"),
        no_text="<answer>\n",
        text="<answer>\n$TEXT",
        last="\n</answer>",
        **THINKS,
    ),
    "llama-4-json": Family(
        '{"name": "$NAME", "parameters": $JSON}',
        ("<|python_end|>", "", ""),
        no_text="<|python_start|>",
        text_before_calls="<|python_start|>$TEXT",
    ),
    "bare object": Family(OBJECT, ("", "\n", ""), text_before_calls=""),
    "nested objects": Family(
        f'{{"id": "$ID", "type": "function", "function": {OBJECT}}}', ("<calls>[", ", ", "]</calls>")
    ),
    "nested object in tags": Family(f'<call>{{"type": "function", "function": {OBJECT}}}</call>'),
    "arguments first": Family('<call>{"arguments":$JSON,"n":$INDEX,"tool":"$NAME"}</call>'),
    "arguments as a string": Family('<call>{"name": "$NAME", "arguments": $ENCODED}</call>'),
    "name as a key": Family('{"$NAME": $JSON}', ("<|calls|>[", ", ", "]<|/calls|>")),
    "name in the closer": Family("<call:$NAME>$JSON</call:$NAME>", ("", "\n", "")),
    "name in its own tag": Family("<use>\n<name>$NAME</name>\n<input>$PRETTY</input>\n</use>", ("", "\n", "")),
    "id and index": Family("<|call|>$NAME#$NUMBER<|id|>$ID<|with|>$JSON<|/call|>", ("<|calls|>", "", "<|/calls|>")),
    "hunyuan": Family("<tool_call>$NAME\n```json\n$JSON\n```</tool_call>", ("<tool_calls>\n", "\n", "\n</tool_calls>")),
    "react": Family("Action: $NAME\nAction Input: $JSON", ("", "\n", ""), text_before_calls="$TEXT\n"),
    "glm-4": Family(
        "$NAME\n$JSON",
        ("", "<|assistant|>", ""),
        header="<|assistant|>",
        text_before_calls="$TEXT<|assistant|>",
    ),
    "functionary": Family(
        "$NAME\n$JSON",
        ("", ">>>", ""),
        header="<|turn|>assistant\n>>>",
        text="all\n$TEXT",
        text_before_calls="all\n$TEXT>>>",
    ),
    "inkling": Family(
        '$NAME<|invoke_json|>{"name":"$NAME","args":$JSON}<|end_message|>',
        ("", "<|model|>", ""),
        header="<|model|>",
        thought="<|thinking|>$THOUGHT<|end_message|><|model|>",
        text="<|text|>$TEXT<|end_message|>",
        text_before_calls="<|text|>$TEXT<|end_message|><|model|>",
    ),
    "muse": Family(
        ' to=$NAME<|message|><atem:calls>\n<atem:invoke name="$NAME">\n$EACH</atem:invoke>\n</atem:calls>',
        ("", "<|eom|><|start|>assistant", ""),
        '<atem:parameter name="$KEY">$RAW</atem:parameter>\n',
        header="<|start|>assistant",
        thought=" to=self<|message|>$THOUGHT<|eom|><|start|>assistant",
        text=" to=user<|message|>$TEXT",
        text_before_calls=" to=commentary<|message|>$TEXT<|eom|><|start|>assistant",
    ),
    "laguna": Family(
        "<tool_call>$NAME\n$EACH</tool_call>\n",
        argument="<arg_key>$KEY</arg_key>\n<arg_value>$RAW</arg_value>\n",
        text_before_calls="$TEXT\n",
        **OPENS_THINKING,
    ),
    "ling": Family(
        "<tool_call>$NAME$EACH\n</tool_call>", ("", "\n", ""), "\n<arg_key>$KEY</arg_key>\n<arg_value>$RAW</arg_value>"
    ),
    "seed-oss": Family(
        "\n<seed:tool_call>\n<function=$NAME>\n$EACH</function>\n</seed:tool_call>",
        argument="<parameter=$KEY>$PRINTED</parameter>\n",
        thought="<seed:think>$THOUGHT</seed:think>\n",
    ),
    "step-3": Family(
        '<|call_begin|>function<|sep|><steptml:invoke name="$NAME">\n$EACH</steptml:invoke><|call_end|>',
        ("<|calls_begin|>\n", "\n", "\n<|calls_end|>"),
        '<steptml:parameter name="$KEY">$RAW</steptml:parameter>\n',
    ),
    "minicpm5": Family(
        '<function name="$NAME">$EACH</function>', ("", "\n", ""), '<param name="$KEY">$CDATA</param>', **THINKS
    ),
    "keys as tags": Family("<call>\n<tool>$NAME</tool>\n$EACH</call>", ("", "\n", ""), "<$KEY>$RAW</$KEY>\n"),
    "names and keys as tags": Family("<$NAME>\n$EACH</$NAME>", ("", "\n", ""), "<$KEY>$RAW</$KEY>\n"),
    "minimax-m3": Family(
        '<|ns|><invoke name="$NAME">$EACH<|ns|></invoke>\n',
        ("<|ns|><tool_call>\n", "", "<|ns|></tool_call>"),
        "<|ns|><$KEY>$NESTED<|ns|></$KEY>",
        thought="<mm:think>$THOUGHT</mm:think>",
        no_thought="</mm:think>",
    ),
    "wrapped parameters": Family(
        '<invoke tool="$NAME"><inputs>$EACH</inputs></invoke>', argument='<input key="$KEY">$RAW</input>'
    ),
    "json values in tags": Family('<invoke tool="$NAME">$EACH</invoke>', argument='<input key="$KEY">$VALUE</input>'),
    "deepseek-v4.1": Family(
        '<｜DSML｜ invoke name="$NAME">\n$EACH\n</｜DSML｜ invoke>\n',
        ("\n\n<｜DSML｜ calls>\n", "", "</｜DSML｜ calls>"),
        '<｜DSML｜ parameter name="$KEY" string="$FLAG">$RAW</｜DSML｜ parameter>',
        "\n",
        **OPENS_THINKING,
    ),
    "kimi-k3": Family(
        '<|open|>call tool="$NAME" index="$NUMBER"<|sep|>$EACH<|close|>call<|sep|>',
        ("<|open|>tools<|sep|>", "", "<|close|>tools<|sep|>"),
        '<|open|>argument key="$KEY" type="$KIND"<|sep|>$RAW<|close|>argument<|sep|>',
        header='<|open|>message role="assistant"<|sep|>',
        thought="<|open|>think<|sep|>$THOUGHT<|close|>think<|sep|>",
        thinking_prompt="<|open|>think<|sep|>",
        direct_prompt="<|open|>response<|sep|>",
        text="<|open|>response<|sep|>$TEXT<|close|>response<|sep|>",
        no_text="<|open|>response<|sep|><|close|>response<|sep|>",
        last="<|close|>message<|sep|>",
    ),
    "olmo-3": Family("$NAME($EACH)", ("<function_calls>", "\n", "</function_calls>"), "$KEY=$VALUE", ", "),
    "llama-4": Family("$NAME($EACH)", ("[", ", ", "]"), "$KEY=$REPR", ", "),
    "python in a fence": Family("```tool_code\n$NAME($EACH)\n```", ("", "\n", ""), "$KEY=$REPR", ", "),
    "bare python": Family("$NAME($EACH)", ("", "\n", ""), "$KEY=$REPR", ", ", text_before_calls=""),
    "python dict": Family("<call>{'name': '$NAME', 'arguments': $DICT}</call>"),
    "name after arguments": Family('<call>{"arguments": $JSON, "name": "$NAME"}</call>'),
    "separated tags": Family("<use $NAME>$EACH</use>", argument="<arg $KEY>$RAW</arg>", comma="<|sep|>"),
    "a word as the opener": Family('{"name": "$NAME", "arguments": $JSON}', ("functools[", ", ", "]")),
    "bare json after text": Family('{"name": "$NAME", "parameters": $JSON}', ("", "\n", "")),
    "messages with no header": Family(
        '<|model|>$NAME<|invoke_json|>{"name":"$NAME","args":$JSON}<|end_message|>',
        header="<|end_message|>",
        thought="<|model|><|thinking|>$THOUGHT<|end_message|>",
        text="<|model|><|text|>$TEXT<|end_message|>",
    ),
    "functiongemma": Family(
        "<start_function_call>call:$NAME{$EACH}<end_function_call>",
        argument="$KEY:$LITERAL",
        comma=",",
        quote="<escape>",
    ),
}
