"""The frame that chat and text completions share: ids, choices, finish reasons and usage."""

import time
from abc import abstractmethod
from typing import ClassVar

from tokenweir.api.errors import openai_error
from tokenweir.api.sampling import SamplingRequest
from tokenweir.api.wire import COMMENT_PING, Encoder, Json, data_frame, new_id, to_json
from tokenweir.errors import RequestError
from tokenweir.generation.job import Job
from tokenweir.generation.results import Result, Step, Usage

DONE = b"data: [DONE]\n\n"


class ChoiceEncoder(Encoder):
    """An encoder for the APIs whose replies are choices."""

    id_prefix: ClassVar[str]
    chunk_object: ClassVar[str]
    whole_object: ClassVar[str]

    def __init__(self, request: SamplingRequest, job: Job) -> None:
        self.job = job
        self._options = request.stream_options
        self._returns_ids = request.return_token_ids
        self._returns_prompt_ids = request.return_token_ids or request.return_prompt_token_ids
        self._returns_prompt_text = request.return_prompt_text
        self._returns_prompt_logprobs = request.prompt_logprobs is not None
        self._usage_so_far = Usage(0)
        self.id = new_id(self.id_prefix)
        self._head = {"id": self.id, "created": int(time.time()), "model": job.model.name}
        self._head["object"] = self.chunk_object
        self._frame_start = b'data: %b,"choices":[' % to_json(self._head)[:-1]

    @abstractmethod
    def first_chunks(self) -> bytes: ...

    @abstractmethod
    def deltas(self, step: Step) -> list[Json]:
        """The parts of a streamed choice that are particular to the route, for each chunk that the step makes."""

    @abstractmethod
    def empty_delta(self) -> Json: ...

    @abstractmethod
    def whole_choice(self, reply: Step) -> Json: ...

    def start(self, usage: Usage) -> bytes:
        self._usage_so_far = usage
        return self.first_chunks()

    def step(self, step: Step) -> bytes:
        if step.usage:
            self._usage_so_far = step.usage
        deltas = self.deltas(step)
        if self._returns_ids and step.ids:
            deltas = deltas or [self.empty_delta()]
            deltas[-1]["token_ids"] = step.ids
        frames = b"".join([self.chunk(step.choice, delta) for delta in deltas])
        if step.outcome is None:
            return frames
        extras = {}
        if step.result and not self._options.include_usage:  # with that, it gets a chunk of its own
            extras = self.closing(step.result)
        return frames + self.chunk(step.choice, self.empty_delta() | self.ending(step), extras)

    def ending(self, step: Step) -> Json:
        assert step.outcome
        return {"finish_reason": step.outcome.finish_reason, "stop_reason": step.outcome.stop_reason}

    def ping(self) -> bytes:
        return COMMENT_PING

    def fail(self, error: RequestError) -> bytes:
        return data_frame(openai_error(error)) + DONE

    def closing(self, result: Result) -> Json:
        closing = {"usage": _usage(result.usage)}
        if any(upstream.kind == "llamacpp" for upstream in self.job.pool.upstreams()):  # its clients show them
            closing["timings"] = timings(result)
        return closing

    def end(self, closing: Json) -> bytes:
        if not self._options.include_usage:
            return DONE
        return data_frame({**self._head, "choices": [], **closing}) + DONE

    def whole(self, replies: list[Step], result: Result) -> Json:
        choices = [{"index": reply.choice, **self.whole_choice(reply), **self.ending(reply)} for reply in replies]
        if self._returns_ids:
            choices = [choice | {"token_ids": reply.ids} for choice, reply in zip(choices, replies, strict=True)]
        return {**self._head, "object": self.whole_object, "choices": choices, **self.closing(result)}

    def chunk(self, choice: int, delta: Json, extras: Json | None = None) -> bytes:
        if self._options.continuous_usage_stats:
            extras = {"usage": _usage(self._usage_so_far), **(extras or {})}
        tail = b"]}\n\n"
        if extras:
            tail = b"],%b\n\n" % to_json(extras)[1:]
        return self._frame_start + to_json({"index": choice, "finish_reason": None, **delta}) + tail

    def prompt_fields(self, choice: int) -> Json:
        prompt = self.job.prompt_of(choice)
        fields: Json = {}
        if self._returns_prompt_ids:
            fields["prompt_token_ids"] = prompt.ids
        if self._returns_prompt_text:
            fields["prompt_text"] = prompt.text
        if self._returns_prompt_logprobs:
            fields["prompt_logprobs"] = self._prompt_logprobs(choice)
        return fields

    def _prompt_logprobs(self, choice: int) -> list[Json | None]:
        """In vLLM's shape. Nothing comes before the first token, so it has none."""
        entries: list[Json | None] = [None]
        for token, known in self.job.scored_prompt(choice)[1:]:
            ranks = {other: rank for rank, (other, _) in enumerate(known.top, 1)}
            entry = {}
            for other, logprob in [(token, known.logprob), *known.top]:
                spelling = self.token_bytes(other).decode(errors="replace")
                entry[str(other)] = {"logprob": logprob, "rank": ranks.get(other), "decoded_token": spelling}
            entries.append(entry)
        return entries

    def token_bytes(self, token: int) -> bytes:
        return self.job.codec.vocabulary.token_bytes.get(token, b"")


def timings(result: Result) -> Json:
    """The speeds of reading and of writing, in llama-server's shape. They are timed here, across all legs."""
    usage = result.usage
    attempts = [attempt for reply in result.replies for attempt in reply.attempts]
    started_at = min((attempt.started_at for attempt in attempts), default=0.0)
    ended_at = max((attempt.ended_at for attempt in attempts), default=0.0)
    first_token_at = min((reply.first_token_at or ended_at for reply in result.replies), default=ended_at)
    phases = {
        "prompt": (usage.prompt_tokens - usage.cached_tokens, first_token_at - started_at),
        "predicted": (usage.completion_tokens, ended_at - first_token_at),
    }
    told: Json = {"cache_n": usage.cached_tokens}
    for phase, (count, seconds) in phases.items():
        seconds = max(seconds, 1e-6)
        told[f"{phase}_n"] = count
        told[f"{phase}_ms"] = round(1000 * seconds, 3)
        told[f"{phase}_per_token_ms"] = round(1000 * seconds / max(count, 1), 3)
        told[f"{phase}_per_second"] = round(count / seconds, 3)
    return told


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
