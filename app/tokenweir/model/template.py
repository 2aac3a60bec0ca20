"""A model's chat template, rendered in a sandbox with the conventions that transformers set."""

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tokenweir.errors import RequestError, SetupError


class TemplateRefusalError(RequestError):
    """The template raised, or failed, on this conversation."""


class ChatTemplate:
    """`tool_source` is the second template that some models have for requests with tools."""

    def __init__(self, source: str, named_tokens: Mapping[str, str], tool_source: str | None = None) -> None:
        self.source = source + (tool_source or "")
        self.named_tokens = named_tokens
        self._default = _compile(source)
        self._with_tools = _compile(tool_source) if tool_source else self._default

    def render(self, **variables: Any) -> str:
        template = self._with_tools if variables.get("tools") else self._default
        try:
            return template.render({"tools": None, "documents": None, **self.named_tokens, **variables})
        except Exception as error:  # a template is a program, and can fail in any way
            raise TemplateRefusalError(f"the model's chat template refused the request: {error}") from error


class _GenerationTag(Extension):
    """`{% generation %}` marks spans for training, and only prints its body."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _compile(source: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    try:
        return environment.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise SetupError(f"the chat template does not parse at line {error.lineno}: {error.message}") from error
