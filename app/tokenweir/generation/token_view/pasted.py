"""The view of output that a model has already written."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from tokenweir.decoding.events import FinishReason, Turn, fold
from tokenweir.errors import RequestError
from tokenweir.generation.codec import Codec
from tokenweir.generation.replay import decoder_for_output
from tokenweir.generation.token_view.output import OutputView
from tokenweir.generation.token_view.tokens import Token
from tokenweir.prompt.conversation import Tool

_ID_LIST = re.compile(r"\s*+\[?\s*+\d{1,10}(?:[\s,]++\d{1,10})*+[\s,]*+\]?\s*+")


@dataclass(frozen=True, slots=True)
class Reading:
    turn: Turn
    finish_reason: FinishReason | None
    tokens: list[Token]


def output_ids(codec: Codec, output: str, is_ids: bool | None) -> list[int]:
    """Unless `is_ids` says which it is, a list of numbers is ids, and anything else is text."""
    looks_like_ids = _ID_LIST.fullmatch(output) is not None
    if is_ids and not looks_like_ids:
        raise RequestError("the output is not a list of ids, such as [1, 2, 3] or 1 2 3")
    if is_ids or (is_ids is None and looks_like_ids and not output.strip().isdecimal()):
        return [int(number) for number in re.findall(r"\d+", output)]
    return codec.vocabulary.encoder.encode(output)


def read_output(codec: Codec, ids: Sequence[int], tools: Sequence[Tool] | None) -> Reading:
    view = OutputView(decoder_for_output(codec, ids, tools), codec.vocabulary)
    turn = fold(view.feed(ids) + view.finish())
    _, tokens = view.take_changes()
    return Reading(turn, view.decoder.finish_reason, tokens)
