"""How an operator has tuned a server, as far as it tells, and the chats that show what it does not tell."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

LARGEST_TEMPLATE = 2**20  # bytes
_QUESTION = {"role": "user", "content": "What is the weather in Lisbon?"}
_PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
_FUNCTION = {"name": "get_weather", "description": "Get the weather in a city.", "parameters": _PARAMETERS}


@dataclass(frozen=True, eq=False)
class ProbeChat:
    """A chat of which both the gateway and the server make a prompt."""

    name: str
    messages: Sequence[Mapping[str, str]]
    tools: Sequence[Mapping[str, Any]] = ()
    must_agree: bool = True

    def body(self, model: str) -> dict[str, Any]:
        body = {"model": model, "messages": self.messages}
        if self.tools:
            body["tools"] = self.tools
        return body


PROBE_CHATS = (
    ProbeChat("a chat", [_QUESTION]),
    ProbeChat("a chat with a tool", [_QUESTION], [{"type": "function", "function": _FUNCTION}]),
    # Some switches show only in a history. It need not agree, since not all servers give a template past reasoning.
    ProbeChat(
        "a history",
        [
            {"role": "system", "content": "Be brief."},
            _QUESTION,
            {
                "role": "assistant",
                "content": "Sunny.",
                "reasoning_content": "It is summer.",
                "reasoning": "It is summer.",
            },
            {"role": "user", "content": "And in Oslo?"},
        ],
        must_agree=False,
    ),
)
ServerPrompt = list[int] | int  # its ids, or only their number where a router hides them


@dataclass(frozen=True)
class Tuning:
    """A server's own settings for one model. What it does not tell is left empty."""

    revision: str | None = None  # of the card's `source`
    template: str | None = field(default=None, repr=False)
    tool_template: str | None = field(default=None, repr=False)
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    sampling: Mapping[str, Any] = field(default_factory=dict)  # by the names in `Sampling`
    max_tokens: int | None = None  # for a request that sets no limit
    hides_model_defaults: bool = False  # those of `generation_config.json` do not apply, or are among the above
    prompts: Mapping[ProbeChat, ServerPrompt] = field(default_factory=dict, repr=False)


def template_in(setting: object) -> str | None:
    """The Jinja template that a server's setting holds, or names a file of. Others name one that it has built in."""
    if not isinstance(setting, str):
        return None
    if is_template(setting):
        return setting
    with suppress(OSError, ValueError):  # the file may well be on the server's machine alone
        file = Path(setting)
        if file.is_file() and file.stat().st_size <= LARGEST_TEMPLATE:
            text = file.read_text(encoding="utf-8-sig")
            if is_template(text):
                return text
    return None


def is_template(text: str) -> bool:
    return "messages" in text and ("{%" in text or "{{" in text)
