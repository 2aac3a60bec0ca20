"""Anthropic's content blocks, read into a conversation's messages."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from tokenweir.api.body import Wire
from tokenweir.api.content import as_parts, attachment_note, join_texts
from tokenweir.decoding.events import ToolCall
from tokenweir.prompt.conversation import Message

# Claude Code starts its system text with this line. It differs in each request, and would defeat the prefix cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_ATTACHMENTS = {"image", "document", "container_upload"}


class ContentBlock(Wire):
    type: str = "text"
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Any = {}
    tool_use_id: str | None = None
    tool_name: str = ""
    is_error: bool = False
    content: "Content" = []
    source: Any = None

    def as_text(self, is_newest: bool, param: str) -> str:
        """Hosted tools' blocks, and reasoning that another provider redacted, hold nothing for this model."""
        source = self.source if isinstance(self.source, dict) else {}
        if self.type == "document" and source.get("type") == "text":
            return str(source.get("data", ""))
        if self.type in _ATTACHMENTS:
            return attachment_note(self.type, is_newest, param)
        inner = self.content if self.type == "search_result" else []
        return self.text or self.tool_name or _text(inner)


Content = Annotated[list[ContentBlock], BeforeValidator(as_parts)]


class Turn(Wire):
    role: Literal["user", "assistant", "system"]
    content: Content

    @property
    def is_from_user(self) -> bool:
        return self.role == "user" and any(block.type != "tool_result" for block in self.content)

    def read(self, is_newest: bool, param: str) -> Iterator[Message]:
        results = [block for block in self.content if block.type == "tool_result"]
        for result in results:
            yield Message("tool", "Error: " * result.is_error + _text(result.content), call_id=result.tool_use_id)
        if len(results) < len(self.content) or not results:
            reasoning = join_texts(block.thinking for block in self.content)
            uses = (block for block in self.content if block.type == "tool_use")
            calls = [ToolCall(use.id, use.name, json.dumps(use.input, ensure_ascii=False)) for use in uses]
            yield Message(self.role, _text(self.content, is_newest, param), reasoning, calls)


def read_messages(system: Sequence[ContentBlock], turns: Sequence[Turn]) -> list[Message]:
    instructions = join_texts(_BILLING_LINE.sub("", block.text) for block in system)
    messages = [Message("system", instructions)] if instructions else []
    newest = max((position for position, turn in enumerate(turns) if turn.is_from_user), default=None)
    for position, turn in enumerate(turns):
        messages += turn.read(position == newest, f"messages[{position}].content")
    return messages


def _text(blocks: Sequence[ContentBlock], is_newest: bool = False, param: str = "") -> str:
    return join_texts(block.as_text(is_newest, param) for block in blocks)
