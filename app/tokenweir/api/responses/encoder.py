"""Events as a response's output items."""

import time
from collections.abc import Mapping
from itertools import count
from typing import Any

from tokenweir.api.blocks import Block, BlockEncoder, named_frame
from tokenweir.api.responses.items import pack_reasoning
from tokenweir.api.responses.tools import Callee, FreeTextStream, free_text
from tokenweir.api.wire import Json, new_id, openai_error
from tokenweir.errors import ContextOverflowError, RequestError
from tokenweir.generation.job import Job

# For each type of item: its id's prefix, the name of its delta and done events, and its text's field in the latter.
_ITEM_TYPES = {
    "reasoning": ("rs_", "reasoning_text", "text"),
    "message": ("msg_", "output_text", "text"),
    "function_call": ("fc_", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc_", "custom_tool_call_input", "input"),
}


class ResponseFrames:
    """The response around the items, and the numbering of its events."""

    def __init__(self, echo: Json) -> None:
        self.output: list[Json] = []
        self._head = {"id": new_id("resp_"), "object": "response", "created_at": int(time.time()), **echo}
        self._numbers = count()

    def event(self, kind: str, **fields: Any) -> bytes:
        return named_frame({"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields})

    def response(self, status: str, **fields: Any) -> Json:
        absent = dict.fromkeys(("error", "incomplete_details", "usage"))
        return {**self._head, "status": status, "output": self.output, **absent, **fields}

    def start(self) -> bytes:
        return self.event("created", response=self.response("in_progress")) + self.ping()

    def ping(self) -> bytes:
        """A real event, since Codex's idle timer takes no notice of comments."""
        return self.event("in_progress", response=self.response("in_progress", output=[]))

    def fail(self, error: RequestError) -> bytes:
        """The `error` beside the response is what the Python SDK raises with."""
        code = {400: "invalid_prompt", 429: "rate_limit_exceeded"}.get(error.status, "server_error")
        details = {"code": error.code if isinstance(error, ContextOverflowError) else code, "message": str(error)}
        return self.event("failed", response=self.response("failed", error=details), **openai_error(error))


class ResponsesEncoder(BlockEncoder):
    def __init__(self, frames: ResponseFrames, job: Job, callees: Mapping[str, Callee]) -> None:
        super().__init__()
        self.start, self.ping, self.fail, self._event = frames.start, frames.ping, frames.fail, frames.event
        self._frames, self._job, self._callees = frames, job, callees
        self._type = ""  # of the open item
        self._place: Json = {}  # how events point at it
        self._free_text = FreeTextStream()

    def opened(self, block: Block) -> bytes:
        call_type = "custom_tool_call" if self._callee(block).takes_free_text else "function_call"
        self._type = {"reasoning": "reasoning", "text": "message"}.get(block.kind, call_type)
        self._place = {"item_id": new_id(_ITEM_TYPES[self._type][0]), "output_index": block.index}
        self._free_text = FreeTextStream()
        frames = self._event("output_item.added", output_index=block.index, item=self._item(block, "", "in_progress"))
        if block.kind != "call":
            self._place["content_index"] = 0
        if block.kind == "text":
            frames += self._event("content_part.added", **self._place, part=_output_text(""))
            self._place["logprobs"] = []
        return frames

    def grown(self, block: Block, text: str) -> bytes:
        delta = self._free_text.feed(text) if self._type == "custom_tool_call" else text
        return self._delta(delta)

    def closed(self, block: Block) -> bytes:
        (_, name, field), text, frames = _ITEM_TYPES[self._type], block.text, b""
        if self._type == "custom_tool_call":
            streamed = "".join(self._free_text.text)
            text = streamed if block.is_cut_off else free_text(text)
            frames = self._delta(text.removeprefix(streamed)) if text.startswith(streamed) else b""
        item = self._item(block, text, "incomplete" if block.is_cut_off else "completed")
        self._frames.output.append(item)
        if block.is_cut_off and self._type == "custom_tool_call":  # Codex would run it, and nothing shows it is half
            return frames
        if not (block.is_cut_off and block.kind == "call"):
            named = {"name": item["name"]} if self._type == "function_call" else {}
            frames += self._event(f"{name}.done", **self._place, **named, **{field: text})
        if block.kind == "text":
            del self._place["logprobs"]
            frames += self._event("content_part.done", **self._place, part=_output_text(text))
        return frames + self._event("output_item.done", output_index=block.index, item=item)

    def end(self) -> bytes:
        response = self.final()
        return self._event(response["status"], response=response)

    def final(self) -> Json:
        counts = self._job.usage
        usage = {
            "input_tokens": counts.prompt_tokens,
            "input_tokens_details": {"cached_tokens": counts.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": counts.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": counts.reasoning_tokens},
            "total_tokens": counts.prompt_tokens + counts.completion_tokens,
        }
        if self.is_cut_off:
            return self._frames.response("incomplete", usage=usage, incomplete_details={"reason": "max_output_tokens"})
        return self._frames.response("completed", usage=usage)

    def _delta(self, text: str) -> bytes:
        return self._event(f"{_ITEM_TYPES[self._type][1]}.delta", **self._place, delta=text) if text else b""

    def _callee(self, block: Block) -> Callee:
        return self._callees.get(block.name) or Callee(block.name)

    def _item(self, block: Block, text: str, status: str) -> Json:
        item = {"id": self._place["item_id"], "type": self._type, "status": status}
        if block.kind == "reasoning":
            content = [{"type": "reasoning_text", "text": text}] if text else []
            return item | {
                "summary": [],
                "content": content,
                "encrypted_content": pack_reasoning(text) if text else None,
            }
        if block.kind == "text":
            return item | {"role": "assistant", "content": [_output_text(text)] if text else []}
        callee = self._callee(block)
        item |= {"call_id": block.call_id, "name": callee.name, _ITEM_TYPES[self._type][2]: text}
        return item | ({"namespace": callee.namespace} if callee.namespace else {})


def _output_text(text: str) -> Json:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
