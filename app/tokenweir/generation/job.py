"""A request that has been checked and rendered, with a reply for each of its choices."""

import asyncio
from collections.abc import Mapping
from functools import partial
from hashlib import blake2b
from itertools import takewhile

from msgspec.structs import replace

from tokenweir.codec import Codec
from tokenweir.config import ServerConfig
from tokenweir.errors import ContextOverflowError, RequestError
from tokenweir.generation.driver import Driver, Sink
from tokenweir.generation.output import Output
from tokenweir.generation.plan import Plan
from tokenweir.generation.reply import Reply
from tokenweir.generation.request import GenerationRequest, Requirements, check_ids, checked_sampling
from tokenweir.generation.steps import ReplySummary, Usage
from tokenweir.prompt.conversation import Conversation
from tokenweir.prompt.renderer import RenderedPrompt
from tokenweir.serving.replicas import Pool
from tokenweir.upstream.interface import Leg

TOKENS_IF_CONTEXT_UNKNOWN = 32_768


def render_prompts(codec: Codec, request: GenerationRequest, context: int | None) -> list[RenderedPrompt]:
    """The slow part of a request. A prompt that is plainly longer than the context is refused early."""
    if isinstance(request.source, Conversation):
        return [codec.render(request.source, context)]
    for given in request.source:
        if not isinstance(given, str):
            check_ids(codec, given, "prompt")
    return [codec.raw_prompt(given, context=context) for given in request.source]


class Job:
    """The replies to one request. Making it does no I/O, and raises what the model cannot serve."""

    def __init__(
        self,
        pool: Pool,
        request: GenerationRequest,
        prompts: list[RenderedPrompt],
        settings: ServerConfig,
        headers: Mapping[str, str],
    ) -> None:
        self.model = pool.model
        self.codec = pool.codec
        self.request = request
        self.prompts = prompts
        self.settings = settings
        self.requirements = Requirements(request, pool.codec, pool.model.config)
        self._pool = pool
        self._headers = headers
        self._sampling = checked_sampling(request, pool.codec, pool.upstreams())
        self._drivers: list[Driver] = []
        for prompt in prompts:
            affinity = self._affinity(prompt)
            for _ in range(request.n):
                self._drivers.append(Driver(self._reply(len(self._drivers), prompt), pool, affinity, settings))

    @property
    def choices(self) -> int:
        return len(self._drivers)

    @property
    def replies(self) -> list[Reply]:
        return [driver.reply for driver in self._drivers]

    @property
    def prompt_tokens(self) -> int:
        """Only the server knows how many tokens an image takes, so with images this is too low until it has told."""
        firsts = self._drivers[:: self.request.n]
        pairs = zip(self.prompts, firsts, strict=True)
        return sum((prompt.images and driver.prompt_tokens) or len(prompt.ids) for prompt, driver in pairs)

    @property
    def usage(self) -> Usage:
        """The token counts so far."""
        replies = self.replies
        prompt_tokens = self.prompt_tokens
        return Usage(
            prompt_tokens,
            sum(reply.token_count for reply in replies),
            sum(reply.outcome.reasoning_tokens for reply in replies if reply.outcome),
            min(max(driver.cached_tokens or 0 for driver in self._drivers), prompt_tokens),
        )

    def summaries(self) -> list[ReplySummary]:
        return [driver.summary() for driver in self._drivers]

    async def run(self, sink: Sink) -> None:
        """Generate all the replies at once. If one fails, so does the job."""
        if len(self._drivers) == 1:
            return await self._drivers[0].run(sink)
        try:
            async with asyncio.TaskGroup() as group:
                for driver in self._drivers:
                    group.create_task(driver.run(sink))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    def _reply(self, choice: int, prompt: RenderedPrompt) -> Reply:
        request = self.request
        codec = self.codec
        config = self.model.config
        max_tokens = self._token_limit(prompt)
        sampling = self._sampling
        if sampling.seed is not None and choice % request.n:  # or all the choices would be the same
            sampling = replace(sampling, seed=(sampling.seed + choice % request.n) % 2**63)
        if sampling.min_tokens > max_tokens:
            sampling = replace(sampling, min_tokens=max_tokens)
        settings = codec.settings
        if request.skip_special_tokens is not None:
            settings = replace(settings, skip_special_tokens=request.skip_special_tokens)
        new_decoder = partial(
            codec.decoder,
            prompt.start,
            stops=request.stops,
            settings=settings,
            ignore_end=sampling.ignore_eos,
            raw=request.conversation is None,
        )
        with_logprobs = request.top_logprobs is not None
        output = Output(new_decoder(tools=request.tools), codec.vocabulary, choice, with_logprobs, request.id_report)
        plain_leg = Leg(
            prompt.ids,
            max_tokens,
            sampling,
            output.decoder.stop_ids,
            top_logprobs=request.top_logprobs,
            images=prompt.images,
            headers=self._headers,
            may_be_halted=bool(request.stops),
            greedy=(lambda: output.decoder.in_structure) if config.greedy_structure else None,
        )
        plan = Plan(self.requirements, codec, prompt.start, output, new_decoder)
        return Reply(plain_leg, plan.moves(), output, codec.vocabulary, config.loop_limit)

    def _token_limit(self, prompt: RenderedPrompt) -> int:
        context = self._pool.context_length
        wanted = self.request.max_tokens
        if not prompt.ids:
            raise RequestError("the prompt is empty", param="messages" if self.request.conversation else "prompt")
        if context is None:
            return TOKENS_IF_CONTEXT_UNKNOWN if wanted is None else wanted
        if len(prompt.ids) >= context:
            raise ContextOverflowError.counted(len(prompt.ids), context)
        return min(context if wanted is None else wanted, context - len(prompt.ids))

    def _affinity(self, prompt: RenderedPrompt) -> bytes:
        """A key that is the same for every turn of a conversation, and differs between those with one system prompt."""
        if len(self.model.replicas) == 1:
            return b""
        key = self.request.affinity or prompt.text[:1024]
        if self.request.conversation and not self.request.affinity:
            opening = takewhile(lambda message: message.role != "assistant", self.request.conversation.messages)
            key = "".join(message.text for message in opening)
        return blake2b(key.encode(errors="replace"), digest_size=16).digest()
