"""Where a reply starts. Only the rendered prompt can tell."""

from dataclasses import dataclass

from tokenweir.decoding.format import Block, Format, spellings


@dataclass(frozen=True, slots=True)
class Start:
    """The part of the turn that the prompt already holds. The parser reads it first, and reports none of it."""

    markers: str = ""
    prefill: str | None = None  # the client's own text after the markers, which the reply continues

    @classmethod
    def after(cls, prompt: str, format: Format, prefill: str | None = None) -> "Start":
        """`prompt` is the rendered text, up to the prefill if there is one."""
        blocks = [block for block in (format.text, format.reasoning) if block]
        whole = [spelling.strip() for block in blocks for side in _sides(block) for spelling in side]
        # Some templates write the first half of a call's opener, and leave the name to the model.
        halves = [spelling.partition("{")[0].strip() for spelling in spellings(format.calls.open if format.calls else ())]
        end = prompt.rstrip()
        marker = max((marker for marker in whole + halves if end.endswith(marker)), key=len, default="")
        if format.channels and marker in (s.strip() for block in blocks for s in spellings(block.close)):
            marker = ""  # there it ends the user's message, and says nothing of reasoning
        return cls(prompt[len(end) - len(marker) :] if marker else "", prefill)


def _sides(block: Block) -> tuple[tuple[str, ...], tuple[str, ...]]:
    return spellings(block.open), spellings(block.close)
