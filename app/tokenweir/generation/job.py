"""A request that has been checked and rendered, with a reply for each of its choices."""

import asyncio
from collections.abc import Mapping, Sequence
from functools import partial
from hashlib import blake2b
from itertools import takewhile

from msgspec.structs import replace

from tokenweir.codec import Codec
from tokenweir.config import ServerConfig
from tokenweir.decoding.decoder import Stop
from tokenweir.errors import ContextOverflowError, ImageRefusedError, RequestError
from tokenweir.generation.driver import Driver, Sink
from tokenweir.generation.output import Output
from tokenweir.generation.plan import Plan
from tokenweir.generation.reply import Reply
from tokenweir.generation.request import GenerationRequest, Requirements, check_ids, checked_sampling
from tokenweir.generation.steps import ReplySummary, Scored, Usage
from tokenweir.model.images import Vision
from tokenweir.prompt.conversation import Conversation, Message
from tokenweir.prompt.images import without_images
from tokenweir.prompt.infill import Infill, infill_end_ids
from tokenweir.prompt.renderer import RenderedPrompt
from tokenweir.serving.replicas import Pool, Replica
from tokenweir.upstream.interface import Leg, TokenLogprobs

TOKENS_IF_CONTEXT_UNKNOWN = 32_768


def render_prompts(
    codec: Codec, request: GenerationRequest, context: int | None, vision: Vision = Vision()
) -> list[RenderedPrompt]:
    """The slow part of a request. A prompt that is plainly longer than the context is refused early."""
    if isinstance(request.source, Conversation):
        return [codec.render(request.source, context, vision)]
    for given in request.source:
        if not isinstance(given, str | Infill):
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
        self._prompt_logprobs: list[list[TokenLogprobs]] = []
        self.sampling = checked_sampling(request, pool.codec, pool.upstreams())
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

    def scored_prompt(self, choice: int) -> list[Scored]:
        """The ids and logprobs of a choice's prompt, once `score_prompts` has got them."""
        number = choice // self.request.n
        return list(zip(self.prompts[number].ids, self._prompt_logprobs[number], strict=True))

    def with_fewer_images(self, refused: ImageRefusedError, may_retry: bool) -> GenerationRequest:
        """The request without its oldest images. A server does not say which it refused, or how many it would take."""
        conversation = self.request.conversation
        images = [slot.image for slot in self.prompts[0].images]
        surplus = 1 if refused.limit is None else max(len(images) - refused.limit, 1)
        older = [image for image in images if not image.is_newest]
        if conversation and may_retry and len(older) >= surplus:
            return replace(self.request, source=without_images(conversation, older[:surplus]))
        places = [image.place for image in images if image.is_newest] or [images[0].place]
        where = f"`{places[0]}`" if len(places) == 1 else f"one of `{'`, `'.join(places)}`"
        raise RequestError(f"{where}: {refused}", param=places[0], code=refused.code)

    async def score_prompts(self) -> None:
        count = self.request.prompt_logprobs
        if count is None:
            return
        if any(prompt.images for prompt in self.prompts):
            raise RequestError("a prompt with images cannot be scored", param="prompt_logprobs")

        async def score(ids: Sequence[int], replica: Replica) -> list[TokenLogprobs]:
            assert replica.upstream
            return await replica.upstream.score(ids, count, self.request.cache_salt)

        for prompt in self.prompts:
            self._prompt_logprobs.append(await self.model.ask(partial(score, prompt.ids), self.settings, self.codec))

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
        sampling = self.sampling
        if sampling.seed is not None and choice % request.n:  # or all the choices would be the same
            sampling = replace(sampling, seed=(sampling.seed + choice % request.n) % 2**63)
        if sampling.min_tokens > max_tokens:
            sampling = replace(sampling, min_tokens=max_tokens)
        settings = codec.settings
        if request.skip_special_tokens is not None:
            settings = replace(settings, skip_special_tokens=request.skip_special_tokens)
        stops = list(request.stops)
        if not isinstance(request.source, Conversation) and isinstance(request.source[0], Infill):
            stops += map(Stop, infill_end_ids(codec.vocabulary))
        new_decoder = partial(
            codec.decoder,
            prompt.start,
            stops=stops,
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
        wanted = self.codec.files.max_new_tokens if self.request.max_tokens is None else self.request.max_tokens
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
        if self.request.affinity or not self.request.conversation:
            key = self.request.affinity or prompt.text[:1024]
        else:
            opening = takewhile(lambda message: message.role != "assistant", self.request.conversation.messages)
            key = "".join(message.text + _image_samples(message) for message in opening)
        return blake2b(key.encode(errors="replace"), digest_size=16).digest()


def _image_samples(message: Message) -> str:
    return "".join(part.base64[-256:] for part in message.parts if not isinstance(part, str))
