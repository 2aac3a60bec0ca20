"""`/v1/completions` and `/infill`: a prompt with no template, and text with no markers read out of it."""

from itertools import chain
from typing import Annotated

from msgspec.structs import replace
from pydantic import AliasChoices, Field, StrictInt

from tokenweir.api.chunks import ChoiceEncoder
from tokenweir.api.sampling import MAX_CHOICES, SamplingRequest, TopLogprobs
from tokenweir.api.wire import COMMENT_PING, Encoder, Json, Wire, data_frame, openai_error
from tokenweir.decoding.events import fold
from tokenweir.errors import RequestError
from tokenweir.generation.job import Job
from tokenweir.generation.request import GenerationRequest, RawPrompt
from tokenweir.generation.steps import Step
from tokenweir.prompt.infill import Infill

DEFAULT_MAX_TOKENS = 16  # as at OpenAI and vLLM


class CompletionRequest(SamplingRequest):
    """The body of `/v1/completions`."""

    prompt: Annotated[str | list[StrictInt] | list[str] | list[list[StrictInt]], Field(union_mode="left_to_right")]
    suffix: str = ""
    max_tokens: Annotated[int, Field(ge=-1)] = DEFAULT_MAX_TOKENS  # 0 only scores the prompt
    echo: bool = False
    logprobs: TopLogprobs | None = None

    def generation(self) -> GenerationRequest:
        prompts = self._prompts()
        if len(prompts) * self.n > MAX_CHOICES:
            raise RequestError(f"the number of prompts times `n` is over the limit of {MAX_CHOICES}", param="prompt")
        if self.max_tokens == 0 and not (self.echo or self.prompt_logprobs is not None):
            raise RequestError("`max_tokens` can be 0 only with `echo` or `prompt_logprobs`", param="max_tokens")
        if self.suffix:
            if self.echo or not all(isinstance(prompt, str) for prompt in prompts):
                raise RequestError("`suffix` needs a prompt that is text, and no `echo`", param="suffix")
            prompts = [Infill(str(prompt), self.suffix) for prompt in prompts]
        counts = self.prompt_logprobs, self.logprobs if self.echo else None
        return replace(
            self.common(),
            source=prompts,
            max_tokens=None if self.max_tokens < 0 else self.max_tokens,
            top_logprobs=self.logprobs,
            prompt_logprobs=max((count for count in counts if count is not None), default=None),
        )

    def encoder(self, job: Job) -> Encoder:
        return CompletionEncoder(self, job)

    def _prompts(self) -> list[RawPrompt]:
        if isinstance(self.prompt, str):
            return [self.prompt]
        several = [item for item in self.prompt if not isinstance(item, int)]
        return [*several] or [[item for item in self.prompt if isinstance(item, int)]]


class CompletionEncoder(ChoiceEncoder):
    """The encoder of `/v1/completions`."""

    id_prefix = "cmpl-"
    chunk_object = whole_object = "text_completion"

    def __init__(self, request: CompletionRequest, job: Job) -> None:
        super().__init__(request, job)
        self._echoes = [prompt.text if request.echo else "" for prompt in job.prompts for _ in range(request.n)]
        self._scores_echo = request.echo and request.logprobs is not None
        self._offsets = [0] * job.choices

    def start(self) -> bytes:
        frames = []
        for choice, echo in enumerate(self._echoes):
            first = {"text": echo, **self.prompt_fields(choice)}
            if self._scores_echo:
                first["logprobs"] = self._logprobs(Step(choice, [], []), with_prompt=True)
            frames += [self.chunk(choice, first)] if any(first.values()) else []
        return b"".join(frames)

    def deltas(self, step: Step) -> list[Json]:
        return [{"text": fold(step.events).text, "logprobs": self._logprobs(step)}] if step.events else []

    def empty_delta(self) -> Json:
        return {"text": "", "logprobs": None}

    def whole_choice(self, reply: Step) -> Json:
        text = self._echoes[reply.choice] + fold(reply.events).text
        return {"text": text, "logprobs": self._logprobs(reply, self._scores_echo), **self.prompt_fields(reply.choice)}

    def _logprobs(self, step: Step, with_prompt: bool = False) -> Json | None:
        if (count := self.job.request.top_logprobs) is None:
            return None
        columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token, known in chain(self.job.scored_prompt(step.choice) if with_prompt else (), *step.logprobs or ()):
            candidates = [*known.top[:count], (token, known.logprob)]
            columns["tokens"].append(self._spelling(token))
            columns["token_logprobs"].append(known.logprob)
            columns["top_logprobs"].append({self._spelling(other): logprob for other, logprob in candidates})
            columns["text_offset"].append(self._offsets[step.choice])
            self._offsets[step.choice] += sum(byte >> 6 != 0b10 for byte in self.token_bytes(token))  # lead bytes
        if with_prompt:  # nothing comes before the first token
            columns["token_logprobs"][0] = columns["top_logprobs"][0] = None
        return columns

    def _spelling(self, token: int) -> str:
        raw = self.token_bytes(token)
        try:
            return raw.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)


class ContextFile(Wire):
    filename: str = "tmp"
    text: str


class InfillRequest(SamplingRequest):
    """The body of llama.cpp's `/infill`. Its `prompt` is the part of the line that is already there."""

    input_prefix: str
    input_suffix: str
    input_extra: list[ContextFile] = []
    prompt: str = ""
    n: Annotated[int, Field(ge=1, le=1)] = 1
    max_tokens: Annotated[int | None, Field(ge=-1, validation_alias=AliasChoices("n_predict", "max_tokens"))] = None

    def generation(self) -> GenerationRequest:
        files = [(file.filename, file.text) for file in self.input_extra]
        infill = Infill(self.input_prefix + self.prompt, self.input_suffix, files)
        return replace(self.common(), source=[infill], max_tokens=None if self.max_tokens == -1 else self.max_tokens)

    def encoder(self, job: Job) -> Encoder:
        return InfillEncoder(job)


class InfillEncoder:
    """The encoder of `/infill`, in llama.cpp's shape."""

    def __init__(self, job: Job) -> None:
        self._job = job

    def start(self) -> bytes:
        return b""

    def step(self, step: Step) -> bytes:
        return data_frame(self._result(step)) if step.events or step.outcome else b""

    def ping(self) -> bytes:
        return COMMENT_PING

    def end(self) -> bytes:
        return b""

    def fail(self, error: RequestError) -> bytes:
        return data_frame(openai_error(error))

    def whole(self, replies: list[Step]) -> Json:
        return self._result(replies[0])

    def _result(self, step: Step) -> Json:
        result = {"index": 0, "content": fold(step.events).text, "stop": step.outcome is not None}
        if step.outcome is None:
            return result
        usage = self._job.usage
        word = step.outcome.stop_reason if isinstance(step.outcome.stop_reason, str) else ""
        return result | {
            "model": self._job.model.name,
            "stop_type": "limit" if step.outcome.finish_reason == "length" else "word" if word else "eos",
            "stopping_word": word,
            "tokens_predicted": usage.completion_tokens,
            "tokens_evaluated": usage.prompt_tokens,
            "tokens_cached": usage.cached_tokens,
            "truncated": False,
        }
