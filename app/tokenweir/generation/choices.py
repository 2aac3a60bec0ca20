"""The generate stage: a job's replies are made and driven side by side, and what came of them is frozen."""

import asyncio
from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from tokenweir.decoding.decoder import Stop
from tokenweir.errors import ImageRefusedError, RequestError
from tokenweir.generation.driver import Driver
from tokenweir.generation.job import Job, can_keep_caches_apart, render_job
from tokenweir.generation.output import Output
from tokenweir.generation.plan import Plan
from tokenweir.generation.reply import Reply
from tokenweir.generation.request import GenerationRequest
from tokenweir.generation.results import NoClient, Result, Sink, Step, Usage
from tokenweir.model.images import Image
from tokenweir.prompt.conversation import Conversation, Message
from tokenweir.prompt.images import without_images
from tokenweir.prompt.infill import Infill, infill_end_ids
from tokenweir.routing.failover import Attempt, Failover
from tokenweir.upstream.interface import Leg
from tokenweir.waiting import in_worker


class Generation:
    """A job in progress, with a driver for each of its choices."""

    def __init__(self, job: Job) -> None:
        self._spare_attempts: list[Attempt] = []
        self._start_afresh(job)

    @property
    def has_begun(self) -> bool:
        """Whether a token has come."""
        return any(driver.counts.first_token_at for driver in self.drivers)

    def prepare(self) -> None:
        """Make what the first token would otherwise wait for."""
        for driver in self.drivers:
            driver.reply.output.decoder.prepare()

    async def run(self, sink: Sink) -> None:
        """Generate all the replies at once. If one fails, so do all."""
        while True:
            await sink.begin(self._job)
            try:
                return await self._run_drivers(sink)
            except ImageRefusedError as refused:
                if self.has_begun:
                    raise
                self._spare_attempts += self._attempts()
                request = await self._without_refused_images(refused)
            job = await in_worker(None, partial(render_job, self._job.pool, request, self._job.settings))
            self._start_afresh(job)

    def result(self) -> Result:
        """What there is so far: all of it once `run` has returned, and less if that has raised."""
        replies = [driver.result() for driver in self.drivers]
        unenforced = sorted(self._job.requirements.unenforced)
        return Result(self._job, replies, self.usage(), unenforced, self._spare_attempts)

    def usage(self) -> Usage:
        job = self._job
        prompt_tokens = 0
        for prompt, driver in zip(job.prompts, self.drivers[:: job.request.n], strict=True):
            # Only the server knows how many tokens an image takes, so this is too low until it has told.
            prompt_tokens += (prompt.images and driver.counts.prompt_tokens) or len(prompt.ids)
        replies = [driver.reply for driver in self.drivers]
        completion_tokens = sum(reply.token_count for reply in replies)
        reasoning_tokens = sum(reply.outcome.reasoning_tokens for reply in replies if reply.outcome)
        cached_tokens = max(driver.counts.cached_tokens or 0 for driver in self.drivers)
        if job.request.has_private_cache and not can_keep_caches_apart(job.pool.upstreams()):
            # The count would tell what others have sent, so it goes no further than the caller's own last turn.
            own_tokens = max((turn.stop for turn in job.prompts[0].reused), default=0)
            cached_tokens = min(cached_tokens, own_tokens)
        return Usage(prompt_tokens, completion_tokens, reasoning_tokens, min(cached_tokens, prompt_tokens))

    def _start_afresh(self, job: Job) -> None:
        self._job = job
        self.drivers: list[Driver] = []
        for index in range(len(job.prompts)):
            preference = job.preference_of(index)
            for _ in range(job.request.n):
                failover = Failover(job.model, job.codec, preference, job.settings)
                self.drivers.append(Driver(new_reply(job, len(self.drivers)), failover, job.settings))

    async def _run_drivers(self, sink: Sink) -> None:
        if self._job.has_usage_on_steps:
            sink = _WithUsage(sink, self)
        if len(self.drivers) == 1:
            await self.drivers[0].run(sink)
            return
        # An error leads to these frames, and so to the prompt. Nothing here may lead back to it, or that would stay.
        failures: list[Exception] = []
        try:
            async with asyncio.TaskGroup() as group:
                for driver in self.drivers:
                    group.create_task(driver.run(sink))
        except ExceptionGroup as together:
            failures.append(together.exceptions[0])
            together.__traceback__ = None
        if failures:
            raise failures.pop()

    def _attempts(self) -> list[Attempt]:
        return [attempt for driver in self.drivers for attempt in driver.failover.attempts]

    # Images that a server refuses

    async def _without_refused_images(self, refused: ImageRefusedError) -> GenerationRequest:
        """The request with a note in place of what the server cannot take. An image that is new is an error."""
        request = self._job.request
        assert request.conversation
        images = [slot.image for slot in self._job.prompts[0].images]
        older = [image for image in images if not image.is_newest]
        if refused.limit is None:
            # If each can be read, there are too many, by a limit that the server keeps to itself.
            culprits = await self._unreadable_among(images) or older[: (len(older) + 1) // 2] or images
        else:
            surplus = max(len(images) - refused.limit, 1)
            culprits = sorted(images, key=lambda image: image.is_newest)[:surplus]
        for image in culprits:
            if image.is_newest:
                raise RequestError(f"`{image.place}`: {refused}", param=image.place, code=refused.code)
        return replace(request, source=without_images(request.conversation, culprits))

    async def _unreadable_among(self, images: Sequence[Image]) -> list[Image]:
        """Those at fault in a group that was refused. A server does not say which they are, so each half is tried."""
        if len(images) == 1:
            return list(images)
        older, newer = images[: len(images) // 2], images[len(images) // 2 :]
        culprits = []
        if await self._refuses(older):
            culprits += await self._unreadable_among(older)
        elif len(newer) > 1:  # the fault has to be there, and no image is blamed before it has been tried alone
            return await self._unreadable_among(newer)
        if await self._refuses(newer):
            culprits += await self._unreadable_among(newer)
        return culprits

    async def _refuses(self, images: Sequence[Image]) -> bool:
        """Have the server read a prompt that holds nothing but these images."""
        job = self._job
        conversation = Conversation([Message("user", parts=images)])
        request = GenerationRequest(conversation, max_tokens=0, sampling=job.sent_sampling, headers=job.request.headers)
        trial = Generation(await in_worker(None, partial(render_job, job.pool, request, job.settings)))
        try:
            await trial._run_drivers(NoClient())
        except ImageRefusedError:
            return True
        finally:
            self._spare_attempts += trial._attempts()
        return False


class _WithUsage(Sink):
    """A sink that puts the usage so far on each step, and passes it on."""

    def __init__(self, sink: Sink, generation: Generation) -> None:
        self._sink = sink
        self._generation = generation

    async def begin(self, job: Job) -> None:
        await self._sink.begin(job)

    async def drain(self) -> None:
        await self._sink.drain()

    def take(self, step: Step) -> bool:
        step.usage = self._generation.usage()
        return self._sink.take(step)


def new_reply(job: Job, choice: int) -> Reply:
    request = job.request
    codec = job.codec
    config = job.model.config
    prompt = job.prompt_of(choice)
    max_tokens = job.token_limits[choice // request.n]

    sampling = job.sent_sampling
    seed = job.sampling["seed"]
    if seed is not None and choice % request.n:  # or all the choices would be the same
        sampling = sampling.replaced(seed=(seed + choice % request.n) % 2**63)
    if sampling["min_tokens"] > max_tokens:
        sampling = sampling.replaced(min_tokens=max_tokens)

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
        ignore_end=sampling["ignore_eos"],
        raw=request.conversation is None,
    )
    output = Output(new_decoder(tools=job.requirements.tools), codec.vocabulary, choice, request)

    plain_leg = Leg(
        prompt.ids,
        max_tokens,
        sampling,
        output.decoder.stop_ids,
        top_logprobs=request.top_logprobs,
        images=prompt.images,
        headers=job.headers_of(choice // request.n),
        has_own_limit=request.max_tokens is not None or job.pool.default_max_tokens is not None,
        may_be_halted=bool(request.stops),
    )
    if request.keeps_logprobs and request.top_logprobs is None:
        plain_leg = replace(plain_leg, top_logprobs=0)
    if config.greedy_structure:
        plain_leg = replace(plain_leg, greedy=lambda: output.decoder.in_structure)
    plan = Plan(job.requirements, codec, prompt.start, output, new_decoder)
    return Reply(plain_leg, plan.moves(), output, codec.vocabulary, config.loop_limit)
