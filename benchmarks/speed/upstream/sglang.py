"""SGLang's `/generate`. By default each event repeats the whole reply so far; a server flag makes them deltas."""

from typing import Any

from benchmarks.speed.model import CONTEXT_LENGTH, Model
from benchmarks.speed.upstream.http import HttpWire, event
from benchmarks.speed.workload import Reply


class Sglang(HttpWire):
    owner = "sglang"
    route = "/generate"

    def __init__(self, *, cumulative: bool) -> None:
        self._cumulative = cumulative

    def pages(self, model: Model) -> dict[str, Any]:
        return super().pages(model) | {
            "/ready": {},
            "/model_info": {"model_path": str(model.folder), "tokenizer_path": str(model.folder)},
            "/server_info": {"version": "1.0.1", "max_req_input_len": CONTEXT_LENGTH},
        }

    def opening(self, request: bytes) -> bytes:
        return b""

    def events(self, reply: Reply, start: int, stop: int) -> bytes:
        if self._cumulative:
            return _event(reply, 0, stop)  # of several that are due at once, the last says it all
        return b"".join(_event(reply, at, at + 1) for at in range(start, stop))


def _event(reply: Reply, start: int, stop: int) -> bytes:
    meta_info = {
        "id": "0123456789abcdef0123456789abcdef",
        "finish_reason": {"type": "stop", "matched": reply.ids[-1]} if stop == len(reply) else None,
        "prompt_tokens": 0,
        "completion_tokens": stop,
        "cached_tokens": 0,
    }
    text = "".join(reply.spellings[start:stop])
    return event({"text": text, "output_ids": reply.ids[start:stop], "meta_info": meta_info})
