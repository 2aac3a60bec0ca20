"""What the clients ask and what the model answers. The same arguments always give the same tokens."""

import json
import random
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from benchmarks.speed.model import END_OF_TURN, NAME, Model

Message = dict[str, Any]

FIRST_WORD = "Okay"
TOOL_NAME = "write_file"
TOOL = {
    "type": "function",
    "function": {
        "name": TOOL_NAME,
        "description": "Write text to a file.",
        "parameters": {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]},
    },
}
QUESTION: Message = {"role": "user", "content": "Write a few notes on weirs, and save them."}

# Besides words: what must be escaped, what spans tokens, and what starts like a marker or like the stop string.
ODD_PIECES = (",", ".", ".\nThe", ' "weir"', " <", " 河川", " 🌊")
ODD_SHARE = 0.1
STOP_STRING = "\nObservation:"
WORD_COUNT = 20_000


@dataclass(frozen=True)
class Reply:
    """The model's tokens, and the message that a gateway must make of them."""

    ids: list[int]
    spellings: list[str]
    reasoning: str
    content: str
    arguments: dict[str, str] | None

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def through_first_word(self) -> int:
        """How many tokens it takes until a client has something to show."""
        return next(count for count, text in enumerate(accumulate(self.spellings), 1) if FIRST_WORD in text)


class Workload:
    def __init__(self, model: Model) -> None:
        self._model = model
        by_id = sorted(model.vocabulary, key=model.vocabulary.__getitem__)
        words = [f" {token[1:]}" for token in by_id if token[0] == "Ġ" and token[1:].isascii() and token[1:].isalpha()]
        self._words = words[:WORD_COUNT]
        # Zipf's law, so that a gateway's caches hit about as often as on real text.
        self._weights = list(accumulate(1 / rank for rank in range(1, len(self._words) + 1)))
        self._odd_sizes = {piece: len(model.encode(piece)) for piece in ODD_PIECES}

    def reply(self, tokens: int, *, call: bool) -> Reply:
        """About `tokens` long, in equal parts: reasoning, text and, with `call`, one string argument."""
        dice, share = random.Random(tokens), tokens // (3 if call else 2)
        reasoning, content = self._prose(dice, share), self._prose(dice, share)
        text = f"<think>\n{reasoning}\n</think>\n\n{content}"
        arguments = {"text": self._prose(dice, share)} if call else None
        if call:
            written = json.dumps({"name": TOOL_NAME, "arguments": arguments}, ensure_ascii=False)
            text += f"\n<tool_call>\n{written}\n</tool_call>"
        ids = self._model.encode(text + END_OF_TURN)
        return Reply(ids, [self._model.spell(token) for token in ids], reasoning, content, arguments)

    def turns(self, tokens: int, count: int, seed: int) -> Iterator[list[Message]]:
        """A conversation of about `tokens`, and then the same again with one more exchange, `count` times in all."""
        dice = random.Random(seed)
        messages = [QUESTION]
        for _ in range(tokens // 1000):
            messages += self._exchange(dice)
        for _ in range(count):
            yield messages
            messages = messages + self._exchange(dice)

    def sent_back(self, reply: Reply, call_id: str, result_tokens: int) -> list[Message]:
        """A reply as an agent returns it, and its call's result."""
        function = {"name": TOOL_NAME, "arguments": json.dumps(reply.arguments)}
        turn = {"role": "assistant", "content": reply.content, "reasoning_content": reply.reasoning}
        turn["tool_calls"] = [{"id": call_id, "type": "function", "function": function}]
        result = self._prose(random.Random(call_id), result_tokens)
        return [turn, {"role": "tool", "tool_call_id": call_id, "content": result}]

    def _exchange(self, dice: random.Random) -> list[Message]:
        """An agent's answer and the next question: 1,000 tokens with their markup, since old reasoning is dropped."""
        call_id = f"call_{dice.getrandbits(64):016x}"
        function = {"name": TOOL_NAME, "arguments": json.dumps({"text": self._prose(dice, 150)}, ensure_ascii=False)}
        call = {"id": call_id, "type": "function", "function": function}
        return [
            {"role": "assistant", "content": "", "reasoning_content": self._prose(dice, 100), "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call_id, "content": self._prose(dice, 440)},
            {"role": "assistant", "content": self._prose(dice, 250)},
            {"role": "user", "content": self._prose(dice, 100)},
        ]

    def _prose(self, dice: random.Random, tokens: int) -> str:
        pieces = [FIRST_WORD]
        for word in dice.choices(self._words, cum_weights=self._weights, k=tokens):
            piece = dice.choice(ODD_PIECES) if dice.random() < ODD_SHARE else word
            tokens -= self._odd_sizes.get(piece, 1)
            if tokens <= 0:
                break
            pieces.append(piece)
        return "".join(pieces)


def chat_request(messages: list[Message], is_strict: bool = False) -> bytes:
    """With a tool and a stop string, so that every parser of a gateway is at work."""
    tool = TOOL | {"function": TOOL["function"] | {"strict": True}} if is_strict else TOOL
    request = {"model": NAME, "messages": messages, "tools": [tool], "stop": [STOP_STRING], "max_tokens": 32_000}
    return json.dumps(request | {"stream": True}, ensure_ascii=False).encode()
