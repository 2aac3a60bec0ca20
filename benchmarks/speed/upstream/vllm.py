"""vLLM's `/v1/completions` with `return_token_ids`."""

from typing import Any

import msgspec

from benchmarks.speed.model import NAME
from benchmarks.speed.upstream.http import HttpWire, event
from benchmarks.speed.workload import Reply

HEAD = {"id": "cmpl-0123456789abcdef", "object": "text_completion", "created": 1_700_000_000, "model": NAME}
CHOICE = {"index": 0, "text": "", "logprobs": None, "finish_reason": None, "stop_reason": None, "token_ids": []}


class _Request(msgspec.Struct):
    prompt: msgspec.Raw = msgspec.field(default_factory=lambda: msgspec.Raw(b"[]"))


class Vllm(HttpWire):
    owner = "vllm"
    route = "/v1/completions"

    def opening(self, request: bytes) -> bytes:
        """vLLM echoes the prompt, and a gateway has to read past it."""
        return _choice(prompt_token_ids=msgspec.json.decode(request, type=_Request).prompt)

    def events(self, reply: Reply, start: int, stop: int) -> bytes:
        events = [
            _choice(
                text=reply.spellings[at],
                token_ids=[reply.ids[at]],
                finish_reason="stop" if at + 1 == len(reply) else None,
            )
            for at in range(start, stop)
        ]
        if stop == len(reply):
            usage = {"prompt_tokens": 0, "completion_tokens": stop, "total_tokens": stop}
            events.append(event(HEAD | {"choices": [], "usage": usage}))
        return b"".join(events)


def _choice(**fields: Any) -> bytes:
    return event(HEAD | {"choices": [CHOICE | fields]})
