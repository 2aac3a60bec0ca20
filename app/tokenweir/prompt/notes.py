"""What the gateway itself tells the model in mid conversation. It goes in its place, so that the prefix stays."""

import json
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from tokenweir.prompt.conversation import Conversation, Message, Tool, paragraphs

ANSWER_NOTE = "Write your final answer as JSON alone, which must meet this JSON Schema:\n{schema}"
_ANY_OBJECT = {"type": "object", "properties": {}, "required": [], "additionalProperties": True}


def with_added_tools(conversation: Conversation, announce: Callable[[Sequence[Tool], bool], str]) -> Conversation:
    """Tools that came late are announced where they came. `announce` is told whether they are the first tools.

    Those that came before the model's first turn have no prefix to keep, and join the template's own list.
    """
    if not any(message.added_tools for message in conversation.messages):
        return conversation
    roles = [message.role for message in conversation.messages]
    first_turn = [*roles, "assistant"].index("assistant")
    opening = replace(conversation, messages=conversation.messages[:first_turn])
    tools = opening.all_tools
    messages = [message for message in opening.messages if message.text or not message.added_tools]
    known = {tool["function"]["name"]: tool for tool in tools}
    for position, message in enumerate(conversation.messages[first_turn:], first_turn):
        new = [tool for tool in message.added_tools if known.get(tool["function"]["name"]) != tool]
        if not new:
            if message.text or not message.added_tools or message.role in ("tool", "assistant"):
                messages.append(message)
            continue
        note = announce(new, not known)
        known.update((tool["function"]["name"], tool) for tool in new)
        if message.role != "assistant":
            messages.append(_joined(message, note))
        elif conversation.ending == "continue" and position == len(roles) - 1:
            messages += [Message("system", note), message]
        else:  # the model's own words stay as they are
            messages += [message, Message("system", note)]
    return replace(conversation, messages=messages or [Message("user")], tools=tools)


def with_answer_note(conversation: Conversation) -> Conversation:
    """A grammar gives an answer its shape, but does not tell the model what the fields mean."""
    schema = conversation.answer_schema
    if not schema:
        return conversation
    says_nothing = all(key in _ANY_OBJECT and _ANY_OBJECT[key] == value for key, value in schema.items())
    if says_nothing or conversation.ending == "closed":
        return conversation
    note = ANSWER_NOTE.format(schema=json.dumps(schema, ensure_ascii=False))
    messages = list(conversation.messages)
    prefill = []
    if conversation.ending == "continue":
        prefill = [messages.pop()]
    if not messages or messages[-1].role == "assistant":
        messages.append(Message("user", note))
    elif messages[-1].role == "tool":  # it joins the result only if the template has no better place
        messages.append(Message("system", note))
    else:
        messages[-1] = _joined(messages[-1], note)
    return replace(conversation, messages=messages + prefill)


def _joined(message: Message, note: str) -> Message:
    return replace(message, text=paragraphs(message.text, note))
