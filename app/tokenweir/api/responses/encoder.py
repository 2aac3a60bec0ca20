"""Events as a response's output items."""

import time
from itertools import count
from typing import Any

from tokenweir.api.blocks import Block, BlockEncoder, named_frame
from tokenweir.api.content import FreeTextStream, free_text
from tokenweir.api.errors import openai_error
from tokenweir.api.responses.items import pack
from tokenweir.api.responses.request import CompactRequest, ResponsesRequest
from tokenweir.api.responses.tools import Callee, call_fields
from tokenweir.api.wire import Encoder, Json, new_id, to_json
from tokenweir.decoding.events import Text
from tokenweir.errors import ContextOverflowError, RequestError, UpstreamError
from tokenweir.generation.job import TOKENS_IF_CONTEXT_UNKNOWN, Job
from tokenweir.generation.results import Result, Step, Usage
from tokenweir.prompt.message_format import parse_object
from tokenweir.upstream.sampling import Sampling

# For each type of item: its id's prefix, the name of its delta and done events, and its text's field in the latter.
_ITEM_TYPES = {
    "reasoning": ("rs", "reasoning_text", "text"),
    "message": ("msg", "output_text", "text"),
    "function_call": ("fc", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input", "input"),
    "tool_search_call": ("tsc", "", "arguments"),
    "shell_call": ("sh", "", ""),
    "local_shell_call": ("lsh", "", ""),
    "apply_patch_call": ("apc", "", ""),
    "compaction": ("cmp", "", ""),
}
# These have no events for a part of a call, and no valid form for one, so the item is sent when it is whole.
_SENT_WHOLE = ("shell_call", "local_shell_call", "apply_patch_call")
_NO_SUMMARY = "the model wrote no summary, so nothing was compacted"


def item_id(response_id: str, item_type: str, place: str) -> str:
    """An item's id holds its response's, so that the item needs no entry of its own in the store."""
    return f"{_ITEM_TYPES.get(item_type, ['item'])[0]}_{response_id.removeprefix('resp_')}{place}"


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
        details: Json = {"code": code, "message": str(error)}
        if isinstance(error, ContextOverflowError):
            details["code"] = error.code
        return self.event("failed", response=self.response("failed", error=details, store=False), **openai_error(error))


def overflow_as_stream(request: ResponsesRequest, error: RequestError) -> bytes | None:
    """Codex compacts its history only on this event. To it, a 400 is just an invalid request."""
    if not (request.stream and isinstance(error, ContextOverflowError)):
        return None
    frames = ResponseFrames(request.echo(request.model or "", Sampling(request.sampling())))
    return frames.start() + frames.fail(error)


class ResponsesEncoder(BlockEncoder):
    """The encoder of `/v1/responses`."""

    def __init__(self, request: ResponsesRequest, job: Job) -> None:
        super().__init__()
        self._frames = frames = ResponseFrames(request.echo(job.model.name, job.sampling))
        self.id = frames.id
        self._event = frames.event
        self._callees = request.callees
        self._wants_summary = request.reasoning.wants_summary
        self._is_prewarm = request.prompt_cache_options.prewarm
        self._events = ""  # the name of the open item's delta and done events
        self._type = ""  # of the open item
        self._place: Json = {}  # how events point at it
        self._free_text = FreeTextStream()

    def ping(self) -> bytes:
        return self._frames.ping()

    def fail(self, error: RequestError) -> bytes:
        return self._frames.fail(error)

    def start(self, usage: Usage) -> bytes:
        return self._frames.start()

    def opened(self, block: Block) -> bytes:
        self._type = {"reasoning": "reasoning", "text": "message"}.get(block.kind, self._callee(block).call_type)
        self._place = {"item_id": item_id(self._frames.id, self._type, str(block.index)), "output_index": block.index}
        self._free_text = FreeTextStream()
        self._events = _ITEM_TYPES[self._type][1]
        if self._type in _SENT_WHOLE:
            return b""
        frames = self._added(block, "")
        if block.kind == "reasoning" and self._wants_summary:  # such clients show nothing else of it
            self._events = "reasoning_summary_text"
            self._place["summary_index"] = 0
            frames += self._event("reasoning_summary_part.added", **self._place, part=_summary_text(""))
        elif block.kind != "call":
            self._place["content_index"] = 0
        if block.kind == "text":
            frames += self._event("content_part.added", **self._place, part=_output_text(""))
            self._place["logprobs"] = []
        return frames

    def grown(self, block: Block, text: str) -> bytes:
        if self._type == "custom_tool_call":
            text = self._free_text.feed(text)
        return self._delta(text)

    def closed(self, block: Block) -> bytes:
        name = self._events
        field = _ITEM_TYPES[self._type][2]
        text = block.text
        frames = b""
        status = "completed"
        if block.is_cut_off:
            status = "incomplete"
        if self._type in _SENT_WHOLE and block.is_cut_off:
            return b""
        if self._type in _SENT_WHOLE:
            frames = self._added(block, text)
        elif self._type == "custom_tool_call" and block.is_cut_off:
            text = "".join(self._free_text.text)
        elif self._type == "custom_tool_call":
            frames = self._delta(self._free_text.rest(text))
            text = free_text(text)
        item = self._item(block, text, status)
        self._frames.output.append(item)
        if block.is_cut_off and self._type == "custom_tool_call":  # Codex would run it, and nothing shows it is half
            return frames
        if name and not (block.is_cut_off and block.kind == "call"):
            done = {field: text}
            if self._type == "function_call":
                done["name"] = item["name"]
            frames += self._event(f"{name}.done", **self._place, **done)
        if "summary_index" in self._place:
            frames += self._event("reasoning_summary_part.done", **self._place, part=_summary_text(text))
        if block.kind == "text":
            del self._place["logprobs"]
            frames += self._event("content_part.done", **self._place, part=_output_text(text))
        return frames + self._event("output_item.done", output_index=block.index, item=item)

    def closing(self, result: Result) -> Json:
        return self.final(result)

    def end(self, closing: Json) -> bytes:
        return self._event(closing["status"], response=closing)

    def final(self, result: Result) -> Json:
        usage = _usage(result.usage)
        if self.is_cut_off and not self._is_prewarm:
            return self._frames.response("incomplete", usage=usage, incomplete_details={"reason": "max_output_tokens"})
        return self._frames.response("completed", usage=usage, completed_at=int(time.time()))

    def _added(self, block: Block, text: str) -> bytes:
        return self._event("output_item.added", output_index=block.index, item=self._item(block, text, "in_progress"))

    def _delta(self, text: str) -> bytes:
        if not (text and self._events):
            return b""
        return self._event(f"{self._events}.delta", **self._place, delta=text)

    def _callee(self, block: Block) -> Callee:
        return self._callees.get(block.name) or Callee(block.name)

    def _item(self, block: Block, text: str, status: str) -> Json:
        item: Json = {"id": self._place["item_id"], "type": self._type, "status": status}
        if block.kind == "reasoning":
            item |= {"summary": [], "content": [], "encrypted_content": pack(text)}
            if text:
                item["content"] = [{"type": "reasoning_text", "text": text}]
            if text and self._wants_summary:
                item["summary"] = [_summary_text(text)]
        elif block.kind == "text":
            item |= {"role": "assistant", "content": []}
            if text:
                item["content"] = [_output_text(text)]
        elif self._type == "tool_search_call":
            item |= {"call_id": block.call_id, "execution": "client", "arguments": parse_object(text) or {}}
        elif self._type in _SENT_WHOLE:
            item |= {"call_id": block.call_id, **call_fields(self._type, text)}
        else:
            callee = self._callee(block)
            item |= {"call_id": block.call_id, "name": callee.name, _ITEM_TYPES[self._type][2]: text}
            if callee.namespace:
                item["namespace"] = callee.namespace
        return item


class CompactionEncoder(Encoder):
    """The encoder of a summary. All of the reply's text becomes one `compaction` item, so nothing streams."""

    def __init__(self, request: ResponsesRequest, job: Job) -> None:
        self._request = request
        self._context = job.pool.context_length or TOKENS_IF_CONTEXT_UNKNOWN
        self._frames = ResponseFrames(request.echo(job.model.name, job.sampling))
        self.id = self._frames.id
        self._texts: list[str] = []

    def start(self, usage: Usage) -> bytes:
        return self._frames.start()

    def step(self, step: Step) -> bytes:
        self._texts += [event.text for event in step.events if isinstance(event, Text)]
        return b""

    def ping(self) -> bytes:
        return self._frames.ping()

    def fail(self, error: RequestError) -> bytes:
        return self._frames.fail(error)

    def closing(self, result: Result) -> Json:
        """A summary that the token limit has cut is still used, since the client has no other way to go on."""
        summary = "".join(self._texts).strip()
        if not summary:  # the client would put it in place of its history
            return self._frames.response("failed", error={"code": "server_error", "message": _NO_SUMMARY})
        item = {"id": item_id(self._frames.id, "compaction", "0"), "type": "compaction"}
        output = [item | {"encrypted_content": pack(summary)}]
        usage = _usage(result.usage)
        return self._frames.response("completed", output=output, usage=usage, completed_at=int(time.time()))

    def end(self, closing: Json) -> bytes:
        if closing["error"]:
            return self.fail(UpstreamError(_NO_SUMMARY))
        (item,) = closing["output"]
        frames = self._frames.event("output_item.added", output_index=0, item=item)
        frames += self._frames.event("output_item.done", output_index=0, item=item)
        return frames + self._frames.event("completed", response=closing)

    def whole(self, replies: list[Step], result: Result) -> Json:
        self.step(replies[0])
        response = self.closing(result)
        if response["error"]:
            raise UpstreamError(_NO_SUMMARY)
        if not isinstance(self._request, CompactRequest):
            return response
        kept = _kept_messages(self._request.whole_input, characters=self._context // 2)  # about an eighth of it
        head = {name: response[name] for name in ("id", "created_at", "usage")}
        return {**head, "object": "response.compaction", "output": [*kept, *response["output"]]}


def responses_encoder(request: ResponsesRequest, job: Job) -> Encoder:
    if request.is_compaction:
        return CompactionEncoder(request, job)
    return ResponsesEncoder(request, job)


def _kept_messages(items: list[Json], characters: int) -> list[Json]:
    """What stays word for word beside a summary: the instructions, and the newest of the user's messages that fit."""
    kept = []
    for item in reversed(items):
        if item.get("type") in ("additional_tools", "configuration_update"):
            kept.append(item)
        if item.get("type") not in (None, "message") or item.get("role") not in ("system", "developer", "user"):
            continue
        content = item.get("content") or []
        if isinstance(content, str):
            content = [{"type": "input_text", "text": content}]
        if item["role"] == "user":
            size = len(to_json(content))
            if size > characters:
                continue
            characters -= size
        message = {"id": item.get("id") or new_id("msg_"), "type": "message", "status": "completed"}
        kept.append(message | {"role": item["role"], "content": content})
    return kept[::-1]


def _summary_text(text: str) -> Json:
    return {"type": "summary_text", "text": text}


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }


def _output_text(text: str) -> Json:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
