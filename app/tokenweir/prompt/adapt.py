"""A conversation, adapted to its template and rendered. What the template takes as it is stays as it is."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import takewhile
from typing import Any

from msgspec.structs import replace

from tokenweir.model.template import ChatTemplate, TemplateRefusalError
from tokenweir.prompt.calls import fit_calls
from tokenweir.prompt.capabilities import Kind, TemplateCapabilities
from tokenweir.prompt.conversation import SYSTEM_ROLES, Conversation, Message, Tool, paragraphs
from tokenweir.prompt.masking import secret_number
from tokenweir.prompt.message_format import MessageFormat
from tokenweir.prompt.tool_schemas import completed, flattened

# Said in place of a turn that the template insists on. Some templates refuse an empty one.
USER_FILLER = Message("user", "Continue.")
ASSISTANT_FILLER = Message("assistant", "Understood.")


def fit_system(messages: Sequence[Message], capabilities: TemplateCapabilities) -> list[Message]:
    if {message.role for message in messages}.isdisjoint(SYSTEM_ROLES):
        return list(messages)
    if not capabilities.developer_role:
        messages = [replace(message, role="system") if message.role == "developer" else message for message in messages]
    head = _leading_system(messages)
    rest = list(messages[len(head) :])
    if not capabilities.late_system:  # it stays in its place: moved to the top, it would change the cached prefix
        rest = [Message("user", message.text) if message.role == "system" else message for message in rest]
    ends_with_user = bool(rest) and rest[-1].role == "user"
    if head and not (capabilities.system_role and (capabilities.system_in_tool_loop or ends_with_user)):
        opening = []
        if rest and rest[0].role == "user":
            opening = rest[:1]
        return [replace(_merged(head + opening), role="user"), *rest[len(opening) :]]
    if not capabilities.repeated_system and sum(message.role == "system" for message in head) > 1:
        head = [_merged(head)]
    return head + rest


def fit_order(messages: Sequence[Message], capabilities: TemplateCapabilities) -> list[Message]:
    if not capabilities.empty_messages:
        messages = [message for message in messages if message.text or message.calls or message.role == "tool"]
    if not messages or not (capabilities.without_user or any(message.role == "user" for message in messages)):
        head = _leading_system(messages)
        messages = [*head, USER_FILLER, *messages[len(head) :]]
    if not capabilities.refused_steps:
        return list(messages)
    turns: list[list[Message]] = []  # the messages of one turn are merged
    previous: Kind = "start"
    for message in messages:
        kind = _kind(message)
        if kind and (previous, kind) in capabilities.refused_steps:
            if turns and turns[-1][-1].role == message.role and _can_merge(previous, kind, capabilities):
                turns[-1].append(message)
                previous = kind
                continue
            if kind == "user":
                turns.append([ASSISTANT_FILLER])
            else:
                turns.append([USER_FILLER])
        turns.append([message])
        previous = kind or previous
    return [_merged(turn) for turn in turns]


def with_system_text(messages: Sequence[Message], text: str) -> list[Message]:
    if messages and messages[0].role in SYSTEM_ROLES:
        return [replace(messages[0], text=paragraphs(messages[0].text, text)), *messages[1:]]
    return [Message("system", text), *messages]


def _leading_system(messages: Sequence[Message]) -> list[Message]:
    return list(takewhile(lambda message: message.role in SYSTEM_ROLES, messages))


def _kind(message: Message) -> Kind | None:
    match message.role:
        case "user":
            return "user"
        case "tool":
            return "result"
        case "assistant" if message.calls:
            return "calls"
        case "assistant":
            return "answer"
    return None


def _can_merge(previous: Kind, kind: Kind, capabilities: TemplateCapabilities) -> bool:
    if (previous, kind) == ("answer", "calls"):
        return capabilities.text_beside_calls and capabilities.reasoning_beside_both
    return previous == kind != "calls"


def _merged(messages: Sequence[Message]) -> Message:
    if len(messages) == 1:
        return messages[0]
    text = paragraphs(*(message.text for message in messages))
    return replace(messages[-1], text=text, reasoning=paragraphs(*(message.reasoning for message in messages)))


def render_text(
    template: ChatTemplate,
    capabilities: TemplateCapabilities,
    conversation: Conversation,
    defaults: Mapping[str, Any] = {},
) -> str:
    """`defaults` are the operator's template variables. Cutting a prompt at its prefill is left to `prefill.py`."""
    messages = conversation.messages
    is_switched_off = conversation.template_kwargs.get("enable_thinking") is False
    if (conversation.effort == "none" or is_switched_off) and capabilities.thinking.off_phrase:
        messages = with_system_text(messages, capabilities.thinking.off_phrase)
    ends_with_answer = bool(messages) and messages[-1].role == "assistant"  # a lone prefill has none before it
    if conversation.ending == "reply" and ends_with_answer and not capabilities.replies_to_answer:
        messages = [*messages, USER_FILLER]
    messages = fit_order(fit_system(fit_calls(messages, capabilities), capabilities), capabilities)
    # Later ones win: the request's own variables beat its effort, which beats the operator's defaults.
    variables = {**defaults, **_effort_kwargs(capabilities, conversation)}
    if conversation.documents:
        variables["documents"] = conversation.documents
    variables.update(conversation.template_kwargs)
    variables["add_generation_prompt"] = conversation.ending == "reply"
    render = partial(_render_with_tools, template, capabilities.message_format, conversation.tools, variables)
    if capabilities.quotes_results:
        return _with_plain_results(messages, render)
    return render(messages)


def _with_plain_results(messages: Sequence[Message], render: Callable[[Sequence[Message]], str]) -> str:
    """The template gets a number for each result. The result then replaces that number, quotes and all."""
    secret = secret_number()
    numbered = list(messages)
    for position, message in enumerate(messages):
        if message.role == "tool":
            numbered[position] = replace(message, text=f"{secret}{position}")
    return re.sub(f'"{secret}([0-9]+)"', lambda found: messages[int(found[1])].text, render(numbered))


def _render_with_tools(
    template: ChatTemplate,
    message_format: MessageFormat,
    tools: Sequence[Tool],
    variables: dict[str, Any],
    messages: Sequence[Message],
) -> str:
    try:
        return template.render(**variables | message_format.variables(messages, tools))
    except TemplateRefusalError:
        if not tools:
            raise
        # No probe can foresee which schemas a template fails on.
        simplifications: list[Callable[[Tool], Tool]] = [completed, flattened, partial(flattened, container="string")]
        for simplify in simplifications:
            with suppress(TemplateRefusalError):
                simpler = [simplify(tool) for tool in tools]
                return template.render(**variables | message_format.variables(messages, simpler))
        raise


def _effort_kwargs(capabilities: TemplateCapabilities, conversation: Conversation) -> dict[str, Any]:
    kwargs: dict[str, Any] = {}
    if conversation.effort:
        kwargs = capabilities.thinking.kwargs(conversation.effort)
    if conversation.template_kwargs.keys().isdisjoint(capabilities.thinking.on):
        # `enable_thinking` is the name that most clients know, so it sets whichever switch the template has.
        wanted = conversation.template_kwargs.get("enable_thinking")
        if wanted is True:
            return {**kwargs, **capabilities.thinking.on}
        if wanted is False:
            return {**kwargs, **capabilities.thinking.off}
        return kwargs
    # The request has set the switch itself, which a second name for it must not undo.
    return {name: value for name, value in kwargs.items() if name not in capabilities.thinking.on}
