"""A request that has been checked and rendered, with a reply for each of its choices."""

from collections.abc import AsyncGenerator, Mapping
from functools import partial
from hashlib import blake2b
from itertools import takewhile

from msgspec.structs import replace

from tokenweir.codec import Codec
from tokenweir.config import ServerConfig
from tokenweir.errors import ContextOverflowError, RequestError
from tokenweir.generation.checks import check_ids, checked_sampling, checked_wishes
from tokenweir.generation.failover import Failover
from tokenweir.generation.merging import merged_steps
from tokenweir.generation.output import Output
from tokenweir.generation.plan import Plan
from tokenweir.generation.reply import Reply
from tokenweir.generation.request import GenerationRequest
from tokenweir.generation.steps import ReplySummary, Step, Usage
from tokenweir.prompt.conversation import Conversation
from tokenweir.prompt.renderer import RenderedPrompt
from tokenweir.serving.replicas import ServedModel
from tokenweir.upstream.interface import Leg

TOKENS_IF_CONTEXT_UNKNOWN = 32_768


def render_prompts(codec: Codec, request: GenerationRequest) -> list[RenderedPrompt]:
    """The slow part of a request, which may run in a worker thread."""
    if isinstance(request.source, Conversation):
        return [codec.render(request.source)]
    for given in request.source:
        if not isinstance(given, str):
            check_ids(codec, given, "prompt")
    return [codec.raw_prompt(given) for given in request.source]


class Job:
    def __init__(
        self,
        model: ServedModel,
        request: GenerationRequest,
        prompts: list[RenderedPrompt],
        settings: ServerConfig,
        headers: Mapping[str, str],
    ) -> None:
        self.model, self.request, self.prompts = model, request, prompts
        self.settings, self._headers = settings, headers
        self._conversation = request.source if isinstance(request.source, Conversation) else None
        tools = self._conversation.tools if self._conversation else ()
        self._tools = () if request.tool_choice.mode == "none" else tools
        self.unenforced: set[str] = set()  # the schema keywords that could not be enforced
        self._wishes = checked_wishes(model, request, self._tools)
        self._sampling = checked_sampling(model, request)
        choices = [prompt for prompt in prompts for _ in range(request.n)]
        self.replies = [self._reply(choice, prompt) for choice, prompt in enumerate(choices)]

    @property
    def prompt_tokens(self) -> int:
        return sum(len(prompt.ids) for prompt in self.prompts)

    @property
    def usage(self) -> Usage:
        """So far."""
        outcomes = [reply.outcome for reply in self.replies if reply.outcome]
        return Usage(
            self.prompt_tokens,
            sum(reply.token_count for reply in self.replies),
            sum(outcome.reasoning_tokens for outcome in outcomes),
            min(max((outcome.cached_tokens for outcome in outcomes), default=0), self.prompt_tokens),
        )

    def summaries(self) -> list[ReplySummary]:
        return [reply.summary() for reply in self.replies]

    def steps(self) -> AsyncGenerator[Step, None]:
        return self.replies[0].steps() if len(self.replies) == 1 else merged_steps(self.replies)

    def abort(self, error: RequestError) -> None:
        for reply in self.replies:
            reply.failover.watchdog.abort(error)

    def _reply(self, choice: int, prompt: RenderedPrompt) -> Reply:
        request, codec, sampling = self.request, self.model.codec, self._sampling
        settings = codec.settings
        if request.skip_special_tokens is not None:
            settings = replace(settings, skip_special_tokens=request.skip_special_tokens)
        if sampling.seed is not None and choice % request.n:  # or all the choices would be the same
            sampling = replace(sampling, seed=(sampling.seed + choice % request.n) % 2**63)
        decoder = partial(
            codec.decoder,
            prompt.start,
            stops=request.stops,
            settings=settings,
            ignore_end=sampling.ignore_eos,
            raw=self._conversation is None,
        )
        output = Output(decoder(tools=self._tools), codec.vocabulary, choice, request.top_logprobs is not None)
        max_tokens = self._token_limit(prompt)
        plain_leg = Leg(
            prompt.ids,
            max_tokens,
            replace(sampling, min_tokens=max_tokens) if sampling.min_tokens > max_tokens else sampling,
            output.decoder.stop_ids,
            top_logprobs=request.top_logprobs,
            headers=self._headers,
            greedy=(lambda: output.decoder.in_structure) if self.model.config.greedy_structure else None,
        )
        moves = Plan(self._wishes, codec, prompt.start, output, decoder).moves()
        failover = Failover(self.model.pool, self._affinity(prompt), self.settings)
        return Reply(plain_leg, moves, output, failover, codec.vocabulary)

    def _token_limit(self, prompt: RenderedPrompt) -> int:
        context, wanted = self.model.context_length, self.request.max_tokens
        if not prompt.ids:
            raise RequestError("the prompt is empty", param="messages" if self._conversation else "prompt")
        if context is None:
            return wanted or TOKENS_IF_CONTEXT_UNKNOWN
        if len(prompt.ids) >= context:
            raise ContextOverflowError(len(prompt.ids), context)
        return min(wanted or context, context - len(prompt.ids))

    def _affinity(self, prompt: RenderedPrompt) -> bytes:
        """The same for every turn of a conversation, and different between conversations with one system prompt."""
        if len(self.model.pool.replicas) == 1:
            return b""
        key = self.request.affinity or prompt.text[:1024]
        if self._conversation and not self.request.affinity:
            opening = takewhile(lambda message: message.role != "assistant", self._conversation.messages)
            key = "".join(message.text for message in opening)
        return blake2b(key.encode(errors="replace"), digest_size=16).digest()
