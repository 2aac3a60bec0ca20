"""Events as Anthropic's content blocks."""

from tokenweir.api.anthropic.request import MessagesRequest
from tokenweir.api.blocks import Block, BlockEncoder, named_frame
from tokenweir.api.errors import anthropic_error
from tokenweir.api.wire import Json, new_id
from tokenweir.decoding.events import ToolCall
from tokenweir.errors import RequestError
from tokenweir.generation.job import Job
from tokenweir.generation.results import Result, Usage
from tokenweir.prompt.message_format import arguments_object

SIGNATURE = "dG9rZW53ZWly"  # clients drop a thinking block that has none; this one proves nothing and is never checked
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesEncoder(BlockEncoder):
    """The encoder of `/v1/messages`."""

    def __init__(self, request: MessagesRequest, job: Job) -> None:
        super().__init__(shows_reasoning=_is_thinking_on(job))
        self.id = new_id("msg_")
        self._head = {"id": self.id, "type": "message", "role": "assistant", "model": job.model.name}

    def start(self, usage: Usage) -> bytes:
        counts = {"input_tokens": usage.prompt_tokens, "output_tokens": 0}
        message: Json = {**self._head, "content": [], "stop_reason": None, "stop_sequence": None, "usage": counts}
        return named_frame({"type": "message_start", "message": message})

    def opened(self, block: Block) -> bytes:
        content = _content(block)
        if block.kind == "reasoning":
            content["signature"] = ""
        return named_frame({"type": "content_block_start", "index": block.index, "content_block": content})

    def grown(self, block: Block, text: str) -> bytes:
        kind, field = _DELTAS[block.kind]
        return _delta(block, {"type": kind, field: text})

    def closed(self, block: Block) -> bytes:
        frames = b""
        if block.kind == "reasoning":
            frames = _delta(block, {"type": "signature_delta", "signature": SIGNATURE})
        return frames + named_frame({"type": "content_block_stop", "index": block.index})

    def ping(self) -> bytes:
        return named_frame({"type": "ping"})

    def closing(self, result: Result) -> Json:
        return {"type": "message_delta", "delta": self._ending(), "usage": _usage(result.usage)}

    def end(self, closing: Json) -> bytes:
        return named_frame(closing) + named_frame({"type": "message_stop"})

    def fail(self, error: RequestError) -> bytes:
        return named_frame(anthropic_error(error))

    def final(self, result: Result) -> Json:
        content = list(map(_content, self.blocks))
        return {**self._head, "content": content, **self._ending(), "usage": _usage(result.usage)}

    def _ending(self) -> Json:
        if self.is_cut_off or self.outcome is None:
            return {"stop_reason": "max_tokens", "stop_sequence": None}
        if self.outcome.finish_reason == "tool_calls":
            return {"stop_reason": "tool_use", "stop_sequence": None}
        if self.outcome.stop_reason is None:
            return {"stop_reason": "end_turn", "stop_sequence": None}
        return {"stop_reason": "stop_sequence", "stop_sequence": self.outcome.stop_reason}


def _is_thinking_on(job: Job) -> bool:
    """Some models think whatever they are told. A client that has not asked for it takes the first block for text."""
    conversation = job.request.conversation
    assert conversation
    if conversation.effort is None:  # one of the template's own switches was set instead
        switches = {**job.model.config.chat_template_kwargs, **conversation.template_kwargs}
        return all(switches.get(name) is not False for name in ("enable_thinking", "thinking"))
    return conversation.effort != "none"


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,  # here the two add up to the prompt
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }


def _content(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": SIGNATURE}
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    arguments = arguments_object(ToolCall(block.call_id, block.name, block.text))
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}


def _delta(block: Block, delta: Json) -> bytes:
    return named_frame({"type": "content_block_delta", "index": block.index, "delta": delta})
