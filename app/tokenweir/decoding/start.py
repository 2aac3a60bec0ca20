"""Where a reply starts. Only the rendered prompt can tell."""

from msgspec import Struct

from tokenweir.decoding.format import Format, spellings


class Start(Struct, frozen=True):
    """The part of the turn that the prompt already holds. The parser reads it first, and reports none of it."""

    markers: str = ""
    prefill: str | None = None  # the client's own text after the markers, which the reply continues

    @classmethod
    def after(cls, prompt: str, format: Format, prefill: str | None = None) -> "Start":
        """`prompt` is the rendered text, up to the prefill if there is one."""
        blocks = [block for block in (format.text, format.reasoning) if block]
        markers = [marker for block in blocks for marker in spellings(block.open)]
        if not format.channels:  # there a closer ends any message, and says nothing of reasoning
            markers += [marker for block in blocks for marker in spellings(block.close)]
        if format.calls:  # some templates write the first half of an opener, and leave the name to the model
            markers += [opener.partition("{")[0] for opener in spellings(format.calls.open)]
        end = prompt.rstrip()
        length = max((len(marker.strip()) for marker in markers if end.endswith(marker.strip())), default=0)
        return cls(prompt[len(end) - length :] if length else "", prefill)
