"""A format's markers, compiled once against a vocabulary and grouped by where they can occur."""

from collections.abc import Iterable
from functools import cached_property, partial

from tokenweir.decoding import slips
from tokenweir.decoding.format import Calls, Delimiters, Format, Spellings, spellings, written
from tokenweir.decoding.markers import PLACEHOLDERS, WIDE_NAME, Marker, Markers
from tokenweir.model.vocabulary import Vocabulary

_NO_BLOCK = Delimiters()
_ARGUMENT_KEYS = {"arguments", "parameters", "args", "input"}  # models mix these up
_JOINERS = (",", ";")  # between two calls, whatever the format's own separator is


def _compile(
    vocabulary: Vocabulary, marker: Spellings, slipped: Iterable[str] = (), name: str = PLACEHOLDERS["name"]
) -> Markers:
    own = [Marker(spelling, vocabulary, name) for spelling in spellings(marker) if spelling.strip()]
    return Markers([*own, *(Marker(slip, vocabulary, name, last_resort=True) for slip in slipped if slip.strip())])


class Grammar:
    """The markers of a turn."""

    def __init__(self, format: Format, vocabulary: Vocabulary) -> None:
        markers = partial(_compile, vocabulary)
        self.format = format
        self.vocabulary = vocabulary
        reasoning = format.reasoning or _NO_BLOCK
        text = format.text or _NO_BLOCK
        in_blocks = slips.block_spellings(format)
        rivals = [spelling for spelling in in_blocks if spelling not in spellings(reasoning.open)]
        self.reasoning_open = markers(reasoning.open, [slips.telling_tag(reasoning.open, rivals)])
        self.reasoning_close = markers(reasoning.close)
        self.text_open = markers(text.open)
        self.text_close = markers(text.close)
        self.stray_headers = markers("", slips.header_tokens(format, vocabulary))
        self.header_words = slips.header_words(format, vocabulary)
        self.calls = None
        if format.calls:
            self.calls = CallGrammar(format.calls, vocabulary, in_blocks)

    @cached_property
    def with_calls(self) -> "Boundaries":
        if self.calls:
            return Boundaries(self, self.calls)
        return self.without_calls

    @cached_property
    def without_calls(self) -> "Boundaries":
        return Boundaries(self, None)


class Boundaries:
    """What can come next at each place outside a call."""

    def __init__(self, grammar: Grammar, calls: "CallGrammar | None") -> None:
        channels = grammar.format.channels
        strays = grammar.stray_headers
        call_openers = Markers()
        self.bare_in_text = Markers()
        if calls:
            call_openers = calls.openers
            self.bare_in_text = calls.bare_in_text
        self.call_openers = call_openers + self.bare_in_text
        answer = call_openers + grammar.text_open + grammar.text_close
        self.before_answer = grammar.reasoning_open + grammar.reasoning_close + answer + strays
        if channels:
            # Any message may follow any other.
            self.after_text = grammar.reasoning_open + answer + strays
            in_text = self.after_text
            openers = grammar.reasoning_open + grammar.text_open
        else:
            # Once the answer has begun, the tags of reasoning are only words.
            self.after_text = answer + strays
            in_text = call_openers + grammar.text_close + strays
            openers = grammar.text_open
        # To look for words in prose takes tokens off their fast way, so it is done only if no token starts an answer.
        with_words = all(marker.core[0].isalnum() for marker in grammar.text_open.all)
        self.in_text = _distinct_in_prose(in_text, channels, with_words) + self.bare_in_text
        # Reasoning may well mention the answer's opener, so that ends it only as a token.
        as_tokens = Markers(marker for marker in openers.all if marker.has_token)
        in_reasoning = _distinct_in_prose(call_openers + as_tokens, channels, with_words)
        self.in_reasoning = grammar.reasoning_close + in_reasoning + strays


