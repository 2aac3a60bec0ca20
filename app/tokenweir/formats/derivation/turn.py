"""The markers around reasoning and text, from what the samples hold beside the probe's own words."""

from collections.abc import Iterable

from tokenweir.decoding.format import Delimiters, Format, Spellings, spellings, written
from tokenweir.formats import probes
from tokenweir.formats.probes import ANSWER, THOUGHT
from tokenweir.formats.samples import Samples
from tokenweir.formats.seams import first_mark, last_mark, leading_space, marks, trailing_space


def derive_turn(samples: Samples, hinted_reasoning: Delimiters | None) -> Format:
    """A format without calls. `hinted_reasoning` serves if the template renders none."""
    boundary = _message_boundary(samples)
    reasoning = _reasoning(samples, boundary) or hinted_reasoning
    text = _text(samples, reasoning, boundary)
    return Format("derived", reasoning, text, channels=bool(boundary))


def without_blocks(output: str, reasoning: Delimiters | None, text: Delimiters | None = None) -> str:
    """The output after any reasoning and empty text: templates write these blocks even where a probe has neither."""
    if reasoning and output.lstrip().startswith((written(reasoning.open).strip(), THOUGHT)):
        output = output[max(output.find(written(reasoning.close).strip()), 0) :]
    blocks = filter(None, (reasoning, text))
    markers = [marker for block in blocks for marker in (*spellings(block.open), *spellings(block.close))]
    for marker in sorted(filter(str.strip, markers), key=len, reverse=True):
        if output.lstrip().startswith(marker.strip()):
            rest = output.lstrip().removeprefix(marker.strip()).removeprefix(trailing_space(marker))
            return without_blocks(rest, reasoning, text)
    return output


def opener_in_prompt(samples: Samples) -> str:
    """What the prompt holds of the first message's opener, if every later message starts with the same."""
    boundary = _message_boundary(samples)
    is_closer = samples.output(probes.TEXT).rstrip().endswith(boundary)
    return boundary if len(marks(boundary)) == 1 and not is_closer else ""


def _message_boundary(samples: Samples) -> str:
    """If the turn is a series of messages, each headed as the prompt heads the first: what lies between two."""
    for probe in (probes.REASONING_THEN_TEXT, probes.REASONING_THEN_CALL, probes.TEXT_THEN_CALL):
        if sample := samples.by_probe.get(probe):
            before, _, after = sample.output.partition(probe.landmarks[0])
            header = last_mark(sample.prompt).strip()
            closer, found, _ = after.partition(probe.landmarks[1])[0].partition(header or "\0")
            if found and (before.strip() or not probe.reasoning):  # or the prompt ends with an opener, not a header
                return closer + header
    return ""


def _reasoning(samples: Samples, boundary: str) -> Delimiters | None:
    for probe in (probes.REASONING_THEN_TEXT, probes.REASONING_THEN_CALL):
        if sample := samples.by_probe.get(probe):
            before, _, after = sample.output.partition(THOUGHT)
            between = after.partition(probe.landmarks[1])[0]
            opener = before if before.strip() else last_mark(sample.prompt) + before
            if opener.strip() and between.strip():
                return Delimiters(
                    opener, _message_closers(boundary) or _less_call_padding(first_mark(between), samples)
                )
    return None


def _less_call_padding(closer: str, samples: Samples) -> str:
    """Whitespace that a call brings with it is not written a second time at the end of reasoning."""
    padding = leading_space(samples.output(probes.CALL))
    return closer if closer + padding in samples.output(probes.REASONING_THEN_CALL) else closer.removesuffix(padding)


def _text(samples: Samples, reasoning: Delimiters | None, boundary: str) -> Delimiters | None:
    openers = []
    for probe in (probes.REASONING_THEN_TEXT, probes.TEXT, probes.TEXT_THEN_CALL):
        before = samples.output(probe).partition(ANSWER)[0]
        if (opener := without_blocks(before, reasoning)).strip():
            openers.append(opener_in_prompt(samples) + opener.lstrip("\n"))
    # Each mark after the text is a closer of its own, since calls may come between them.
    closers = [*spellings(_message_closers(boundary)), *_padded_marks(samples.output(probes.TEXT).partition(ANSWER)[2])]
    block = Delimiters(_distinct(openers), _distinct(closers))
    return block if block != Delimiters() else None


def _message_closers(boundary: str) -> Spellings:
    """The last message of a turn has no header after it."""
    return (boundary, first_mark(boundary).rstrip()) if len(marks(boundary)) > 1 else ""


def _padded_marks(text: str) -> list[str]:
    padded = []
    for mark in marks(text):
        padding, _, text = text.partition(mark)
        padded.append(padding + mark)
    return padded


def _distinct(markers: Iterable[str]) -> Spellings:
    firsts: dict[str, str] = {}
    for marker in filter(str.strip, markers):
        firsts.setdefault(marker.strip(), marker)
    distinct = tuple(firsts.values())
    return distinct if len(distinct) > 1 else "".join(distinct)
