"""Events as a response's output items."""

import re
import time
from collections.abc import Mapping
from itertools import count
from typing import Any

from tokenweir.api.blocks import Block, BlockEncoder, named_frame
from tokenweir.api.content import FreeTextStream, free_text
from tokenweir.api.responses.items import Callee, pack_reasoning
from tokenweir.api.wire import Json, new_id, openai_error
from tokenweir.errors import ContextOverflowError, RequestError
from tokenweir.generation.job import Job
from tokenweir.prompt.message_format import parse_object

# For each type of item: its id's prefix, the name of its delta and done events, and its text's field in the latter.
_ITEM_TYPES = {
    "reasoning": ("rs", "reasoning_text", "text"),
    "message": ("msg", "output_text", "text"),
    "function_call": ("fc", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input", "input"),
    "tool_search_call": ("tsc", "", "arguments"),
}
_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{24})i?[0-9]+")


def item_id(response_id: str, item_type: str, place: str) -> str:
    """An item's id holds its response's, so that the item needs no entry of its own in the store."""
    return f"{_ITEM_TYPES.get(item_type, ['item'])[0]}_{response_id.removeprefix('resp_')}{place}"


def response_id_in(item: str) -> str | None:
    found = _ITEM_ID.fullmatch(item)
    return f"resp_{found[1]}" if found else None


class ResponseFrames:
    """The response around the items, and the numbering of its events."""

    def __init__(self, echo: Json) -> None:
        self.id = new_id("resp_")
        self.output: list[Json] = []
        self._head = {"id": self.id, "object": "response", "created_at": int(time.time()), **echo}
        self._numbers = count()

    def event(self, kind: str, **fields: Any) -> bytes:
        return named_frame({"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields})

    def response(self, status: str, **fields: Any) -> Json:
        absent = dict.fromkeys(("error", "incomplete_details", "usage", "completed_at"))
        return {**self._head, "status": status, "output": self.output, **absent, **fields}

    def start(self) -> bytes:
        response = self.response("in_progress")
        return self.event("created", response=response) + self.event("in_progress", response=response)

    def ping(self) -> bytes:
        """A real event, since Codex's idle timer takes no notice of comments. It leaves out what may be long."""
        return self.event("in_progress", response=self.response("in_progress", output=[], tools=[]))

    def fail(self, error: RequestError) -> bytes:
        """The `error` beside the response is what the Python SDK raises with."""
        code = {400: "invalid_prompt", 429: "rate_limit_exceeded"}.get(error.status, "server_error")
        details = {"code": error.code if isinstance(error, ContextOverflowError) else code, "message": str(error)}
        return self.event("failed", response=self.response("failed", error=details, store=False), **openai_error(error))


class ResponsesEncoder(BlockEncoder):
    """The encoder of `/v1/responses`. Its `final` is made once, so that the client gets what was stored."""

    def __init__(self, frames: ResponseFrames, job: Job, callees: Mapping[str, Callee]) -> None:
        super().__init__()
        self.start = frames.start
        self.ping = frames.ping
        self.fail = frames.fail
        self._event = frames.event
        self._frames = frames
        self._job = job
        self._callees = callees
        self._type = ""  # of the open item
        self._place: Json = {}  # how events point at it
        self._free_text = FreeTextStream()
        self._final: Json = {}

    def opened(self, block: Block) -> bytes:
        self._type = {"reasoning": "reasoning", "text": "message"}.get(block.kind, self._callee(block).call_type)
        self._place = {"item_id": item_id(self._frames.id, self._type, str(block.index)), "output_index": block.index}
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
        _, name, field = _ITEM_TYPES[self._type]
        text = block.text
        frames = b""
        if self._type == "custom_tool_call":
            frames = b"" if block.is_cut_off else self._delta(self._free_text.rest(text))
            text = "".join(self._free_text.text) if block.is_cut_off else free_text(text)
        item = self._item(block, text, "incomplete" if block.is_cut_off else "completed")
        self._frames.output.append(item)
        if block.is_cut_off and self._type == "custom_tool_call":  # Codex would run it, and nothing shows it is half
            return frames
        if name and not (block.is_cut_off and block.kind == "call"):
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
        if not self._final:
            ending: Json = {"incomplete_details": {"reason": "max_output_tokens"}}
            if not self.is_cut_off:
                ending = {"completed_at": int(time.time())}
            status = "incomplete" if self.is_cut_off else "completed"
            self._final = self._frames.response(status, usage=self._usage(), **ending)
        return self._final

    def say_not_stored(self) -> None:
        self.final()["store"] = False

    def _usage(self) -> Json:
        counts = self._job.usage
        return {
            "input_tokens": counts.prompt_tokens,
            "input_tokens_details": {"cached_tokens": counts.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": counts.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": counts.reasoning_tokens},
            "total_tokens": counts.prompt_tokens + counts.completion_tokens,
        }

    def _delta(self, text: str) -> bytes:
        name = _ITEM_TYPES[self._type][1]
        return self._event(f"{name}.delta", **self._place, delta=text) if text and name else b""

    def _callee(self, block: Block) -> Callee:
        return self._callees.get(block.name) or Callee(block.name)

    def _item(self, block: Block, text: str, status: str) -> Json:
        item = {"id": self._place["item_id"], "type": self._type, "status": status}
        if block.kind == "reasoning":
            content = [{"type": "reasoning_text", "text": text}] if text else []
            return item | {"summary": [], "content": content, "encrypted_content": pack_reasoning(text)}
        if block.kind == "text":
            return item | {"role": "assistant", "content": [_output_text(text)] if text else []}
        if self._type == "tool_search_call":
            return item | {"call_id": block.call_id, "execution": "client", "arguments": parse_object(text) or {}}
        callee = self._callee(block)
        item |= {"call_id": block.call_id, "name": callee.name, _ITEM_TYPES[self._type][2]: text}
        return item | ({"namespace": callee.namespace} if callee.namespace else {})


def _output_text(text: str) -> Json:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
