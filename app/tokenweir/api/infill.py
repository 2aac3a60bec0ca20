"""llama.cpp's `/infill`, through which editors ask for the code that belongs at the cursor."""

from typing import Annotated, Any

from msgspec.structs import replace
from pydantic import AliasChoices, Field

from tokenweir.api.chunks import timings
from tokenweir.api.errors import openai_error
from tokenweir.api.sampling import MAX_CHOICES, SamplingRequest
from tokenweir.api.wire import COMMENT_PING, Encoder, Json, Wire, data_frame, new_id
from tokenweir.decoding.events import fold
from tokenweir.errors import RequestError
from tokenweir.generation.job import Job
from tokenweir.generation.request import GenerationRequest, LineLimits
from tokenweir.generation.results import Result, Step, Usage
from tokenweir.prompt.infill import Infill, trimmed_to_fit
from tokenweir.routing.replicas import Pool
from tokenweir.upstream.sampling import minus_one_as_none


class ContextFile(Wire):
    filename: str = "tmp"
    text: str


class InfillRequest(SamplingRequest):
    """The body of `/infill`. Its `prompt` is the part of the line that is already there."""

    input_prefix: str
    input_suffix: str
    input_extra: list[ContextFile] = []
    prompt: str = ""
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES, validation_alias=AliasChoices("n", "n_cmpl"))] = 1
    max_tokens: Annotated[int | None, Field(ge=-1, validation_alias=AliasChoices("n_predict", "max_tokens"))] = None
    n_indent: Annotated[int, Field(ge=0)] = 0
    t_max_predict_ms: float = 0
    t_max_prompt_ms: Any = None  # llama-server takes no notice of it either
    response_fields: Any = None  # it would only leave fields out

    def generation(self) -> GenerationRequest:
        files = [(file.filename, file.text) for file in self.input_extra]
        infill = Infill(self.input_prefix + self.prompt, self.input_suffix, files, is_in_repository=True)
        request = replace(self.common(), source=[infill], max_tokens=minus_one_as_none(self.max_tokens))
        if self.n_indent or self.t_max_predict_ms > 0:
            return replace(request, line_limits=LineLimits(self.n_indent, max(self.t_max_predict_ms, 0) / 1000))
        return request

    def fitted(self, request: GenerationRequest, pool: Pool) -> GenerationRequest:
        """An editor sends all that it has, and counts on the server to cut it."""
        context = pool.context_length
        if context is None:
            return request
        assert isinstance(request.source, list)
        for_reply = context // 4
        if request.max_tokens is not None:
            for_reply = min(max(request.max_tokens, 1), context // 2)
        return replace(request, source=[trimmed_to_fit(request.source[0], pool.codec.vocabulary, context - for_reply)])


class InfillEncoder(Encoder):
    """The encoder of `/infill`, in llama.cpp's shape."""

    def __init__(self, request: InfillRequest, job: Job) -> None:
        self.id = new_id("infill-")  # its shape has no place for one
        self._job = job

    def start(self, usage: Usage) -> bytes:
        return b""

    def step(self, step: Step) -> bytes:
        if step.result:
            return data_frame(self._last_piece(step) | _counts(step.result))
        if step.outcome:
            return data_frame(self._last_piece(step))
        if step.events:
            return data_frame({"index": step.choice, "content": fold(step.events).text, "stop": False})
        return b""

    def ping(self) -> bytes:
        return COMMENT_PING

    def fail(self, error: RequestError) -> bytes:
        return data_frame(openai_error(error))

    def closing(self, result: Result) -> Json:
        return {}  # the last step has said it all

    def end(self, closing: Json) -> bytes:
        return b""

    def whole(self, replies: list[Step], result: Result) -> Any:
        """Several suggestions come as a list."""
        suggestions = [self._last_piece(reply) | _counts(result) for reply in replies]
        if len(suggestions) == 1:
            return suggestions[0]
        return suggestions

    def _last_piece(self, step: Step) -> Json:
        assert step.outcome
        piece = {"index": step.choice, "content": fold(step.events).text, "stop": True, "model": self._job.model.name}
        if step.outcome.finish_reason == "length":
            return piece | {"stop_type": "limit", "stopping_word": ""}
        if isinstance(step.outcome.stop_reason, str):
            return piece | {"stop_type": "word", "stopping_word": step.outcome.stop_reason}
        return piece | {"stop_type": "eos", "stopping_word": ""}


def _counts(result: Result) -> Json:
    usage = result.usage
    return {
        "tokens_predicted": usage.completion_tokens,
        "tokens_evaluated": usage.prompt_tokens,
        "tokens_cached": usage.cached_tokens,
        "truncated": any(isinstance(given, Infill) and given.is_trimmed for given in result.job.request.raw_prompts),
        "timings": timings(result),
    }
