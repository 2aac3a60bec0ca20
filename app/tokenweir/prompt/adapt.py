"""A conversation, reshaped into one that its template takes."""

import json
from typing import Any

from tokenweir.model.template import ChatTemplate
from tokenweir.prompt.conversation import Conversation, Message
from tokenweir.prompt.habits import Habits


def render_text(template: ChatTemplate, habits: Habits, conversation: Conversation) -> str:
    kwargs = habits.thinking_kwargs(conversation.effort) if conversation.effort else {}
    return template.render(
        messages=[_entry(message, habits) for message in conversation.messages],
        tools=list(conversation.tools) or (None if habits.shows_tools is False else []),
        add_generation_prompt=conversation.ending == "reply",
        **{**kwargs, **conversation.template_kwargs},
    )


def _entry(message: Message, habits: Habits) -> dict[str, Any]:
    entry: dict[str, Any] = {"role": message.role, "content": message.text}
    if message.reasoning:
        entry |= dict.fromkeys(("reasoning_content", "thinking", "reasoning"), message.reasoning)
    if message.call_id:
        entry["tool_call_id"] = message.call_id
    for call in message.calls:
        arguments = call.arguments if habits.string_arguments else json.loads(call.arguments)
        made = {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}
        entry.setdefault("tool_calls", []).append(made)
    return entry
