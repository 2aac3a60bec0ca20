"""The short way from a server to a client, for a plain token that comes alone: send first, and account later.

Most tokens are words in the middle of some text, which no stage would change. Taken one by one, they cost little in
work and much in the layers that each passes through. So the stages say beforehand what they would let by, and such a
token becomes its frame by one lookup. Its id is put aside, and the stages take those ids in one go, before anything
else touches the reply. With `Sure`, ` it`, ` is`, `\\n`:

    Sure    goes the long way. The parser then waits in plain text, so the lane opens.
    ␣it     is sent, and put aside.
    ␣is     is sent, and put aside.
    \\n      may lead a marker. The lane closes, the reply takes the two ids, and this one goes the long way.
"""

from time import monotonic

from tokenweir.decoding.detokenizer import split_characters
from tokenweir.generation.checks import Check
from tokenweir.generation.output import Output
from tokenweir.generation.results import Sink
from tokenweir.model.ids import encode_json

_MOST_ASIDE = 64  # ids, so that whoever looks at a reply in mid stream is never far behind


class Lane:
    """One leg's short way. While it is open, nothing else may read or change the `Output`."""

    __slots__ = (
        *("sent_at", "_output", "_check", "_max_tokens", "_sink", "_is_of_use", "_aside", "_room", "_partial"),
        *("_vocabulary", "_texts", "_sign", "_stop_sign", "_frame", "_writer"),
    )

    def __init__(self, output: Output, check: Check | None, max_tokens: int, sink: Sink) -> None:
        self.sent_at = 0.0  # when it last took a token
        self._output = output
        self._check = check
        self._max_tokens = max_tokens
        self._sink = sink
        self._is_of_use = True  # until the sink has said that it takes only steps
        self._aside: list[int] = []
        self._room = 0  # for more ids aside. It is 0 while the lane is closed

    def open(self) -> None:
        """Open, if the stages allow it. The client has to have all that the reply has given so far."""
        if not self._is_of_use:
            return
        output = self._output
        clearance = output.clearance(self._check)
        if clearance is None:
            return
        wrapping = self._sink.wrapping(output.choice, clearance.sample)
        if wrapping is None:
            self._is_of_use = False
            return
        # What each token needs is kept here, since with many streams each further object is a miss in the cache.
        self._vocabulary = clearance.vocabulary
        self._texts = clearance.vocabulary.texts_by_id
        self._sign = clearance.sign
        self._stop_sign = clearance.stop_sign
        self._frame = wrapping.frame
        self._writer = wrapping.writer
        self._partial = b""  # the bytes of the ids aside that begin a character
        self._room = min(self._max_tokens - len(output.ids), _MOST_ASIDE)

    def send(self, token: int) -> bool:
        """Return False if this token has to go the long way, as it also does while the client is behind."""
        if not self._room or not 0 <= token < len(self._texts):
            return False
        text = self._texts[token]
        if text is None or self._partial:  # a part of a character, or a control token
            raw = self._vocabulary.token_bytes.get(token)
            if raw is None or token in self._vocabulary.controls:
                return False
            text, self._partial = split_characters(self._partial + raw)
        if text:
            if self._sign.search(text) or (self._stop_sign and self._stop_sign.search(text)):
                return False
            if not self._writer.write(self._frame % encode_json(text)):
                return False
        elif not self._partial:  # a token with no bytes at all
            return False
        self._room -= 1
        self._aside.append(token)
        self.sent_at = monotonic()
        return True

    def close(self) -> None:
        """Bring the reply up to date."""
        self._room = 0
        if self._aside:
            self._output.add_sent(self._aside, self._check)
            self._aside.clear()
