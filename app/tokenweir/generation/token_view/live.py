"""The view of a reply while it is generated."""

from collections import defaultdict
from os.path import commonprefix

from tokenweir.decoding.decoder import Decoder
from tokenweir.decoding.events import CallArguments, CallEnd, CallStart, Event, Reasoning, Text
from tokenweir.decoding.transcript import Part
from tokenweir.generation.steps import Origin, Step
from tokenweir.generation.token_view.output import OutputView
from tokenweir.generation.token_view.tokens import Token
from tokenweir.model.vocabulary import Vocabulary

_PART_KINDS = {Reasoning: "reasoning", Text: "text", CallStart: "name", CallArguments: "arguments"}


class LiveView:
    """The reply's own decoder takes ids in batches and is rewound between legs, so a twin reads the final ids."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._so_far = Step(0, [], [])
        self._followed: Decoder | None = None

    def follow(self, step: Step) -> tuple[int, list[Token]]:
        """Return the changes, as `OutputView.take_changes` does."""
        assert step.origin
        self._so_far.extend(step)
        news = step
        if step.origin.decoder is not self._followed:  # the first step, or a JSON answer's decoder has taken over
            self._start(step.origin)
            news = self._so_far
        self._sent.add(news.events)
        self._view.feed(news.ids)
        if step.outcome:
            self._view.finish("length" if step.outcome.finish_reason == "length" else "stop")
        return self._view.take_changes()

    def _start(self, origin: Origin) -> None:
        self._followed, self._sent = origin.decoder, _Sent()
        self._view = OutputView(origin.decoder, self._vocabulary, self._sent.claim, origin.written)


class _Sent:
    """What the client got. A plan may refuse or shorten an event, and only this can tell."""

    def __init__(self) -> None:
        self._unclaimed: defaultdict[str, str] = defaultdict(str)
        self._tokens: defaultdict[str, set[int]] = defaultdict(set)

    def add(self, events: list[Event]) -> None:
        for event in events:
            if not isinstance(event, CallEnd):
                kind = _PART_KINDS[type(event)]
                self._unclaimed[kind] += event.name if isinstance(event, CallStart) else event.text
                self._tokens[kind].update(event.tokens)

    def claim(self, part: Part, tokens: range) -> int:
        if not self._tokens[part.kind].issuperset(tokens):
            return 0
        length = len(commonprefix([self._unclaimed[part.kind], part.text]))  # noqa: RUF071
        self._unclaimed[part.kind] = self._unclaimed[part.kind][length:]
        return length
