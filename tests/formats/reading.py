"""Write a turn in any format, and read it with the decoder."""

import json
import re
from dataclasses import dataclass
from functools import cache, cached_property

import msgspec

from tests.formats.vocabularies import small_vocabulary
from tokenweir.decoding.decoder import Decoder
from tokenweir.decoding.events import CallStart, fold
from tokenweir.decoding.format import Format, written
from tokenweir.decoding.grammar import Grammar
from tokenweir.decoding.writing import write_calls
from tokenweir.formats.definitions import read_format

PROPERTIES = {
    "text": {"type": "string"},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "count": {"type": "integer"},
    "price": {"type": "number"},
    "urgent": {"type": "boolean"},
    "items": {"type": "array"},
    "options": {"$ref": "#/$defs/Options"},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "$defs": {"Options": {"type": "object"}}}
TOOLS = [
    {"type": "function", "function": {"name": "save", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "ping"}},
]
_TAG = re.compile(r"｜DSML｜|<[^<>{}｜ ]+>|<｜[^<>｜]+｜>|\[/?[A-Z_]+\]")


def _strings(data):
    if isinstance(data, dict):
        data = [value for key, value in data.items() if key not in ("name", "arguments", "string_type")]
    if isinstance(data, list | tuple):
        return [text for item in data for text in _strings(item)]
    return [data] if isinstance(data, str) else []


@dataclass(frozen=True)
class Reader:
    format: Format
    has_tokens: bool = True  # whether the format's tags are control tokens, or ordinary text

    @cached_property
    def markers(self):
        return _strings(msgspec.to_builtins(self.format))

    @cached_property
    def grammar(self):
        tags = _TAG.findall(" ".join(self.markers)) if self.has_tokens else ()
        return Grammar(self.format, small_vocabulary(*tags))

    def write(self, reasoning="", text="", calls=()):
        def block(markers, content):
            return written(markers.open) + content + written(markers.close) if markers and content else content

        made = write_calls(self.format.calls, calls) if calls else ""
        return block(self.format.reasoning, reasoning) + block(self.format.text, text) + made

    def encode(self, *pieces):
        """Each piece is text, or a list of ids."""
        encode = self.grammar.vocabulary.tokenizer.encode
        return [token for piece in pieces for token in (encode(piece) if isinstance(piece, str) else piece)]

    def decoder(self, **options):
        return Decoder(self.grammar, **{"tools": TOOLS, **options})

    def events(self, batches, finish="stop", **options):
        decoder = self.decoder(**options)
        events = [event for batch in batches for event in decoder.feed(batch)] + decoder.finish(finish)
        return joined(events), decoder

    def read(self, *pieces, **options):
        """The result, which has to be the same token by token and whole."""
        ids = self.encode(*pieces)
        events, decoder = self.events([ids], **options)
        assert self.events(ids, **options)[0] == events
        turn = fold(events)
        calls = [(call.name, parsed(call.arguments)) for call in turn.calls]
        return Read(turn.reasoning, turn.text, calls, decoder.finish_reason)


@cache
def reader(name, has_tokens=True):
    return Reader(read_format(name), has_tokens)


@dataclass(frozen=True)
class Read:
    reasoning: str = ""
    text: str = ""
    calls: list | tuple = ()  # each a name and its arguments, which stay a string if they are not JSON
    finish: str | None = None  # by default, what a turn that ends by itself has

    def __post_init__(self):
        object.__setattr__(self, "calls", list(self.calls))
        object.__setattr__(self, "finish", self.finish or ("tool_calls" if self.calls else "stop"))


def parsed(arguments):
    try:
        return json.loads(arguments)
    except ValueError:
        return arguments


def joined(events):
    """With adjacent deltas as one, and without the random ids."""
    result = []
    for event in events:
        if isinstance(event, CallStart):
            event = msgspec.structs.replace(event, id="")
        elif result and type(event) is type(last := result[-1]) and hasattr(event, "text"):
            tokens = range(last.tokens.start, event.tokens.stop)
            event = msgspec.structs.replace(result.pop(), text=last.text + event.text, tokens=tokens)
        result.append(event)
    return result
