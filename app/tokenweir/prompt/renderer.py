"""Conversation in, ids out."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from typing import Any

from jinja2.defaults import DEFAULT_NAMESPACE
from msgspec import Struct
from msgspec.structs import replace

from tokenweir.decoding.format import Format, Start, written
from tokenweir.decoding.grammar import Grammar
from tokenweir.errors import ContextOverflowError, RequestError
from tokenweir.memo import Memo
from tokenweir.model.files import ModelFiles
from tokenweir.model.ids import Ids
from tokenweir.model.images import Image, ImageSlot, Vision
from tokenweir.model.template import TemplateRefusalError
from tokenweir.model.tokenizer import PassageCache
from tokenweir.model.vocabulary import Vocabulary, any_of
from tokenweir.prompt.adapt import render_text
from tokenweir.prompt.calls import fit_notes
from tokenweir.prompt.capabilities import (
    NAMING_ID,
    STEP_PROBES,
    ImageCapabilities,
    TemplateCapabilities,
    probe_images,
    probe_quoted_results,
)
from tokenweir.prompt.conversation import Conversation, Message, Tool, for_each_message
from tokenweir.prompt.hidden_schemas import HiddenSchemas
from tokenweir.prompt.images import as_text_only, usable_images, with_marks
from tokenweir.prompt.instructions import ToolWriter, without_strict
from tokenweir.prompt.masking import ControlPatterns, Mask, Unmasked, secret_number, well_formed
from tokenweir.prompt.notes import with_added_tools, with_answer_note
from tokenweir.prompt.prefill import (
    Thought,
    check_continuable,
    continue_answer,
    continue_thought,
    leading_thought,
    with_reasoning_closed,
    with_thought_as_reasoning,
)
from tokenweir.prompt.splicing import Splice, Splicer
from tokenweir.waiting import stop_if_abandoned

RESERVED_VARIABLES = frozenset(
    {"messages", "tools", "add_generation_prompt", "bos_token", "eos_token"}
    | {"raise_exception", "strftime_now", "self", *DEFAULT_NAMESPACE}
)
_USUAL_TOKEN_LENGTH = 5  # characters
_SLICE = 1 << 16
_TOKENS_PER_CUT = 16
# Stands for an image while a prompt is rendered. Clients are never shown it, so they cannot write it.
_IMAGE_MARK = secret_number()
ID_IN_OPENER = re.compile(r"[\w.:-]*\{name\}[\w.:-]*\{index\}")


class RenderedPrompt(Struct, frozen=True):
    """A prompt's ids, and the state in which it leaves the parser."""

    ids: Sequence[int]
    stretches: Sequence[str]  # of its text
    start: Start
    images: Sequence[ImageSlot] = ()
    reused: Sequence[range] = ()  # the positions of the ids that the model itself wrote, for each turn
    rendering: str = ""  # the template's own text, with its spelling of those turns, as the next prompt may start

    @property
    def text(self) -> str:
        return "".join(self.stretches)


def check_length(text: str, vocabulary: Vocabulary, context: int | None, cache_scope: bytes | None = None) -> None:
    """Refuse a text that is far too long for the context, before it is all encoded: that takes 100 bytes a token."""
    if context is None or len(text) <= max(context * _USUAL_TOKEN_LENGTH, _SLICE):
        return
    count = 0
    for start in range(0, len(text), _SLICE):
        stop_if_abandoned()
        part = well_formed(text[start : start + _SLICE])
        if cache_scope is None:
            count += len(vocabulary.tokenizer.encode(part))
        else:
            count += len(vocabulary.tokenizer.encode_prompt(part, cache_scope))
        count -= _TOKENS_PER_CUT  # a cut may add a token or two
        if count > context:
            raise ContextOverflowError.counted(count, context, is_whole=False)


