"""Whether a request's work is done on the event loop or in a thread. This is the only place that decides it."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import ParamSpec, TypeVar

from tokenweir.generation.job import Job
from tokenweir.generation.request import GenerationRequest
from tokenweir.prompt.conversation import Conversation
from tokenweir.routing.replicas import Pool
from tokenweir.waiting import in_worker

P = ParamSpec("P")
T = TypeVar("T")

# Below all of these, work is done in about the time that a thread would take to hand it back.
LIGHT_BYTES = 65_536
LIGHT_MESSAGES = 64  # some templates take time that grows with the square of their number
LIGHT_EVENTS = 1000
LIGHT_TOOLS = 1000
THREADS_FOR_ONE_KEY = 4  # there are twice as many in all, so that one key cannot keep the others waiting


class Workers:
    """The threads that all requests share."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(2 * THREADS_FOR_ONE_KEY, thread_name_prefix="render")
        self._shares: defaultdict[bytes, asyncio.Semaphore] = defaultdict(
            partial(asyncio.Semaphore, THREADS_FOR_ONE_KEY)
        )

    async def run(self, owner: bytes, work: Callable[[], T]) -> T:
        """The work stops if the waiting for it is cancelled."""
        async with self._shares[owner]:
            return await in_worker(self._threads, work)


class Workload:
    """One request's work. It is done at once until something is weighed that makes it heavy, and then in threads."""

    def __init__(self, workers: Workers, owner: bytes, is_heavy: bool = False) -> None:
        self._workers = workers
        self._owner = owner
        self.is_heavy = is_heavy
        self._put_off: list[Callable[[], object]] = []

    def weigh_bytes(self, count: int) -> None:
        self.is_heavy |= count > LIGHT_BYTES

    def weigh_events(self, count: int) -> None:
        self.is_heavy |= count > LIGHT_EVENTS

    def weigh_request(self, request: GenerationRequest, pool: Pool) -> None:
        if isinstance(request.source, Conversation):
            self.is_heavy |= len(request.source.messages) > LIGHT_MESSAGES
        else:
            self.is_heavy |= len(request.source) > LIGHT_MESSAGES
        self.is_heavy |= request.n > 1 or request.prompt_logprobs is not None
        self.is_heavy |= pool.codec.vocabulary.tokenizer.is_remote  # to encode is then to wait for a server

    def weigh_job(self, job: Job) -> None:
        """For the making of its decoders and its encoder."""
        self.is_heavy |= job.choices > 1 or job.request.prompt_logprobs is not None
        self.is_heavy |= len(job.requirements.functions) > LIGHT_TOOLS
        self.weigh_bytes(len(job.prompts[0].start.prefill or ""))

    async def run(self, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        if self.is_heavy:
            return await self._workers.run(self._owner, partial(work, *args, **kwargs))
        return work(*args, **kwargs)

    async def run_soon(self, work: Callable[[], object]) -> None:
        """For work that the answer needs, but the request to the model server does not.

        If it is light, it is done at the next wait. That is nearly always once that request has been sent.
        """
        if self.is_heavy:
            await self._workers.run(self._owner, work)
            return
        if not self._put_off:
            asyncio.get_running_loop().call_soon(self.catch_up)
        self._put_off.append(work)

    def catch_up(self) -> None:
        """Do now what `run_soon` has put off."""
        while self._put_off:
            self._put_off.pop(0)()
