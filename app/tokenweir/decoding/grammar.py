"""A format's markers, compiled once against a vocabulary and grouped by where they can occur."""

from collections.abc import Callable
from functools import cached_property

from tokenweir.decoding.format import Calls, Delimiters, Format, Spellings, spellings
from tokenweir.decoding.markers import Marker, Markers
from tokenweir.model.vocabulary import Vocabulary

_Compile = Callable[[Spellings], Markers]
_NO_BLOCK = Delimiters()
_ARGUMENT_KEYS = {"arguments", "parameters", "args", "input"}  # models mix these up


class Grammar:
    def __init__(self, format: Format, vocabulary: Vocabulary) -> None:
        def markers(marker: Spellings) -> Markers:
            return Markers(Marker(spelling, vocabulary) for spelling in spellings(marker) if spelling.strip())

        self.format, self.vocabulary = format, vocabulary
        reasoning, text = format.reasoning or _NO_BLOCK, format.text or _NO_BLOCK
        self.reasoning_open, self.reasoning_close = markers(reasoning.open), markers(reasoning.close)
        self.text_open, self.text_close = markers(text.open), markers(text.close)
        self.calls = CallGrammar(format.calls, markers) if format.calls else None

    @cached_property
    def with_calls(self) -> "Boundaries":
        return Boundaries(self, self.calls.openers) if self.calls else self.without_calls

    @cached_property
    def without_calls(self) -> "Boundaries":
        return Boundaries(self, Markers())


class Boundaries:
    """What can come next at each place outside a call."""

    def __init__(self, grammar: Grammar, call_openers: Markers) -> None:
        channels = grammar.format.channels
        self.call_openers = call_openers
        answer = call_openers + grammar.text_open + grammar.text_close
        self.before_answer = grammar.reasoning_open + grammar.reasoning_close + answer
        self.after_text = grammar.reasoning_open + answer if channels else answer
        self.in_text = _distinct_in_prose(self.after_text if channels else call_openers + grammar.text_close, channels)
        self.in_reasoning = grammar.reasoning_close + _distinct_in_prose(call_openers, channels)


class CallGrammar:
    def __init__(self, calls: Calls, markers: _Compile) -> None:
        self.calls = calls
        section, parameter, quote = (block or _NO_BLOCK for block in (calls.section, calls.parameter, calls.quote))
        self.section_open, self.section_close = markers(section.open), markers(section.close)
        self.open, self.close, self.separator = markers(calls.open), markers(calls.close), markers(calls.separator)
        self.brace, self.member = markers("{"), markers('"{key}" :')

        can_be_bare = calls.envelope is not None and not all(map(str.strip, spellings(calls.open) or [""]))
        self.bare_open = self.brace if can_be_bare else Markers()
        # An opener that is a tag of its own still tells a call when the model forgets the section's.
        tags = Markers(marker for marker in self.open.all if marker.core[0] == "<" and "name" in marker.holes)
        self.openers = self.section_open + tags if self.section_open else self.open + self.bare_open

        self.closers = self.close + self.section_close
        breaks = (self.closers + self.openers).all
        self.breaks = Markers(marker for marker in breaks if not _could_be_json(marker))

        self.parameter_open, self.parameter_close = markers(parameter.open), markers(parameter.close)
        self.after_value = self.closers + self.parameter_open
        if not self.closers:
            self.after_value += self.openers
        self.value_ends = self.parameter_close + self.close
        self.nested_tags = self.parameter_close + self.parameter_open if calls.item_key else Markers()
        self.quote_open, self.quote_close = markers(quote.open), markers(quote.close)
        starts = {"python": markers("("), "tags": self.after_value + self.brace}
        self.arguments_start = starts.get(calls.arguments, self.brace + self.close)

        keys = calls.envelope_keys()
        self.name_keys = {"name"} | {key for key, value in keys.items() if value == "{name}"}
        self.argument_keys = _ARGUMENT_KEYS | {key for key, value in keys.items() if value == "{arguments}"}
        self.envelope_keys = {"type", "id", *keys, *self.name_keys, *self.argument_keys}


def _distinct_in_prose(markers: Markers, channels: bool) -> Markers:
    """Leave out those that only mean something at the start of a message, such as a lone brace."""
    return Markers(
        marker for marker in markers.all if marker.core[0] != "{" and not (channels and marker.core[0].isalnum())
    )


def _could_be_json(marker: Marker) -> bool:
    return len(marker.core) == 1 or marker.core[0].isalnum() or marker.core[0] in '{}]",:.+-_'
