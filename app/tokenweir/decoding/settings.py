"""What a caller can ask of the decoder."""

from collections.abc import Mapping
from typing import Literal

from msgspec import Struct


class Stop(Struct, frozen=True):
    """A string or a token id that ends the reply. A visible one stays in the text."""

    match: str | int
    visible: bool = False


class DecoderSettings(Struct, frozen=True):
    skip_special_tokens: bool = True
    special_replacements: Mapping[str, str] = {}  # a token's spelling, and what to show
    metaspace_escape: tuple[str, str] | None = None
    calls_in_reasoning: bool = True
    stop_scope: Literal["content", "all"] = "content"
