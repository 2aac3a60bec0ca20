"""Reading output that a model has already written, with no model run."""

import re
from collections.abc import Sequence

from tokenweir.decoding.decoder import Decoder
from tokenweir.decoding.format import written
from tokenweir.decoding.start import Start
from tokenweir.generation.codec import Codec
from tokenweir.prompt.conversation import Conversation, Message, Tool


def decoder_for_output(codec: Codec, ids: Sequence[int], tools: Sequence[Tool] | None) -> Decoder:
    """A decoder in the state that the missing prompt most likely left. With `tools` unknown, any name is declared."""
    text = codec.vocabulary.spell(ids)
    if tools is None:
        tools = [{"function": {"name": name}} for name in set(re.findall(r"[\w.-]+", text))]
    start = codec.render(Conversation([Message("user", "?")])).start
    if reasoning := codec.format.reasoning:
        before, closer, _ = text.partition(written(reasoning.close).strip())
        if written(reasoning.open).strip() in before:
            start = Start()
        elif closer and not codec.format.channels:
            start = Start(written(reasoning.open))
    return codec.decoder(start, tools=tools)
