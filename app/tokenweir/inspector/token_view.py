"""The token view: what became of each token of a prompt or a reply."""

import codecs
import re
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby, repeat
from typing import Literal

import msgspec

from tokenweir.call_faults import CallFinding, judge_calls
from tokenweir.codec import Codec
from tokenweir.decoding.decoder import Decoder
from tokenweir.decoding.events import Event, FinishReason, Turn, fold
from tokenweir.decoding.format import Start, written
from tokenweir.decoding.tracing import TracingDecoder
from tokenweir.decoding.transcript import Stretch
from tokenweir.errors import RequestError
from tokenweir.generation.results import Mend, Step
from tokenweir.inspector.findings import Remark, remarks_on
from tokenweir.model.images import ImageSlot
from tokenweir.model.vocabulary import Vocabulary
from tokenweir.prompt.conversation import Conversation, Message, Tool
from tokenweir.records import Record

Role = Literal[
    "prompt", "reused", "image", "reasoning", "content", "name", "arguments", "structure", "trimmed", "dropped", "held"
]
Kind = Literal["text", "control", "unknown"]


class Span(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A stretch of a token that became one thing. A character stands in the token that completes it."""

    role: Role
    text: str  # safe to print: but for line feeds, what cannot be seen is written as an escape


class Token(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """A token as it is shown."""

    id: int
    bytes: str  # in hex
    spans: list[Span]
    kind: Kind = "text"
    held_until: int | None = None  # the position of the token that released it; one past the last is the reply's end
    by_gateway: bool = False


def show_token(
    vocabulary: Vocabulary,
    token: int,
    stretches: Iterable[tuple[Role, str]],
    held_until: int | None = None,
    by_gateway: bool = False,
) -> Token:
    raw = vocabulary.token_bytes.get(token)
    kind: Kind = "text"
    if raw is None:
        kind = "unknown"
    elif token in vocabulary.controls:
        kind = "control"
    spans = [Span(role, legible(text)) for role, text in stretches]
    return Token(token, (raw or b"").hex(" "), spans, kind, held_until, by_gateway)


def prompt_tokens(
    vocabulary: Vocabulary, ids: Sequence[int], reused: Iterable[range] = (), images: Iterable[ImageSlot] = ()
) -> list[Token]:
    roles: list[Role] = ["prompt"] * len(ids)
    for run in reused:
        roles[run.start : run.stop] = repeat("reused", len(run))
    for slot in images:  # one with no ids of its own is shown on the token after it
        roles[slot.start : max(slot.stop, slot.start + 1)] = repeat("image", max(slot.stop - slot.start, 1))
    decode = codecs.getincrementaldecoder("utf-8")("replace").decode
    texts = (decode(vocabulary.token_bytes.get(token, b"")) for token in ids)
    return [show_token(vocabulary, token, [(role, text)]) for token, role, text in zip(ids, roles, texts, strict=False)]


def legible(text: str) -> str:
    if text.isprintable() or text == "\n":
        return text
    if len(text) == 1:
        return repr(text)[1:-1]
    return "".join(map(legible, text))


_ROLES: dict[str, Role] = {"reasoning": "reasoning", "text": "content", "name": "name", "arguments": "arguments"}


class OutputView:
    """Reads an output token by token, and notes what became of each character."""

    def __init__(self, like: Decoder, vocabulary: Vocabulary, by_gateway: Container[int] = ()) -> None:
        self.decoder = TracingDecoder(like)
        self.ids: list[int] = []
        self._vocabulary = vocabulary
        self._by_gateway = by_gateway
        self._content: list[Stretch] = []
        self._characters: list[str] = []
        self._offsets: defaultdict[int, list[int]] = defaultdict(list)  # of the characters that each token has part in
        self._completed_by: list[int] = []  # for each character
        self._roles: dict[int, Role] = {}  # of the characters that the stops let through
        self._parsed: set[int] = set()  # the characters that the stops were given
        self._released_by: dict[int, int] = {}
        self._settled = self._unchanged = 0

    def feed(self, ids: Iterable[int]) -> list[Event]:
        events = []
        for token in ids:
            self.ids.append(token)
            events += self.decoder.feed(token)
            self._note(now=len(self.ids) - 1)
        return events

    def finish(self, reason: Literal["stop", "length"] = "stop") -> list[Event]:
        if self.decoder.stopped:
            return []
        events = self.decoder.finish(reason)
        self._note(now=len(self.ids))
        return events

    def drop_content_but(self, delivered: str) -> None:
        """Mark what the decoder found before and after the text that the client got, such as around a JSON answer."""
        found = "".join(part.text for part in self._content)
        first = 0
        if not found.startswith(delivered):
            first = max(found.rfind(delivered), 0)
        kept = range(first, first + len(delivered))
        at = 0
        for part in self._content:
            # A hidden control token takes room in the stream and none in the text, so each end is counted on its own.
            before = min(max(kept.start - at, 0), len(part.text))
            after = min(max(at + len(part.text) - kept.stop, 0), len(part.text))
            for offset in (*range(part.start, part.start + before), *range(part.end - after, part.end)):
                self._roles[offset] = "dropped"
            at += len(part.text)
        self._unchanged = 0

    def take_changes(self) -> tuple[int, list[Token]]:
        """The position of the first token that is new or looks different now, and all the tokens from there on."""
        start, self._unchanged = self._unchanged, len(self.ids)
        return start, [self._token(position) for position in range(start, len(self.ids))]

    def _note(self, now: int) -> None:
        decoder, trace = self.decoder, self.decoder.take_trace()
        for offset, character in enumerate(trace.text, len(self._characters)):
            self._characters.append(character)
            self._completed_by.append((tokens := decoder.tokens_of(offset, offset + 1))[-1])
            for position in tokens:
                self._offsets[position].append(offset)
            self._unchanged = min(self._unchanged, tokens.start)
        for part in trace.parsed:
            self._parsed.update(range(part.start, part.end))
        for part in trace.released:
            if part.kind in _ROLES:
                self._paint(part, now)
        settled = decoder.settled_tokens
        if decoder.stopped:
            settled = len(self.ids)
        self._release(range(self._settled, settled), now)
        self._settled = settled

    def _paint(self, part: Stretch, now: int) -> None:
        start = max(part.start, 0)  # a call may have begun in the prompt
        tokens = self.decoder.tokens_of(start, part.end)
        self._roles.update(dict.fromkeys(range(start, part.end), _ROLES[part.kind]))
        if part.kind == "text":
            self._content.append(part)
        self._release(tokens, now)  # a value of unknown type goes out after its tokens have settled

    def _release(self, tokens: range, now: int) -> None:
        if tokens:
            self._released_by.update(dict.fromkeys(tokens, now))
            self._unchanged = min(self._unchanged, tokens.start)

    def _token(self, position: int) -> Token:
        token = self.ids[position]
        stretches = [
            (role, "".join(self._characters[offset] for offset in run if self._completed_by[offset] == position))
            for role, run in groupby(self._offsets.get(position, ()), lambda offset: self._role(offset, position))
        ]
        if not stretches:
            stretches = [self._unread(position)]
        held_until = None
        if position < self._settled and self._released_by.get(position, position) > position:
            held_until = self._released_by[position]
        return show_token(self._vocabulary, token, stretches, held_until, position in self._by_gateway)

    def _role(self, offset: int, position: int) -> Role:
        if role := self._roles.get(offset):
            return role
        if position >= self._settled:
            return "held"
        cut_at = self.decoder.cut_at
        if cut_at is not None and (offset >= cut_at or offset in self._parsed):
            return "trimmed"
        return "structure"

    def _unread(self, position: int) -> tuple[Role, str]:
        """A token that added no character: it ended the reply, came after that, or has no whole character yet."""
        decoder, text = self.decoder, self._vocabulary.spell([self.ids[position]])
        if position >= self._settled:
            return "held", ""
        if decoder.stop_reason is not None and position >= decoder.token_count - 1:
            return "trimmed", text
        if position >= decoder.token_count:
            return "dropped", text
        return "structure", text


def decoder_for_output(codec: Codec, ids: Sequence[int], tools: Sequence[Tool] | None) -> Decoder:
    """A decoder in the state that the missing prompt most likely left. With `tools` unknown, any name is declared."""
    text = codec.vocabulary.spell(ids)
    if tools is None:
        words = set(re.findall(r"[\w.-]+", text))
        words |= {word.partition(".")[2] for word in words}  # a header may put a namespace before the name
        tools = [{"function": {"name": name, "parameters": {"type": "object"}}} for name in words if name]
    start = codec.render(Conversation([Message("user", "?")])).start
    if reasoning := codec.format.reasoning:
        before, closer, _ = text.partition(written(reasoning.close).strip())
        if written(reasoning.open).strip() in before:
            start = Start()
        elif closer and not codec.format.channels:
            start = Start(written(reasoning.open))
    return codec.decoder(start, tools=tools)


_ID_LIST = re.compile(r"\s*+\[?\s*+\d{1,10}(?:[\s,]++\d{1,10})*+[\s,]*+\]?\s*+")
_GROUPED_NUMBER = re.compile(r"\s*\d{1,3}(?:,\d{3})*,0\d\d(?:,\d{3})*\s*")  # as 1,000 is: no id starts with 0
_ENTRY = re.compile(r"[^\s,\[\]]+")


@dataclass(frozen=True, slots=True)
class Reading:
    """What some output was read as."""

    turn: Turn
    finish_reason: FinishReason | None
    tokens: list[Token]
    calls: list[CallFinding]
    remarks: list[Remark]


def is_list_of_ids(output: str) -> bool:
    return bool(_ID_LIST.fullmatch(output)) and not (output.strip().isdecimal() or _GROUPED_NUMBER.fullmatch(output))


def bad_entries(codec: Codec, output: str) -> list[str]:
    """In what is mostly a list of ids, each entry that is none."""
    entries = _ENTRY.findall(output)
    if 2 * sum(map(str.isdecimal, entries)) <= len(entries) or _GROUPED_NUMBER.fullmatch(output):
        return []
    known = codec.vocabulary.token_bytes
    return [entry for entry in entries if not (entry.isdecimal() and len(entry) <= 10 and int(entry) in known)]


def output_ids(codec: Codec, output: str, is_ids: bool | None) -> list[int]:
    """Unless `is_ids` says which it is, a list of numbers is ids, and anything else is text."""
    if is_ids and not _ID_LIST.fullmatch(output):
        culprit = "".join(f": {entry[:40]!r} is not an id" for entry in bad_entries(codec, output)[:1])
        raise RequestError(f"the output is not a list of ids, such as [1, 2, 3] or 1 2 3{culprit}")
    if is_ids or (is_ids is None and is_list_of_ids(output)):
        return [int(number) for number in re.findall(r"\d+", output)]
    return codec.vocabulary.tokenizer.encode(output)


def read_output(codec: Codec, ids: Sequence[int], tools: Sequence[Tool] | None) -> Reading:
    view = OutputView(decoder_for_output(codec, ids, tools), codec.vocabulary)
    turn = fold(view.feed(ids) + view.finish())
    return _reading(codec, view, turn, tools)


def replay(codec: Codec, record: Record) -> Reading:
    view = OutputView(codec.decoder_like(record.decoder), codec.vocabulary, by_gateway=set(record.written))
    events = view.feed(record.output_ids)
    if record.finish_reason in ("stop", "tool_calls"):
        events += view.finish("stop")
    else:
        events += view.finish("length")
    view.drop_content_but(record.message.get("content") or "")
    return _reading(codec, view, fold(events), record.decoder.tools, record.mends)


def _reading(
    codec: Codec, view: OutputView, turn: Turn, tools: Sequence[Tool] | None, mends: Sequence[Mend] = ()
) -> Reading:
    decoder = view.decoder
    _, tokens = view.take_changes()
    calls = judge_calls(turn.calls, decoder.call_outcomes, tools)
    remarks = remarks_on(codec.vocabulary, view.ids, decoder.slips, decoder.readings, mends)
    return Reading(turn, decoder.finish_reason, tokens, calls, remarks)


class LiveView:
    """The tokens of a reply in progress.

    The reply's own decoder takes ids in batches, so a twin reads them one by one. It starts again whenever some have
    been taken back.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._revision = -1

    def follow(self, step: Step) -> tuple[int | None, list[Token]]:
        """Return the changes, as `OutputView.take_changes` does, or no position if there are none."""
        provenance = step.provenance
        assert provenance
        is_anew = provenance.revision != self._revision or step.outcome is not None
        if is_anew:
            self._revision = provenance.revision
            self._view = OutputView(provenance.decoder, self._vocabulary, provenance.written)
        self._view.feed(provenance.ids[len(self._view.ids) : provenance.decoder.token_count])
        if step.outcome and step.outcome.finish_reason == "length":
            self._view.finish("length")
        elif step.outcome:
            self._view.finish("stop")
        if step.result:
            self._view.drop_content_but(step.result.replies[0].turn.text)
        start, tokens = self._view.take_changes()
        if tokens or is_anew:
            return start, tokens
        return None, []
