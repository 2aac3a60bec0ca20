"""Each marker of each built-in format's replies is dropped, doubled and swapped, one at a time.

The result may be the right call, a malformed one, or text. It is never a complete call with a wrong value, and nothing
that the model said is lost.
"""

import random
import re

import pytest

from tests.formats.reading import reader
from tests.formats.test_slips import MEANT, OUTPUTS, TOOLS
from tokenweir.decoding.writing import write_calls

SECOND = ("get_tides", {"days": 71, "city": "Tromso"})
MARKER = re.compile(r"<[^<>]+>|\[/?[A-Z_ ]+\]|>>>|```")


def replies(format):
    prose, call = OUTPUTS[format]
    yield prose
    if call:
        yield prose + call
        yield write_calls(reader(format).format.calls, [MEANT, SECOND])


def slipped(reply, seeded):
    """Each reply with one slip, and where that slip starts and ends."""
    markers = list(MARKER.finditer(reply))
    for marker, following in zip(markers, [*markers[1:], None], strict=False):
        before, after = reply[: marker.start()], reply[marker.end() :]
        yield before + after, *marker.span()
        yield before + marker[0] * 2 + after, *marker.span()
        for other in seeded.sample(markers, min(3, len(markers))):
            if not is_another_key(marker[0], other[0]):
                yield before + other[0] + after, *marker.span()
        if following:
            between = reply[marker.end() : following.start()]
            yield (
                before + following[0] + between + marker[0] + reply[following.end() :],
                marker.start(),
                following.end(),
            )


def is_another_key(marker, other):
    """To write another argument's name is no slip of a marker."""
    return all("city" in tag or "days" in tag for tag in (marker, other))


def faults(format, has_tokens):
    seeded = random.Random(format)
    for reply in replies(format):
        for output, start, end in slipped(reply, seeded):
            result = reader(format, has_tokens).read(output, tools=TOOLS)
            for name, arguments in result.calls:
                # Arguments that are not JSON stay a string, and a name that is no tool's cannot be run.
                if name == "get_tides" and not isinstance(arguments, str) and arguments not in (MEANT[1], SECOND[1]):
                    yield f"a wrong value: {output!r} gives {arguments}"
            for word in ("Hm.", "So.", "Bergen", "Tromso"):
                if word in reply and word not in repr(result):
                    yield f"{word} is lost: {output!r} gives {result}"
            # With no closer, nothing tells where the reasoning ends, unless the answer has a header of tokens.
            has_header = has_tokens and reader(format).format.channels
            ends_reasoning = 0 <= reply.find("Hm.") < end and start < reply.find("So.") and not has_header
            if "So." in reply and "So." not in result.text and not ends_reasoning:
                yield f"the answer is not text: {output!r} gives {result}"


@pytest.mark.parametrize("has_tokens", [True, False])
@pytest.mark.parametrize("format", OUTPUTS)
def test_a_slipped_marker_gives_no_wrong_value_and_loses_nothing(format, has_tokens):
    assert list(faults(format, has_tokens)) == []
