"""A conversation, adapted to its template's habits and rendered. What the template takes as it is stays as it is."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import takewhile
from typing import Any

from msgspec.structs import replace

from tokenweir.model.template import ChatTemplate, TemplateRefusalError
from tokenweir.prompt.calls import fit_calls
from tokenweir.prompt.conversation import SYSTEM_ROLES, Conversation, Message, Tool, paragraphs
from tokenweir.prompt.habits import COMBINERS, Habits, Kind

# Said in place of a turn that the template insists on. Some templates refuse an empty one.
USER_FILLER = Message("user", "Continue.")
ASSISTANT_FILLER = Message("assistant", "Understood.")


def fit_system(messages: Sequence[Message], habits: Habits) -> list[Message]:
    if not habits.developer_role:
        messages = [replace(message, role="system") if message.role == "developer" else message for message in messages]
    head = _leading_system(messages)
    rest = list(messages[len(head) :])
    if not habits.late_system:  # it stays in its place: moved to the top, it would change the cached prefix
        rest = [Message("user", message.text) if message.role == "system" else message for message in rest]
    ends_with_user = bool(rest) and rest[-1].role == "user"
    if head and not (habits.system_role and (habits.system_in_tool_loop or ends_with_user)):
        opening = rest[:1] if rest and rest[0].role == "user" else []
        return [replace(_merged(head + opening), role="user"), *rest[len(opening) :]]
    if not habits.repeated_system and sum(message.role == "system" for message in head) > 1:
        head = [_merged(head)]
    return head + rest


def fit_order(messages: Sequence[Message], habits: Habits) -> list[Message]:
    if not habits.empty_messages:
        messages = [message for message in messages if message.text or message.calls or message.role == "tool"]
    if not messages or not (habits.without_user or any(message.role == "user" for message in messages)):
        head = _leading_system(messages)
        messages = [*head, USER_FILLER, *messages[len(head) :]]
    if not habits.refused_steps:
        return list(messages)
    turns: list[list[Message]] = []  # the messages of one turn are merged
    previous: Kind = "start"
    for message in messages:
        kind = _kind(message)
        if kind and (previous, kind) in habits.refused_steps:
            if turns and turns[-1][-1].role == message.role and _can_merge(previous, kind, habits):
                turns[-1].append(message)
                previous = kind
                continue
            turns.append([ASSISTANT_FILLER if kind == "user" else USER_FILLER])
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
        case "assistant":
            return "calls" if message.calls else "answer"
    return None


def _can_merge(previous: Kind, kind: Kind, habits: Habits) -> bool:
    if (previous, kind) == ("answer", "calls"):
        return habits.text_beside_calls and habits.reasoning_beside_both
    return previous == kind != "calls"


def _merged(messages: Sequence[Message]) -> Message:
    if len(messages) == 1:
        return messages[0]
    text = paragraphs(*(message.text for message in messages))
    return replace(messages[-1], text=text, reasoning=paragraphs(*(message.reasoning for message in messages)))


SCALARS = ("string", "integer", "number", "boolean")


def completed(tool: Tool) -> Tool:
    """With the keys that a client may leave out."""
    function = _filled(tool["function"], description="", parameters={})
    schema = _filled(function["parameters"], type="object", properties={}, required=[])
    properties = {name: _filled(value, description="") for name, value in _mapping(schema["properties"]).items()}
    return {**tool, "function": {**function, "parameters": {**schema, "properties": properties}}}


def with_hidden_schema(tool: Tool, hidden: frozenset[str]) -> Tool:
    """If the template would hide part of the tool's schema, the description tells the whole."""
    function = tool["function"]
    if not hidden or hidden.isdisjoint(_features_of(function.get("parameters"))):
        return tool
    description = _describe(function.get("description") or "", function["parameters"])
    return {**tool, "function": {**function, "description": description}}


def _features_of(schema: object) -> Iterator[str]:
    """Each `$ref`, each parameter's name, and each combination of schemas that says more than their types."""
    pending = [schema]
    for part in map(_mapping, pending):  # which grows
        options = [(name, option) for name in COMBINERS if isinstance(part.get(name), list) for option in part[name]]
        yield from (name for name, option in options if _mapping(option).keys() - {"type"})
        yield from _mapping(part.get("properties"))
        if "$ref" in part:
            yield "$ref"
        pending += [*_mapping(part.get("properties")).values(), *(option for _, option in options)]
        pending += [part["items"]] if "items" in part else []


