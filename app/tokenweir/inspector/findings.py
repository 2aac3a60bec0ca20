"""What there is to say of a reply, in words: its slips, mends and plain readings."""

import codecs
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Literal

from msgspec import Struct

from tokenweir.decoding.decoder import Slip
from tokenweir.decoding.readings import PlainReading
from tokenweir.generation.results import Mend
from tokenweir.model.vocabulary import Vocabulary

_LONGEST_CHARACTER = 4  # bytes, and so tokens


class Remark(Struct, frozen=True):
    """A slip, a mend or a plain reading."""

    kind: Literal["slip", "mend", "reading"]
    position: int  # how many tokens come before it
    text: str  # a sentence, without its full stop
    taken_back: str = ""


def remarks_on(
    vocabulary: Vocabulary,
    ids: Sequence[int],
    slips: Iterable[Slip],
    readings: Sequence[PlainReading],
    mends: Iterable[Mend] = (),
) -> list[Remark]:
    """In the order of the output."""
    remarks = [Remark("slip", slip.position, f"At token {slip.position + 1}, {slip.what}") for slip in slips]
    remarks += [_reading(reading.position, reading.reason) for reading in readings]
    # A checked call reports each of the decoder's readings as a mend too, among some that only the check has made.
    told = Counter(reading.reason for reading in readings)
    for mend in mends:
        if mend.kind != "reading":
            text = f"At token {mend.position + 1}, the gateway mended the reply: {mend.reason}"
            remarks.append(Remark("mend", mend.position, text, _text_taken_back(vocabulary, ids, mend)))
        elif told[mend.reason]:
            told[mend.reason] -= 1
        else:
            remarks.append(_reading(mend.position, mend.reason))
    return sorted(remarks, key=lambda remark: remark.position)


def _reading(position: int, reason: str) -> Remark:
    return Remark("reading", position, f"At token {position + 1}, a value was given its plain reading: {reason}")


def _text_taken_back(vocabulary: Vocabulary, ids: Sequence[int], mend: Mend) -> str:
    """A character may have begun in the tokens before the mend. One that was never completed is left out."""
    decode = codecs.getincrementaldecoder("utf-8")("replace").decode
    for token in ids[: mend.position][-_LONGEST_CHARACTER:]:
        decode(vocabulary.token_bytes.get(token, b""))
    return "".join(decode(vocabulary.token_bytes.get(token, b"")) for token in mend.taken_back)
