"""Pairing logprobs with text. A token's goes out once, with the last of its bytes that the client sees."""

from collections import deque
from collections.abc import Sequence

from tokenweir.decoding.events import Event, Text
from tokenweir.generation.steps import Scored
from tokenweir.model.vocabulary import Vocabulary
from tokenweir.upstream.interface import TokenLogprobs


class LogprobPairer:
    """Text waits here while the rest of its last token is held back: that may yet be shown, or be trimmed."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._controls = vocabulary.controls
        self._waiting: deque[Event] = deque()
        self._paired = 0

    def release(
        self, events: list[Event], settled: int, ids: Sequence[int], logprobs: Sequence[TokenLogprobs]
    ) -> tuple[list[Event], list[list[Scored]]]:
        waiting = self._waiting
        waiting += events
        released: list[Event] = []
        scored: list[list[Scored]] = []
        while waiting and not (isinstance(waiting[0], Text) and waiting[0].tokens.stop > settled):
            released.append(event := waiting.popleft())
            scored.append([])
            if isinstance(event, Text):
                shares_token = waiting and isinstance(waiting[0], Text)
                stop = min(event.tokens.stop, waiting[0].tokens.start) if shares_token else event.tokens.stop
                positions = range(max(event.tokens.start, self._paired), min(stop, len(ids)))
                scored[-1] = [(ids[at], logprobs[at]) for at in positions if self._is_shown(ids[at], event)]
                self._paired = max(stop, self._paired)
        return released, scored

    def _is_shown(self, token: int, event: Text) -> bool:
        return (
            token not in self._controls or not self._controls[token].special or self._controls[token].text in event.text
        )