def flattened(tool: Tool, container: str = "object") -> Tool:
    """With only a type and a description for each parameter. The rest of the schema is told in the descriptions.

    `container` stands for every type that is no scalar. It is never "array", since a template would look for its items.
    """
    function = completed(tool)["function"]
    schema = dict(function["parameters"])
    del schema["type"]
    properties = {name: _flat_parameter(value, container) for name, value in schema.pop("properties").items()}
    required = schema.pop("required")
    parameters = {
        "type": "object",
        "properties": properties,
        "required": required if isinstance(required, list) else [],
    }
    description = _describe(function["description"], schema)
    return {**tool, "function": {"name": function["name"], "description": description, "parameters": parameters}}


def _flat_parameter(schema: Mapping[str, Any], container: str) -> dict[str, Any]:
    rest = dict(schema)
    description = rest.pop("description")
    kind = rest.pop("type") if rest.get("type") in SCALARS else _scalar_type(rest) or container
    return {"type": kind, "description": _describe(description, rest)}


def _scalar_type(schema: Mapping[str, Any]) -> str | None:
    options = [schema, *map(_mapping, schema["anyOf"] if isinstance(schema.get("anyOf"), list) else ())]
    kinds = [option.get("type") for option in options]
    kinds = [kind for given in kinds for kind in (given if isinstance(given, list) else [given])]
    return next((kind for kind in kinds if kind in SCALARS), None)


def _describe(description: object, schema: Mapping[str, Any]) -> str:
    return f"{description} Schema: {json.dumps(schema, ensure_ascii=False)}".lstrip() if schema else str(description)


def _filled(value: object, **defaults: Any) -> dict[str, Any]:
    given = _mapping(value)
    return {**given, **{key: default for key, default in defaults.items() if given.get(key) is None}}


def _mapping(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}


def render_text(
    template: ChatTemplate, habits: Habits, conversation: Conversation, defaults: Mapping[str, Any] = {}
) -> str:
    """`defaults` are the operator's template variables. Cutting a prompt at its prefill is left to `prefill.py`."""
    messages = conversation.messages
    is_switched_off = conversation.template_kwargs.get("enable_thinking") is False
    if (conversation.effort == "none" or is_switched_off) and habits.thinking.off_phrase:
        messages = with_system_text(messages, habits.thinking.off_phrase)
    ends_with_answer = bool(messages) and messages[-1].role == "assistant"  # a lone prefill has none before it
    if conversation.ending == "reply" and ends_with_answer and not habits.replies_to_answer:
        messages = [*messages, USER_FILLER]
    messages = fit_order(fit_system(fit_calls(messages, habits), habits), habits)
    variables = {
        **defaults,
        **_effort_kwargs(habits, conversation),
        **({"documents": conversation.documents} if conversation.documents else {}),
        **conversation.template_kwargs,
        "add_generation_prompt": conversation.ending == "reply",
    }
    try:
        return template.render(**variables | habits.dialect.variables(messages, conversation.tools))
    except TemplateRefusalError:
        # No probe can foresee which schemas a template fails on.
        simplifications: list[Callable[[Tool], Tool]] = [completed, flattened, partial(flattened, container="string")]
        for simplify in simplifications if conversation.tools else ():
            with suppress(TemplateRefusalError):
                tools = [simplify(tool) for tool in conversation.tools]
                return template.render(**variables | habits.dialect.variables(messages, tools))
        raise


def _effort_kwargs(habits: Habits, conversation: Conversation) -> dict[str, Any]:
    kwargs = habits.thinking.kwargs(conversation.effort) if conversation.effort else {}
    if conversation.template_kwargs.keys().isdisjoint(habits.thinking.on):
        # `enable_thinking` is the name that most clients know, so it sets whichever switch the template has.
        wanted = conversation.template_kwargs.get("enable_thinking")
        return (
            kwargs
            if not isinstance(wanted, bool)
            else {**kwargs, **(habits.thinking.on if wanted else habits.thinking.off)}
        )
    # The request has set the switch itself, which a second name for it must not undo.
    return {name: value for name, value in kwargs.items() if name not in habits.thinking.on}
