"""Message content that comes in parts, of which only text is served."""

from collections.abc import Iterable

from tokenweir.errors import RequestError


def join_texts(texts: Iterable[str]) -> str:
    """Parts are separate passages, so a line break goes between two that would otherwise run together."""
    joined: list[str] = []
    for text in filter(None, texts):
        if joined and not (joined[-1][-1].isspace() or text[0].isspace()):
            joined.append("\n")
        joined.append(text)
    return "".join(joined)


def attachment_note(part_type: str, is_newest: bool, param: str) -> str:
    """Chat pages send the whole history each time, so an old image must not end the conversation."""
    kind = next((kind for kind in ("image", "audio", "video") if kind in part_type), "file")
    if is_newest:
        raise RequestError(f"{kind} input is not served: tokenweir takes only text", param=param)
    return f"[{kind} left out: this model can read only text]"
