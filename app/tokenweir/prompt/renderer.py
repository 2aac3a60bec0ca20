"""Conversation in, ids out."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from jinja2.defaults import DEFAULT_NAMESPACE
from msgspec import Struct
from msgspec.structs import replace

from tokenweir.decoding.format import Format, Start, written
from tokenweir.errors import RequestError
from tokenweir.model.files import ModelFiles
from tokenweir.model.template import TemplateRefusalError
from tokenweir.prompt.adapt import render_text
from tokenweir.prompt.conversation import Conversation, Message
from tokenweir.prompt.habits import NAMING_ID, STEP_PROBES, Habits
from tokenweir.prompt.instructions import ToolWriter
from tokenweir.prompt.masking import ControlPatterns, Mask
from tokenweir.prompt.prefill import (
    Thought,
    check_continuable,
    continue_answer,
    continue_thought,
    leading_thought,
    with_thought_as_reasoning,
)

RESERVED_VARIABLES = frozenset(
    {"messages", "tools", "add_generation_prompt", "bos_token", "eos_token"}
    | {"raise_exception", "strftime_now", "self", *DEFAULT_NAMESPACE}
)
ID_IN_OPENER = re.compile(r"[\w.:-]*\{name\}[\w.:-]*\{index\}")


class RenderedPrompt(Struct, frozen=True):
    ids: list[int]
    text: str
    start: Start


class Renderer:
    """It keeps nothing from one prompt to the next, so threads can share it."""

    def __init__(
        self,
        files: ModelFiles,
        habits: Habits,
        format: Format,
        *,
        template_kwargs: Mapping[str, Any] = {},
        trust_control_tokens: bool = False,
    ) -> None:
        self._files, self._format, self._defaults = files, format, template_kwargs
        self._habits = _informed_by(format, habits)
        self._tool_writer = ToolWriter(format.calls)
        self._spellings = None if trust_control_tokens else ControlPatterns(files, format)

    def render(self, conversation: Conversation) -> RenderedPrompt:
        self._check(conversation)
        mask = Mask(self._spellings)
        try:
            if conversation.ending == "continue":
                head, prefill = self._continued(conversation, mask)
                start = Start.after(head, self._format, mask.remove(prefill))
            else:
                head, prefill = self._text(self._masked(conversation, mask)), ""
                start = Start.after(head, self._format)
        except TemplateRefusalError as error:
            raise TemplateRefusalError(mask.remove(str(error)), param="messages") from error
        except RecursionError:
            raise RequestError("a schema or a call's arguments are nested too deeply to render") from None
        text, ids = mask.encode(head + prefill, self._files.vocabulary)
        return RenderedPrompt(ids, text, start)

    def _check(self, conversation: Conversation) -> None:
        if not conversation.messages:
            raise RequestError("there must be at least one message", param="messages")
        if conversation.ending == "continue":
            check_continuable(conversation.messages[-1])
        for name in conversation.template_kwargs:
            if name in RESERVED_VARIABLES or name in self._files.template.named_tokens:
                raise RequestError(f"chat_template_kwargs may not set '{name}'", param=f"chat_template_kwargs.{name}")

    def _masked(self, conversation: Conversation, mask: Mask) -> Conversation:
        if self._spellings is None:
            return mask.apply(conversation)
        messages = [with_thought_as_reasoning(message, self._format.reasoning) for message in conversation.messages]
        masked = mask.apply(replace(conversation, messages=messages))
        # A marker need not be a token, and with some templates the client's text is the end of the prompt.
        *earlier, last = masked.messages
        if not Start.after(last.text, self._format).markers:
            return masked
        return replace(masked, messages=[*earlier, replace(last, text=mask.at_end(last.text))])

    def _continued(self, conversation: Conversation, mask: Mask) -> tuple[str, str]:
        *earlier, last = conversation.messages
        thought = leading_thought(last.text, self._format.reasoning)
        if self._format.reasoning and last.reasoning and not last.text:
            thought = Thought(last.reasoning, None)
        if thought is None:
            return continue_answer(self._masked(conversation, mask), self._text)
        last = Message("assistant", thought.answer or "", thought.reasoning)
        masked = self._masked(replace(conversation, messages=[*earlier, last]), mask)
        *earlier, last = masked.messages
        kwargs = {**masked.template_kwargs, **self._habits.thinking.on}
        prompt = self._text(replace(masked, messages=earlier, template_kwargs=kwargs, ending="reply"))
        return continue_thought(prompt, Thought(last.reasoning, thought.answer and last.text), self._format)

    def _text(self, conversation: Conversation) -> str:
        try:
            return self._text_under(self._habits, conversation)
        except TemplateRefusalError:
            with suppress(TemplateRefusalError):
                return self._text_under(_plainest(self._habits), conversation)
            raise

    def _text_under(self, habits: Habits, conversation: Conversation) -> str:
        if not (conversation.tools or habits.calls_without_tools):
            habits = replace(habits, renders_calls=False, renders_results=False)
        filled_in = self._tool_writer.fill_in(conversation, habits)
        return render_text(self._files.template, habits, filled_in, self._defaults)


def _informed_by(format: Format, habits: Habits) -> Habits:
    """The format knows how the model writes its calls, where the template does not or gets it wrong."""
    form = ID_IN_OPENER.search(written(format.calls.open)) if format.calls else None
    if form and habits.call_id_form == NAMING_ID:
        habits = replace(habits, call_id_form=form[0])
    return replace(habits, renders_calls=habits.renders_calls and habits.renders_later_calls)


def _plainest(habits: Habits) -> Habits:
    """For a refusal that no probe foresaw: nothing but text, from a user and an assistant by turns."""
    return replace(
        habits,
        shows_tools=False,
        renders_calls=False,
        renders_results=False,
        repeated_system=False,
        late_system=False,
        developer_role=False,
        empty_messages=False,
        without_user=False,
        refused_steps=frozenset(STEP_PROBES),
    )
