"""Conversation in, ids out."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from jinja2.defaults import DEFAULT_NAMESPACE
from msgspec import Struct
from msgspec.structs import replace

from tokenweir.decoding.format import Format, Start, written
from tokenweir.errors import ContextOverflowError, RequestError
from tokenweir.model.files import ModelFiles
from tokenweir.model.images import ImageSlot
from tokenweir.model.template import TemplateRefusalError
from tokenweir.model.vocabulary import Vocabulary
from tokenweir.prompt.adapt import render_text
from tokenweir.prompt.conversation import Conversation, Message, Tool
from tokenweir.prompt.habits import NAMING_ID, STEP_PROBES, Habits
from tokenweir.prompt.instructions import ToolWriter
from tokenweir.prompt.masking import ControlPatterns, Mask, well_formed
from tokenweir.prompt.prefill import (
    Thought,
    check_continuable,
    continue_answer,
    continue_thought,
    leading_thought,
    with_thought_as_reasoning,
)
from tokenweir.waiting import stop_if_abandoned

RESERVED_VARIABLES = frozenset(
    {"messages", "tools", "add_generation_prompt", "bos_token", "eos_token"}
    | {"raise_exception", "strftime_now", "self", *DEFAULT_NAMESPACE}
)
_USUAL_TOKEN_LENGTH = 5  # characters
_SLICE = 1 << 16
_TOKENS_PER_CUT = 16
ID_IN_OPENER = re.compile(r"[\w.:-]*\{name\}[\w.:-]*\{index\}")


class RenderedPrompt(Struct, frozen=True):
    """A prompt's ids, and the state in which it leaves the parser."""

    ids: list[int]
    text: str
    start: Start
    images: Sequence[ImageSlot] = ()


def check_length(text: str, vocabulary: Vocabulary, context: int | None) -> None:
    """Refuse a text that is far too long for the context, before it is all encoded: that takes 100 bytes a token."""
    if context is None or len(text) <= max(context * _USUAL_TOKEN_LENGTH, _SLICE):
        return
    count = 0
    for start in range(0, len(text), _SLICE):
        stop_if_abandoned()
        # A cut may add a token or two.
        count += len(vocabulary.tokenizer.encode(well_formed(text[start : start + _SLICE]))) - _TOKENS_PER_CUT
        if count > context:
            raise ContextOverflowError.counted(count, context, is_whole=False)


class Renderer:
    """Renders one model's prompts. It keeps nothing from one prompt to the next, so threads can share it."""

    def __init__(
        self,
        files: ModelFiles,
        habits: Habits,
        format: Format,
        *,
        template_kwargs: Mapping[str, Any] = {},
        trust_control_tokens: bool = False,
    ) -> None:
        self._files = files
        self._format = format
        self._defaults = template_kwargs
        self._habits = _informed_by(format, habits)
        self._tool_writer = ToolWriter(format.calls)
        self._spellings = None if trust_control_tokens else ControlPatterns(files, format)

    def render(self, conversation: Conversation, context: int | None = None) -> RenderedPrompt:
        """With a `context`, a prompt that is far longer than that is refused early."""
        self._check(conversation)
        conversation = replace(conversation, tools=[_as_shown(tool) for tool in conversation.tools])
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
        check_length(mask.remove(head + prefill), self._files.vocabulary, context)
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


def _as_shown(tool: Tool) -> Tool:
    """`strict` is for the gateway. In the prompt, it would change what the model writes."""
    if "strict" not in tool["function"]:
        return tool
    return {**tool, "function": {key: value for key, value in tool["function"].items() if key != "strict"}}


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
