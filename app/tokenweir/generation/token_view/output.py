"""What each character of an output became, as told by a decoder that is fed one id at a time."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable
from itertools import groupby
from typing import Literal

from tokenweir.decoding.decoder import Decoder
from tokenweir.decoding.events import Event
from tokenweir.decoding.tracing import TracingDecoder
from tokenweir.decoding.transcript import Part
from tokenweir.generation.token_view.tokens import Role, Token, show_token
from tokenweir.model.vocabulary import Vocabulary

# How many of a part's characters reached the client, given the positions of its tokens.
Delivery = Callable[[Part, range], int]
_ROLES: dict[str, Role] = {"reasoning": "reasoning", "text": "content", "name": "name", "arguments": "arguments"}


class OutputView:
    def __init__(
        self,
        like: Decoder,
        vocabulary: Vocabulary,
        delivery: Delivery = lambda part, _: len(part.text),
        by_gateway: Container[int] = (),
    ) -> None:
        self.decoder = TracingDecoder(like)
        self.ids: list[int] = []
        self._vocabulary, self._delivery, self._by_gateway = vocabulary, delivery, by_gateway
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
        settled = len(self.ids) if decoder.stopped else decoder.settled_tokens
        self._release(range(self._settled, settled), now)
        self._settled = settled

    def _paint(self, part: Part, now: int) -> None:
        start = max(part.start, 0)  # a call may have begun in the prompt
        tokens = self.decoder.tokens_of(start, part.end)
        sent = self._delivery(part, tokens)
        end = part.end - (len(part.text) - sent) if sent else start
        for offset in range(start, part.end):
            self._roles[offset] = _ROLES[part.kind] if offset < end else "dropped"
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
        released_by = self._released_by.get(position, position) if position < self._settled else position
        held_until = released_by if released_by > position else None
        return show_token(self._vocabulary, token, stretches, held_until, position in self._by_gateway)

    def _role(self, offset: int, position: int) -> Role:
        if role := self._roles.get(offset):
            return role
        if position >= self._settled:
            return "held"
        cut_at = self.decoder.cut_at
        return "trimmed" if cut_at is not None and (offset >= cut_at or offset in self._parsed) else "structure"

    def _unread(self, position: int) -> tuple[Role, str]:
        """A token that added no character: it ended the reply, came after that, or has no whole character yet."""
        decoder, text = self.decoder, self._vocabulary.spell([self.ids[position]])
        if position >= self._settled:
            return "held", ""
        if decoder.stop_reason is not None and position >= decoder.token_count - 1:
            return "trimmed", text
        return "dropped" if position >= decoder.token_count else "structure", text
