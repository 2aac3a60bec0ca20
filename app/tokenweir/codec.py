"""A model's way with words: from a conversation to ids, and from ids to events."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import chain
from typing import Any

from tokenweir.checking.places import Place
from tokenweir.decoding.decoder import Decoder, DecoderSettings, DecoderSetup, Stop
from tokenweir.decoding.events import fold
from tokenweir.decoding.format import Format, Start
from tokenweir.decoding.grammar import Grammar
from tokenweir.errors import ContextOverflowError
from tokenweir.formats.choice import recognise
from tokenweir.memo import Memo
from tokenweir.model.files import SERVER_ORIGIN, ModelFiles
from tokenweir.model.template import ChatTemplate
from tokenweir.prompt.capabilities import probe_capabilities
from tokenweir.prompt.conversation import Tool
from tokenweir.prompt.infill import Infill, infill_ids
from tokenweir.prompt.renderer import RenderedPrompt, Renderer, check_length


class Codec:
    """A loaded model's vocabulary, template and format. Making one runs the format's self-check, and takes a moment."""

    def __init__(
        self,
        files: ModelFiles,
        format: str | Mapping[str, Any] = "auto",
        settings: DecoderSettings = DecoderSettings(),
        template_kwargs: Mapping[str, Any] = {},
        trust_control_tokens: bool = False,
        image_placeholder: str | None = None,
        untuned: "Codec | None" = None,
    ) -> None:
        capabilities = probe_capabilities(files.template)
        self.files = files
        self.template_kwargs = template_kwargs
        self.thinking = capabilities.thinking
        self.template_shows_tools = capabilities.shows_tools
        self._untuned = untuned
        self._choices = format, trust_control_tokens, image_placeholder
        self.vocabulary = files.vocabulary
        self.settings = settings
        self.recognition = recognise(files, capabilities, format)
        self.format = self.recognition.format
        self.end_ids = files.end_ids | self.recognition.end_ids
        self._grammar = Grammar(self.format, self.vocabulary)
        renderer = Renderer(
            files,
            capabilities,
            self._grammar,
            self.end_ids,
            template_kwargs=template_kwargs,
            trust_control_tokens=trust_control_tokens,
            image_placeholder=image_placeholder,
        )
        self.render = renderer.render
        self.known_places: Memo[Place] = Memo()  # what the schemas of earlier requests' tools allow
        self.image_placeholder = renderer.image_placeholder
        # Equal for two codecs that give the same prompts and read the same events, even in different processes.
        choices = self.format, settings, dict(template_kwargs), trust_control_tokens, image_placeholder
        # It is in the key of every stored turn, so a setting that came after 0.2.0 counts only where it was changed.
        self.fingerprint = files.digest(repr(choices).replace(", plain_readings=True", ""))
        self.vocabulary.spell([])  # builds the vocabulary's tables now, not in the first request

    @property
    def untuned(self) -> "Codec":
        """The codec of the model's own files. All that were tuned from one have the same ids."""
        return self._untuned or self

    def tuned(self, template: ChatTemplate, template_kwargs: Mapping[str, Any]) -> "Codec":
        """The same model, with a server's template and switches."""
        files = self.files
        if template is not files.template:
            files = dataclasses.replace(files, template=template, template_origin=SERVER_ORIGIN)
        format, trust_control_tokens, image_placeholder = self._choices
        return Codec(files, format, self.settings, template_kwargs, trust_control_tokens, image_placeholder, self)

    @cached_property
    def _raw_grammar(self) -> Grammar:
        return Grammar(Format(), self.vocabulary)

    def raw_prompt(
        self, given: str | Sequence[int] | Infill, add_prefix: bool = True, context: int | None = None
    ) -> RenderedPrompt:
        """A prompt with no template, which the reply simply continues."""
        if isinstance(given, Infill):
            check_length(given.prefix + given.suffix + "".join(chain(*given.files)), self.vocabulary, context)
            ids = infill_ids(given, self.vocabulary)
            text = self.vocabulary.spell(ids)
        elif isinstance(given, str):
            check_length(given, self.vocabulary, context)
            text = given
            ids = self.vocabulary.tokenizer.encode(given)
            prefix = list(self.vocabulary.prefix_ids)
            if add_prefix and ids[: len(prefix)] != prefix:
                ids = prefix + ids
        elif context and len(given) >= context:
            raise ContextOverflowError.counted(len(given), context)
        else:
            text = self.detokenize(given)
            ids = list(given)
        return RenderedPrompt(ids, [text], Start(prefill=text[-1:]))

    def decoder(
        self,
        start: Start,
        *,
        tools: Iterable[Tool] = (),
        stops: Iterable[Stop | str | int] = (),
        settings: DecoderSettings | None = None,
        ignore_end: bool = False,
        raw: bool = False,
    ) -> Decoder:
        """A decoder for one reply. A `raw` one looks for no markers."""
        grammar = self._raw_grammar if raw else self._grammar
        end_ids = () if ignore_end else self.end_ids
        return Decoder(grammar, start, tools=tools, end_ids=end_ids, stops=stops, settings=settings or self.settings)

    def decoder_like(self, setup: DecoderSetup) -> Decoder:
        grammar = self._grammar if setup.format == self.format else Grammar(setup.format, self.vocabulary)
        return Decoder(
            grammar, setup.start, tools=setup.tools, end_ids=setup.end_ids, stops=setup.stops, settings=setup.settings
        )

    def detokenize(self, ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        settings = DecoderSettings(skip_special_tokens, metaspace_escape=self.settings.metaspace_escape)
        decoder = self.decoder(Start(), settings=settings, ignore_end=True, raw=True)
        return fold(decoder.feed(ids) + decoder.finish()).text
