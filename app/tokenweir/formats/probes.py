"""The replies with which a template is probed. Their words are made up, so that they can be found in a rendering."""

import json
from dataclasses import dataclass, field
from typing import Any

from tokenweir.decoding.events import ToolCall
from tokenweir.prompt.conversation import Message

QUESTION, THOUGHT, ANSWER = "Zzquestion", "Zzthought", "Zzanswer"
NAMES = ("zz_first", "zz_second")
IDS = ("zzcallone", "zzcalltwo")
# Keys are in alphabetical order, since some templates sort them.
STRINGS = {"zz_a": "Zzalpha", "zz_b": "Zzbeta"}
NUMBER_KEY, NUMBER = "zz_count", 737
CODE_KEY, CODE = "zz_code", 'if a < b && c:\n    say("é" + {b: [a]})'
LIST_KEY = "zz_list"
TYPED = {NUMBER_KEY: NUMBER, "zz_digits": "42", "zz_flag": True, LIST_KEY: ["x", 1.5], "zz_map": {"zz_in": "y"}}

_JSON_TYPES = {str: "string", int: "integer", bool: "boolean", list: "array", dict: "object"}
_PROPERTIES = {
    key: {"type": _JSON_TYPES[type(value)], "description": "A value."}
    for key, value in {**STRINGS, CODE_KEY: CODE, **TYPED}.items()
}
_SCHEMA = {"type": "object", "properties": _PROPERTIES, "required": []}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": _SCHEMA}} for name in NAMES
]


@dataclass(frozen=True, eq=False)
class Probe:
    name: str
    reasoning: str = ""
    text: str = ""
    arguments: list[dict[str, Any]] = field(default_factory=list)  # of each call
    is_essential: bool = True  # if not, a template may write it in a way that no format could read

    @property
    def calls(self) -> list[tuple[str, dict[str, Any]]]:
        return list(zip(NAMES, self.arguments, strict=False))

    @property
    def landmarks(self) -> list[str]:
        """Words that a faithful rendering holds, in order."""
        return [*filter(None, (self.reasoning, self.text)), *NAMES[: len(self.arguments)]]

    @property
    def message(self) -> Message:
        calls = [ToolCall(id, name, json.dumps(values)) for id, (name, values) in zip(IDS, self.calls, strict=False)]
        return Message("assistant", self.text, self.reasoning, calls)


TEXT = Probe("text", text=ANSWER)
REASONING_THEN_TEXT = Probe("reasoning, then text", THOUGHT, ANSWER)
CALL = Probe("a call", arguments=[STRINGS])
TWO_CALLS = Probe("two calls", arguments=[STRINGS, STRINGS])
TEXT_THEN_CALL = Probe("text, then a call", text=ANSWER, arguments=[STRINGS], is_essential=False)
REASONING_THEN_CALL = Probe("reasoning, then a call", THOUGHT, arguments=[STRINGS])
NO_ARGUMENTS = Probe("no arguments", arguments=[{}], is_essential=False)
TYPED_ARGUMENTS = Probe("typed arguments", arguments=[TYPED], is_essential=False)
CODE_ARGUMENT = Probe("code as an argument", arguments=[{CODE_KEY: CODE}], is_essential=False)
PROBES = (
    TEXT,
    REASONING_THEN_TEXT,
    CALL,
    TWO_CALLS,
    TEXT_THEN_CALL,
    REASONING_THEN_CALL,
    NO_ARGUMENTS,
    TYPED_ARGUMENTS,
    CODE_ARGUMENT,
)