class Renderer:
    """Renders one model's prompts. No prompt depends on another, so threads can share it."""

    def __init__(
        self,
        files: ModelFiles,
        capabilities: TemplateCapabilities,
        grammar: Grammar,
        end_ids: frozenset[int],
        *,
        template_kwargs: Mapping[str, Any] = {},
        trust_control_tokens: bool = False,
        image_placeholder: str | None = None,
    ) -> None:
        self._files = files
        self._format = format = grammar.format
        self._defaults = template_kwargs
        quotes_results = probe_quoted_results(files.template, capabilities, files.vocabulary)
        self._capabilities = replace(_informed_by(format, capabilities), quotes_results=quotes_results)
        self._hidden_schemas = HiddenSchemas(self._tool_text)
        self._tool_writer = ToolWriter(format.calls)
        self._spellings = None
        if not trust_control_tokens:
            self._spellings = ControlPatterns(files, format)
        self._plain: Memo[bool] = Memo()  # for messages and for lists of tools, whether masking leaves them as they are
        self._splicer = Splicer(grammar, end_ids)
        self._between_turns = PassageCache(files.vocabulary.tokenizer.encode_prompt, (), ())
        self._images = ImageCapabilities()
        if not image_placeholder:
            self._images = probe_images(files.template, capabilities, files.vocabulary)
        self.image_placeholder = image_placeholder or self._images.placeholder
        if self._images.placeholder:
            message_format = replace(
                capabilities.message_format, image_mark=_IMAGE_MARK, images_in_results=self._images.in_results
            )
            self._capabilities = replace(self._capabilities, message_format=message_format)

    def render(
        self, conversation: Conversation, context: int | None = None, vision: Vision = Vision()
    ) -> RenderedPrompt:
        """With a `context`, a prompt that is far longer than that is refused early."""
        self._check(conversation)
        mask = Mask(self._spellings)
        images = usable_images(conversation, vision)
        try:
            shown = self._as_shown(conversation, images, vision)
            noted = with_answer_note(shown)
            head, prefill = self._head_and_prefill(noted, mask)
            history = None
            if noted is not shown and conversation.ending == "reply":
                history, _ = self._head_and_prefill(shown, mask)
        except TemplateRefusalError as error:
            raise TemplateRefusalError(mask.remove(str(error)).replace(_IMAGE_MARK, ""), param="messages") from error
        except RecursionError:
            raise RequestError("a schema or a call's arguments are nested too deeply to render") from None
        if prefill is None:
            start = Start.after(head, self._format)
        else:
            start = Start.after(head, self._format, mask.remove(prefill))
        prompt = mask.unmask(head + (prefill or ""))
        check_length(prompt.text, self._files.vocabulary, context, conversation.cache_scope)
        recalled = [message for message in conversation.messages if message.spelling]
        splices = []
        if recalled:
            splices = list(self._splicer.splices(prompt, recalled, conversation.all_tools))
        rendered = self._assemble(prompt, start, splices, images, conversation.cache_scope)
        if history is None:
            return rendered
        # The next request's history has no note about this answer, and the reply has to be found in its prompt.
        return replace(rendered, rendering=mask.remove(history))

    def _check(self, conversation: Conversation) -> None:
        if not conversation.messages:
            raise RequestError("there must be at least one message", param="messages")
        if conversation.ending == "continue":
            check_continuable(conversation.messages[-1])
        if conversation.documents and not self._capabilities.reads_documents:
            raise RequestError("the model's template shows no `documents`: put them in a message", param="documents")
        for name in conversation.template_kwargs:
            if name in RESERVED_VARIABLES or name in self._files.template.named_tokens:
                raise RequestError(f"chat_template_kwargs may not set '{name}'", param=f"chat_template_kwargs.{name}")

    def _as_shown(self, conversation: Conversation, images: Sequence[Image], vision: Vision) -> Conversation:
        messages = conversation.messages
        if images:
            messages = with_marks(messages, images, _IMAGE_MARK, self._keeps_images_in_results())
        elif vision.refusal:
            messages = as_text_only(messages)
        conversation = with_added_tools(replace(conversation, messages=messages), self._tool_writer.announce)
        tools = [without_strict(tool) for tool in conversation.tools]
        if self._capabilities.shows_tools and not self._capabilities.shows_whole_schemas:
            tools = [self._hidden_schemas.told(tool, conversation.cache_scope) for tool in tools]
        return replace(conversation, tools=tools)

    def _keeps_images_in_results(self) -> bool:
        """A template with no place for them there gets them in a user's turn, unless that would end the tool loop."""
        if self._images.in_results or self._images.placeholder is None:
            return True
        return self._capabilities.renders_results and "user" not in self._capabilities.roles_in_tool_loop

    def _tool_text(self, tool: Tool) -> str:
        conversation = Conversation([Message("user", "?")], [tool])
        return render_text(self._files.template, self._capabilities, conversation, self._defaults)

    def _head_and_prefill(self, conversation: Conversation, mask: Mask) -> tuple[str, str | None]:
        conversation = replace(conversation, messages=fit_notes(conversation.messages, self._capabilities))
        if conversation.ending == "continue":
            return self._continued(conversation, mask)
        return self._text(self._masked(conversation, mask)), None

    def _assemble(
        self, prompt: Unmasked, start: Start, splices: list[Splice], images: list[Image], scope: bytes
    ) -> RenderedPrompt:
        """Encode the text between the splices, each stretch as it was encoded when it was the end of a prompt."""
        if not (splices or images):
            return RenderedPrompt(
                self._encode(prompt, scope, will_recur=False), [prompt.text], start, rendering=prompt.text
            )
        runs: list[Sequence[int]] = []
        count = 0
        texts = []
        reused = []
        slots: list[tuple[int, int]] = []
        before = Splice(0, 0, [])
        for splice in [*splices, Splice(len(prompt.text), len(prompt.text), [])]:
            between = _with_call_ids(prompt.cut(before.end, splice.start), before.own_call_ids)
            stretches: Iterable[tuple[Unmasked, int | None]] = [(between, None)]
            if images:
                stretches = self._cut_at_images(between)
            for stretch, slot_length in stretches:
                if slot_length is not None:
                    slots.append((count, count + slot_length))
                runs.append(self._encode(stretch, scope, will_recur=True))
                count += len(runs[-1])
                texts.append(stretch.text)
            if splice.ids:
                reused.append(range(count, count + len(splice.ids)))
                runs.append(splice.ids)
                count += len(splice.ids)
                texts.append(splice.text)
            before = splice
        if len(slots) != len(images):
            raise RequestError("the model's chat template has no place for one of the images", param="messages")
        placed = [ImageSlot(*slot, image) for slot, image in zip(slots, images, strict=True)]
        return RenderedPrompt(Ids.joined(runs), texts, start, placed, reused, prompt.text)

    def _cut_at_images(self, text: Unmasked) -> Iterator[tuple[Unmasked, int | None]]:
        """Stretches, of which all but the first start with an image's placeholder, with its number of ids."""
        placeholder = self.image_placeholder or ""
        found = re.finditer(any_of([self._images.placeholder or _IMAGE_MARK, _IMAGE_MARK]), text.text)
        spans = [each.span() for each in found if not text.cut(*each.span()).guarded]
        ends = [*(start for start, _ in spans), len(text.text)]
        yield text.cut(0, ends[0]), None
        slot_length = 0
        if placeholder:  # which is no client's text, so that all may share its ids
            slot_length = len(self._between_turns.encode_as_one(placeholder, b""))
        for (_, start), end in zip(spans, ends[1:], strict=True):
            rest = text.cut(start, end)
            yield Unmasked(placeholder + rest.text, [len(placeholder) + at for at in rest.guarded]), slot_length

    def _encode(self, text: Unmasked, scope: bytes, will_recur: bool) -> Sequence[int]:
        vocabulary = self._files.vocabulary
        if text.spells_control(vocabulary):
            return vocabulary.tokenizer.encode_pieces(text.pieces(vocabulary))
        if will_recur:
            return self._between_turns.encode_as_one(text.text, scope)
        return vocabulary.tokenizer.encode_prompt(text.text, scope)

    def _masked(self, conversation: Conversation, mask: Mask) -> Conversation:
        if self._spellings is None:
            return conversation
        messages = list(conversation.messages)
        are_plain = for_each_message(messages, self._is_plain, self._plain, conversation.cache_scope)
        for position, is_plain in enumerate(are_plain):
            if not is_plain:
                messages[position] = self._masked_message(messages[position], mask)
        # A marker need not be a token, and with some templates the client's text is the end of the prompt.
        if Start.after(messages[-1].text, self._format).markers:
            messages[-1] = replace(messages[-1], text=mask.at_end(messages[-1].text))
        return replace(
            conversation,
            messages=messages,
            tools=self._masked_tools(conversation, mask),
            documents=mask.data(conversation.documents),
            template_kwargs=mask.data(conversation.template_kwargs),
        )

    def _masked_tools(self, conversation: Conversation, mask: Mask) -> Sequence[Tool]:
        """An agent sends the same tools with every request, and they seldom need a mark."""
        tools = conversation.tools
        if not tools:
            return tools
        hint = conversation.cache_scope, len(tools), tools[-1]["function"]["name"]
        if self._plain.find(hint, tools):
            return tools
        masked = mask.tools(tools)
        if masked is tools:  # a copy is kept, since a user of the library may go on to change them
            self._plain.keep(hint, deepcopy(tools), True, len(repr(tools)))
        return masked

    def _masked_message(self, message: Message, mask: Mask) -> Message:
        return mask.message(with_thought_as_reasoning(message, self._format.reasoning))

    def _is_plain(self, message: Message) -> bool:
        """Whether masking leaves it as it is. Only that is kept for later prompts, since each has a mark of its own."""
        return self._masked_message(message, Mask(self._spellings)) is message

    def _continued(self, conversation: Conversation, mask: Mask) -> tuple[str, str]:
        *earlier, last = conversation.messages
        thought = leading_thought(last.text, self._format.reasoning)
        if self._format.reasoning and last.reasoning and not last.text:
            thought = Thought(last.reasoning, None)
        if thought is None:
            head, prefill = continue_answer(self._masked(conversation, mask), self._text)
            return with_reasoning_closed(head, self._format), prefill
        last = Message("assistant", thought.answer or "", thought.reasoning)
        masked = self._masked(replace(conversation, messages=[*earlier, last]), mask)
        *earlier, last = masked.messages
        kwargs = {**masked.template_kwargs, **self._capabilities.thinking.on}
        prompt = self._text(replace(masked, messages=earlier, template_kwargs=kwargs, ending="reply"))
        return continue_thought(prompt, Thought(last.reasoning, thought.answer and last.text), self._format)

    def _text(self, conversation: Conversation) -> str:
        try:
            return self._text_under(self._capabilities, conversation)
        except TemplateRefusalError:
            with suppress(TemplateRefusalError):
                return self._text_under(_plainest(self._capabilities), conversation)
            raise

    def _text_under(self, capabilities: TemplateCapabilities, conversation: Conversation) -> str:
        if not (conversation.tools or capabilities.calls_without_tools):
            capabilities = replace(capabilities, renders_calls=False, renders_results=False)
        filled_in = self._tool_writer.fill_in(conversation, capabilities)
        return render_text(self._files.template, capabilities, filled_in, self._defaults)


def _with_call_ids(text: Unmasked, call_ids: Sequence[tuple[str, str]]) -> Unmasked:
    """Results have to name their calls as the model did. An id of another length would move the guarded offsets."""
    for shown, own in call_ids:
        if len(shown) == len(own) or not text.guarded:
            text = Unmasked(text.text.replace(shown, own), text.guarded)
    return text


def _informed_by(format: Format, capabilities: TemplateCapabilities) -> TemplateCapabilities:
    """The format knows how the model writes its calls, where the template does not or gets it wrong."""
    form = None
    if format.calls:
        form = ID_IN_OPENER.search(written(format.calls.open))
    if form and capabilities.call_id_form == NAMING_ID:
        capabilities = replace(capabilities, call_id_form=form[0])
    return replace(capabilities, renders_calls=capabilities.renders_calls and capabilities.renders_later_calls)


def _plainest(capabilities: TemplateCapabilities) -> TemplateCapabilities:
    """For a refusal that no probe foresaw: nothing but text, from a user and an assistant by turns."""
    return replace(
        capabilities,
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
