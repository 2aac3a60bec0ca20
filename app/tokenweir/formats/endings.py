"""Where a rendered reply ends, and with which token."""

import re
from collections.abc import Mapping

from tokenweir.formats import probes
from tokenweir.formats.probes import Probe
from tokenweir.model.files import ModelFiles
from tokenweir.model.vocabulary import ControlToken

_MOST_WORDS_IN_MARKERS = 8
_UP_TO_LAST_PROBE_WORD = re.compile(r".*zz\w+", re.DOTALL | re.IGNORECASE)


class Endings:
    """`replies` are renderings from the start of a reply on. `header` is what lies between a question and its reply."""

    def __init__(self, files: ModelFiles, header: str, replies: Mapping[Probe, str]) -> None:
        self._vocabulary, self._known_ids, self._replies = files.vocabulary, files.end_ids, replies
        turns = (reply for probe, reply in replies.items() if self.is_one_turn(probe))
        self._inside_turns = {token for reply in turns for token in self._tokens(_split(reply)[0])}
        self._between_turns = set(self._tokens(header)) - self._inside_turns
        self._text_has_end = bool(self._tokens(_split(replies.get(probes.TEXT, ""))[1]))

    def is_one_turn(self, probe: Probe) -> bool:
        """Some templates give each call a turn of its own."""
        reply = self._replies[probe]
        inside = reply[reply.index(probe.landmarks[0]) : reply.rindex(probe.landmarks[-1])]
        return self._known_ids.isdisjoint(token.id for token in self._tokens(inside))

    def cut(self, probe: Probe) -> str:
        """The reply up to its end token."""
        body, tail = _split(self._replies[probe])
        token = self._own_token(probe)
        tail = tail.partition(token.text)[0] if token else tail
        for header in self._between_turns:
            before, _, after = tail.partition(header.text)
            if len(after.split()) > _MOST_WORDS_IN_MARKERS:  # the template goes on with a message of its own
                tail = before
        return body + tail

    def token(self, probe: Probe, followed: str) -> ControlToken | None:
        """`followed` is a rendering up to the next message's text: that message's first token may be the only end."""
        if token := self._own_token(probe):
            return token
        first = next(iter(self._tokens(followed.partition(self._replies[probe].strip())[2])), None)
        return None if first in self._inside_turns else first

    def _own_token(self, probe: Probe) -> ControlToken | None:
        closing = self._closing_tokens(probe)
        if likeliest := max(filter(self._signs_of_ending, closing), key=self._signs_of_ending, default=None):
            return likeliest
        # Where text needs no end token, the last token after calls is rather their closer.
        return closing[-1] if closing and self._text_has_end else None

    def _signs_of_ending(self, token: ControlToken) -> int:
        return (token.id in self._known_ids) + (token in self._between_turns)

    def _closing_tokens(self, probe: Probe) -> list[ControlToken]:
        tokens = self._tokens(_split(self._replies[probe])[1])
        return [token for token in tokens if token.id in self._known_ids or token not in self._inside_turns]

    def _tokens(self, text: str) -> list[ControlToken]:
        return [piece for piece in self._vocabulary.split(text) if not isinstance(piece, str) and piece.text.strip()]


def _split(reply: str) -> tuple[str, str]:
    """A reply up to the last of the probe's own words, and the rest."""
    body = _UP_TO_LAST_PROBE_WORD.match(reply)
    return (body[0], reply[body.end() :]) if body else ("", reply)
