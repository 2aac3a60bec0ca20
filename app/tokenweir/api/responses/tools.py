"""The tools of a Responses request as plain functions, and the way back."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tokenweir.api.content import function_tool
from tokenweir.api.wire import Wire
from tokenweir.prompt.conversation import Tool, paragraphs
from tokenweir.prompt.dialect import parse_object

_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_INPUT_START = re.compile(r'\s*\{\s*"input"\s*:\s*"')
_WHOLE_ESCAPES = re.compile(
    r'(?:[^"\\]++|\\["\\/bfnrt]|\\u(?i:d[89ab][0-9a-f]{2})\\u(?i:d[c-f][0-9a-f]{2})|\\u(?i:(?!d[89a-f])[0-9a-f]{4}))*+'
)
_LONGEST_UNDECIDED = 64


class InputGrammar(Wire):
    syntax: str = ""
    definition: str = ""


class ResponsesTool(Wire):
    type: str = "function"
    name: str = ""
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False
    format: InputGrammar = InputGrammar()
    tools: list["ResponsesTool"] = []


@dataclass(frozen=True, slots=True)
class Callee:
    """A tool as the client knows it."""

    name: str
    namespace: str | None = None
    takes_free_text: bool = False


def flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def as_functions(tools: Sequence[ResponsesTool], group: ResponsesTool | None = None) -> Iterator[tuple[Callee, Tool]]:
    """Hosted tools are skipped, since a refusal would end an agent's run."""
    namespace, context = (group.name, group.description or "") if group else (None, "")
    for tool in tools:
        name, description = flat_name(namespace, tool.name), paragraphs(context, tool.description or "")
        if tool.type == "namespace":
            yield from as_functions(tool.tools, tool)
        elif tool.type == "function":
            yield Callee(tool.name, namespace), function_tool(name, description or None, tool.parameters, tool.strict)
        elif tool.type == "custom":
            grammar = (
                tool.format.definition and f"It follows this {tool.format.syntax} grammar:\n{tool.format.definition}"
            )
            description = paragraphs(description, "Pass the text itself as the string `input`.", grammar)
            yield Callee(tool.name, namespace, takes_free_text=True), function_tool(name, description, _FREE_TEXT)


def free_text_arguments(text: str) -> str:
    return json.dumps({"input": text}, ensure_ascii=False)


def free_text(arguments: str) -> str:
    """What a model meant as a custom tool's input, even if it gave the one string another name."""
    parsed = parse_object(arguments) or {}
    text = parsed.get("input", next(iter(parsed.values())) if len(parsed) == 1 else None)
    return text.encode(errors="replace").decode() if isinstance(text, str) else arguments


class FreeTextStream:
    """Takes the string `input` out of arguments that are still arriving."""

    def __init__(self) -> None:
        self.text: list[str] = []
        self._unread = ""
        self._has_started = False

    def feed(self, arguments: str) -> str:
        if len(self._unread) > _LONGEST_UNDECIDED:  # the string is over, or the arguments have another shape
            return ""
        self._unread += arguments
        if not self._has_started and (start := _INPUT_START.match(self._unread)):
            self._has_started, self._unread = True, self._unread[start.end() :]
        if not (self._has_started and (run := _WHOLE_ESCAPES.match(self._unread))):
            return ""
        self._unread = self._unread[run.end() :]
        self.text.append(json.loads(f'"{run[0]}"', strict=False))
        return self.text[-1]
