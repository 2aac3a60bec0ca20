"""`/v1/completions`: a prompt with no template, and text with no markers read out of it."""

from itertools import chain
from typing import Annotated, ClassVar

from msgspec.structs import replace
from pydantic import Field, StrictInt

from tokenweir.api.chunks import ChoiceEncoder
from tokenweir.api.sampling import MAX_CHOICES, SamplingRequest, TopLogprobs
from tokenweir.api.wire import Encoder, Json
from tokenweir.decoding.events import fold
from tokenweir.errors import RequestError
from tokenweir.generation.job import Job
from tokenweir.generation.request import GenerationRequest, RawPrompt
from tokenweir.generation.steps import Step

DEFAULT_MAX_TOKENS = 16  # as at OpenAI and vLLM


class CompletionRequest(SamplingRequest):
    refused: ClassVar[dict[str, str]] = SamplingRequest.refused | {"suffix": "filling in the middle is not served"}

    prompt: Annotated[str | list[StrictInt] | list[str] | list[list[StrictInt]], Field(union_mode="left_to_right")]
    echo: bool = False
    logprobs: TopLogprobs | None = None

    def generation(self) -> GenerationRequest:
        if self.echo and self.logprobs is not None:
            raise RequestError("`echo` with `logprobs` is not supported: the prompt's are not served", param="echo")
        prompts = self._prompts()
        if len(prompts) * self.n > MAX_CHOICES:
            raise RequestError(f"the number of prompts times `n` is over the limit of {MAX_CHOICES}", param="prompt")
        max_tokens = self.max_tokens or DEFAULT_MAX_TOKENS
        return replace(self.common(), source=prompts, max_tokens=max_tokens, top_logprobs=self.logprobs)

    def encoder(self, job: Job) -> Encoder:
        return CompletionEncoder(self, job)

    def _prompts(self) -> list[RawPrompt]:
        if isinstance(self.prompt, str):
            return [self.prompt]
        several = [item for item in self.prompt if not isinstance(item, int)]
        return [*several] or [[item for item in self.prompt if isinstance(item, int)]]


class CompletionEncoder(ChoiceEncoder):
    id_prefix = "cmpl-"
    chunk_object = whole_object = "text_completion"

    def __init__(self, request: CompletionRequest, job: Job) -> None:
        super().__init__(request, job)
        self._echoes = [prompt.text if request.echo else "" for prompt in job.prompts for _ in range(request.n)]
        self._offsets = [0] * job.choices

    def start(self) -> bytes:
        openings = ({"text": echo, **self.prompt_fields(choice)} for choice, echo in enumerate(self._echoes))
        return b"".join(self.chunk(choice, first) for choice, first in enumerate(openings) if any(first.values()))

    def deltas(self, step: Step) -> list[Json]:
        return [{"text": fold(step.events).text, "logprobs": self._logprobs(step)}] if step.events else []

    def empty_delta(self) -> Json:
        return {"text": "", "logprobs": None}

    def whole_choice(self, reply: Step) -> Json:
        text = self._echoes[reply.choice] + fold(reply.events).text
        return {"text": text, "logprobs": self._logprobs(reply), **self.prompt_fields(reply.choice)}

    def _logprobs(self, step: Step) -> Json | None:
        if (count := self.job.request.top_logprobs) is None:
            return None
        columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token, known in chain(*step.logprobs or ()):
            candidates = [*known.top[:count], (token, known.logprob)]
            columns["tokens"].append(self._spelling(token))
            columns["token_logprobs"].append(known.logprob)
            columns["top_logprobs"].append({self._spelling(other): logprob for other, logprob in candidates})
            columns["text_offset"].append(self._offsets[step.choice])
            self._offsets[step.choice] += sum(byte >> 6 != 0b10 for byte in self.token_bytes(token))  # lead bytes
        return columns

    def _spelling(self, token: int) -> str:
        raw = self.token_bytes(token)
        try:
            return raw.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)
