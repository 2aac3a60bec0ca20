"""A model's chat template."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import jinja2

from tokenweir.errors import RequestError, SetupError
from tokenweir.model.sandbox import Sandbox

SUPPLY_A_TEMPLATE = "supply one with --chat-template FILE (`chat_template:` in the config)"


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
            return template.render({"tools": None, "documents": None, **self.named_tokens, **_copy(variables)})
        except Exception as error:  # a template is a program, and can fail in any way
            raise TemplateRefusalError(f"the model's chat template refused the request: {error}") from error


def _compile(source: str) -> jinja2.Template:
    try:
        template = Sandbox().from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise SetupError(
            f"the chat template does not parse at line {error.lineno} ({error.message}): {SUPPLY_A_TEMPLATE}"
        ) from error
    template.globals = dict(template.globals)  # each rendering copies them, which is slow from Jinja's chain of maps
    return template


def _copy(value: Any) -> Any:
    """A deep copy for the template to change as it likes. On JSON data, this is much faster than `deepcopy`."""
    if type(value) is dict:
        return {key: item if type(item) is str else _copy(item) for key, item in value.items()}
    if type(value) is list:
        return [_copy(item) for item in value]
    return value if value is None or type(value) in (str, bool, int) else deepcopy(value)
