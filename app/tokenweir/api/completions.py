"""`/v1/completions`: a prompt with no template, and text with no markers read out of it."""

from itertools import chain
from typing import Annotated

from msgspec.structs import replace
from pydantic import AliasChoices, Field, StrictInt

from tokenweir.api.chunks import ChoiceEncoder
from tokenweir.api.sampling import MAX_CHOICES, SamplingRequest, TopLogprobs
from tokenweir.api.wire import Json
from tokenweir.decoding.events import fold
from tokenweir.errors import RequestError
from tokenweir.generation.job import Job
from tokenweir.generation.request import GenerationRequest, RawPrompt
from tokenweir.generation.results import Step
from tokenweir.prompt.infill import Infill
from tokenweir.upstream.sampling import minus_one_as_none

DEFAULT_MAX_TOKENS = 16  # as at OpenAI and vLLM


class CompletionRequest(SamplingRequest):
    """The body of `/v1/completions`."""

    prompt: Annotated[str | list[StrictInt] | list[str] | list[list[StrictInt]], Field(union_mode="left_to_right")]
    suffix: str = ""
    # 0 only scores the prompt.
    max_tokens: Annotated[int, Field(ge=-1, validation_alias=AliasChoices("max_tokens", "n_predict"))] = (
        DEFAULT_MAX_TOKENS
    )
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
        prompt_logprobs = self.prompt_logprobs
        if self.echo and self.logprobs is not None:
            prompt_logprobs = max(self.logprobs, prompt_logprobs or 0)
        return replace(
            self.common(),
            source=prompts,
            max_tokens=minus_one_as_none(self.max_tokens),
            top_logprobs=self.logprobs,
            prompt_logprobs=prompt_logprobs,
        )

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
        self._echoes = [""] * job.choices
        if request.echo:
            self._echoes = [job.prompt_of(choice).text for choice in range(job.choices)]
        self._scores_echo = request.echo and request.logprobs is not None
        self._offsets = [0] * job.choices

    def first_chunks(self) -> bytes:
        frames = []
        for choice, echo in enumerate(self._echoes):
            first = {"text": echo, **self.prompt_fields(choice)}
            if self._scores_echo:
                first["logprobs"] = self._logprobs(Step(choice, [], []), with_prompt=True)
            if any(first.values()):
                frames.append(self.chunk(choice, first))
        return b"".join(frames)

    def deltas(self, step: Step) -> list[Json]:
        if not step.events:
            return []
        return [{"text": fold(step.events).text, "logprobs": self._logprobs(step)}]

    def empty_delta(self) -> Json:
        return {"text": "", "logprobs": None}

    def whole_choice(self, reply: Step) -> Json:
        text = self._echoes[reply.choice] + fold(reply.events).text
        return {"text": text, "logprobs": self._logprobs(reply, self._scores_echo), **self.prompt_fields(reply.choice)}

    def _logprobs(self, step: Step, with_prompt: bool = False) -> Json | None:
        if (count := self.job.request.top_logprobs) is None:
            return None
        columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        runs = step.logprobs or []
        if with_prompt:
            runs = [self.job.scored_prompt(step.choice), *runs]
        for token, known in chain(*runs):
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
