"""Events as Anthropic's content blocks."""

from tokenweir.api.blocks import Block, BlockEncoder, named_frame
from tokenweir.api.wire import Json, anthropic_error, new_id
from tokenweir.decoding.events import ToolCall
from tokenweir.errors import RequestError
from tokenweir.generation.job import Job
from tokenweir.prompt.message_format import arguments_object

SIGNATURE = "dG9rZW53ZWly"  # clients drop a thinking block that has none; this one proves nothing and is never checked
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesEncoder(BlockEncoder):
    """The encoder of `/v1/messages`."""

    def __init__(self, job: Job) -> None:
        super().__init__()
        self._job = job
        self._head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": job.model.name}

    def start(self) -> bytes:
        usage = {"input_tokens": self._job.prompt_tokens, "output_tokens": 0}
        message: Json = {**self._head, "content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return named_frame({"type": "message_start", "message": message})

    def opened(self, block: Block) -> bytes:
        content = _content(block) | ({"signature": ""} if block.kind == "reasoning" else {})
        return named_frame({"type": "content_block_start", "index": block.index, "content_block": content})

    def grown(self, block: Block, text: str) -> bytes:
        kind, field = _DELTAS[block.kind]
        return _delta(block, {"type": kind, field: text})

    def closed(self, block: Block) -> bytes:
        signature = {"type": "signature_delta", "signature": SIGNATURE}
        frames = _delta(block, signature) if block.kind == "reasoning" else b""
        return frames + named_frame({"type": "content_block_stop", "index": block.index})

    def ping(self) -> bytes:
        return named_frame({"type": "ping"})

    def end(self) -> bytes:
        last_delta = named_frame({"type": "message_delta", "delta": self._ending(), "usage": self._usage()})
        return last_delta + named_frame({"type": "message_stop"})

    def fail(self, error: RequestError) -> bytes:
        return named_frame(anthropic_error(error))

    def final(self) -> Json:
        return {**self._head, "content": list(map(_content, self.blocks)), **self._ending(), "usage": self._usage()}

    def _ending(self) -> Json:
        if self.is_cut_off or self.outcome is None:
            return {"stop_reason": "max_tokens", "stop_sequence": None}
        if self.outcome.finish_reason == "tool_calls":
            return {"stop_reason": "tool_use", "stop_sequence": None}
        stop = self.outcome.stop_reason
        return {"stop_reason": "end_turn" if stop is None else "stop_sequence", "stop_sequence": stop}

    def _usage(self) -> Json:
        usage = self._job.usage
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