class CallGrammar:
    """The markers of calls. `rivals` are the spellings of the turn's other markers."""

    def __init__(self, calls: Calls, vocabulary: Vocabulary, rivals: list[str]) -> None:
        markers = partial(_compile, vocabulary)
        self.calls = calls
        self._vocabulary = vocabulary
        section, parameter, quote = (block or _NO_BLOCK for block in (calls.section, calls.parameter, calls.quote))
        self.section_open = markers(section.open)
        self.section_close = markers(section.close)
        self.open = markers(calls.open, slips.call_openers(calls, rivals))
        self.wide_open = Markers()  # for declared names that hold spaces, which an envelope's quotes allow anyway
        if not calls.envelope:
            self.wide_open = markers(calls.open, name=WIDE_NAME)
        self.close = markers(calls.close)
        self.separator = markers(calls.separator, _JOINERS)
        self.header_end = markers("", slips.last_tags(calls.open))
        self.partial_open = markers("", slips.headers_less_a_tag(calls))
        self.partial_close = markers("", slips.closer_parts(calls.close))
        self.partial_section_close = markers("", slips.closer_parts(section.close))
        self.brace = markers("{")
        self.bracket = markers("[")
        self.member = markers(('"{key}" :', "'{key}' :"))

        keys = calls.envelope_keys()
        self.name_keys = {"name"} | {key for key, value in keys.items() if value == "{name}"}
        self.argument_keys = _ARGUMENT_KEYS | {key for key, value in keys.items() if value == "{arguments}"}
        self.envelope_keys = {"type", "id", *keys, *self.name_keys, *self.argument_keys}

        if calls.envelope is not None and _is_optional(calls.open):
            self.bare_open = self.brace
        else:
            self.bare_open = Markers()
        is_unmarked = self.bare_open and _is_optional(section.open)
        self.bare_in_text = markers(tuple(f'{{"{key}"' for key in keys if is_unmarked)[:1])
        self.sure_open = markers("", [slips.telling_tag(section.open or calls.open, rivals)])
        # An opener that is a tag of its own still tells a call when the model forgets the section's.
        tags = Markers(marker for marker in self.open.all if marker.core[0] == "<" and "name" in marker.holes)
        wide = Markers(marker for marker in self.wide_open.all if marker.is_distinct and marker.head)
        if _is_optional(section.open):
            inner = self.open + self.bare_open + wide
        else:
            inner = tags
        self.openers = self.section_open + inner + self.sure_open

        self.closers = self.close + self.section_close
        self.breaks = Markers(marker for marker in (self.closers + self.openers).all if not _could_be_json(marker))
        closers_and_parts = self.closers + self.partial_close + self.partial_section_close
        self.surplus = Markers(marker for marker in closers_and_parts.all if marker.is_distinct)

        self.parameter_open = markers(parameter.open, slips.parameter_openers(parameter.open))
        self.parameter_close = markers(parameter.close, slips.parameter_closers(parameter.close))
        self.value_open = markers("", slips.value_openers(parameter.open))
        self.repeated_open = self.parameter_open + self.value_open
        self.surplus_parameter_close = Markers(marker for marker in self.parameter_close.all if not marker.holes)
        self.after_value = self.closers + self.parameter_open
        if not self.closers:
            self.after_value += self.openers
        self.after_early_close = self.parameter_close + self.openers
        self.literal_ends = self.parameter_close + self.close
        # Where a value's closer is missing, the whitespace that goes with it is still no part of the value.
        closer = written(parameter.close)
        padding = closer.replace(closer.strip(), "")
        self.has_tags_on_own_lines = closer.startswith("\n")
        self.early_close = markers(_padded(padding, calls.close))
        if calls.item_key:
            self.early_open = Markers()  # or any tag would be one
            self.nested_tags = self.parameter_close + self.parameter_open
        else:
            self.early_open = markers(_padded(padding, parameter.open))
            self.nested_tags = Markers()
        self.value_ends = self.parameter_close + self.early_close + self.early_open + tags
        self.quote_open = markers(quote.open)
        self.quote_close = markers(quote.close)
        self.arguments_start = self.brace + markers("(")
        if calls.arguments == "tags":
            self.arguments_start += self.after_value + self.parameter_close
        elif calls.arguments != "python":
            self.arguments_start += self.close

    @cached_property
    def others(self) -> list["CallGrammar"]:
        """The other syntaxes that are read inside this one's markers."""
        return [CallGrammar(calls, self._vocabulary, []) for calls in slips.other_syntaxes(self.calls)]


def _padded(padding: str, marker: Spellings) -> Spellings:
    if not padding:
        return marker
    return tuple(padding + spelling.lstrip() for spelling in spellings(marker))


def _is_optional(marker: Spellings) -> bool:
    return not all(map(str.strip, spellings(marker) or [""]))


def _distinct_in_prose(markers: Markers, channels: bool, with_words: bool) -> Markers:
    """Leave out those that only mean something at the start of a message: a lone brace, or a header's words.

    `with_words` keeps a header that starts with a word, if a token of its own bears it out.
    """

    def is_mere_words(marker: Marker) -> bool:
        return channels and marker.core[0].isalnum() and not (with_words and marker.has_token)

    return Markers(marker for marker in markers.all if marker.core[0] != "{" and not is_mere_words(marker))


def _could_be_json(marker: Marker) -> bool:
    return len(marker.core) == 1 or marker.core[0].isalnum() or marker.core[0] in '{}]",:.+-_'
