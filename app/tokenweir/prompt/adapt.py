"""A conversation, adapted to its template's habits and rendered. What the template takes as it is stays as it is."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from tokenweir.model.template import ChatTemplate, TemplateRefusalError
from tokenweir.prompt.calls import fit_calls
from tokenweir.prompt.conversation import Conversation
from tokenweir.prompt.habits import Habits
from tokenweir.prompt.schemas import completed, flattened
from tokenweir.prompt.turns import fit_order, fit_system, with_system_text


def render_text(
    template: ChatTemplate, habits: Habits, conversation: Conversation, defaults: Mapping[str, Any] = {}
) -> str:
    """`defaults` are the operator's template variables. Cutting a prompt at its prefill is left to `prefill.py`."""
    messages = conversation.messages
    if conversation.effort == "none" and habits.thinking.off_phrase:
        messages = with_system_text(messages, habits.thinking.off_phrase)
    messages = fit_order(fit_system(fit_calls(messages, habits), habits), habits)
    variables = {
        **defaults,
        **_effort_kwargs(habits, conversation),
        **conversation.template_kwargs,
        **habits.dialect.variables(messages, conversation.tools),
        "add_generation_prompt": conversation.ending == "reply",
    }
    try:
        return template.render(**variables)
    except TemplateRefusalError:
        # No probe can foresee which schemas a template fails on.
        for simplify in (completed, flattened) if conversation.tools else ():
            with suppress(TemplateRefusalError):
                return template.render(**variables | {"tools": [simplify(tool) for tool in conversation.tools]})
        raise


def _effort_kwargs(habits: Habits, conversation: Conversation) -> dict[str, Any]:
    kwargs = habits.thinking.kwargs(conversation.effort) if conversation.effort else {}
    if conversation.template_kwargs.keys().isdisjoint(habits.thinking.on):
        return kwargs
    # The request has set the switch itself, which a second name for it must not undo.
    return {name: value for name, value in kwargs.items() if name not in habits.thinking.on}
