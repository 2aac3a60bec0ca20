"""Having a server read a conversation's next prompt while its user is still thinking.

Most templates drop a tool loop's reasoning once the user speaks again. The prompt then changes from the loop's start,
and the server reads all of its results once more, while the user waits. But that prompt is known beforehand, up to the
user's own words. So when a reply hands the word to the user, its replica is sent those ids, with a limit of one token.

This is only ever spare work. It waits until the server has been idle for a moment, and `routing/activity.py` cancels it
for any other request. It is no reply: it has no usage, record or failover, and if it fails, nothing is lost.
"""

import asyncio
import logging
from collections import Counter
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from hashlib import sha256

from msgspec.structs import replace

from tokenweir.errors import RequestError
from tokenweir.generation.job import Job
from tokenweir.generation.request import GenerationRequest
from tokenweir.generation.results import Result
from tokenweir.memory.turns import spelling_of
from tokenweir.model.ids import Ids
from tokenweir.prompt.conversation import Message
from tokenweir.prompt.next_prefix import next_prefix
from tokenweir.prompt.splicing import anchor_of
from tokenweir.routing.replicas import Replica
from tokenweir.upstream.interface import Leg, Upstream
from tokenweir.upstream.sampling import Sampling
from tokenweir.waiting import in_worker

log = logging.getLogger(__name__)

QUIET_SECONDS = 1.0
FEWEST_SAVED = 256  # tokens
MOST_TRIES = 3  # of one reading, if other requests keep cancelling it
PAUSE_SECONDS = 3600  # after which nobody is expected to come back
# What waits is bounded by both. A token that waits takes about 15 bytes, as ids and as text.
MOST_PAUSES = 256
MOST_TOKENS = 2_000_000


@dataclass(eq=False)
class _Pause:
    """A conversation whose user has the word."""

    replica: Replica
    size: int  # in tokens
    task: "asyncio.Task[None] | None" = None
    is_over: bool = False  # its next request has come
    ids: Ids | None = None  # that have been read ahead
    known: int = 0  # how many of those the server had already


class ReadAhead:
    """The conversations that are paused. The counters are of tokens, by model."""

    def __init__(self) -> None:
        self.read: Counter[str] = Counter()
        self.used: Counter[str] = Counter()
        self._pauses: dict[bytes, _Pause] = {}  # oldest first
        self._size = 0

    def note_request(self, request: GenerationRequest, model: str) -> None:
        """No reading starts for a conversation that has gone on. One that is under way is its request's to wait for."""
        if self._pauses and (pause := self._pauses.get(_pause_before(request, model))):
            pause.is_over = True

    def note_result(self, result: Result) -> None:
        """Count what this reply had of the last pause, and begin the next."""
        job = result.job
        if self._pauses and (pause := self._drop(_pause_before(job.request, job.model.name))):
            self.used[job.model.name] += _tokens_used(pause, result)
        if not (job.settings.read_ahead and _hands_over(result)):
            return
        reply = result.replies[0]
        assert reply.replica and job.request.conversation
        key = _key(job.request, job.model.name, len(job.request.conversation.messages), reply.turn.text)
        self._drop(key)
        pause = self._pauses[key] = _Pause(reply.replica, result.usage.total_tokens)
        pause.task = asyncio.create_task(self._fill(pause, [result]))
        pause.task.add_done_callback(partial(self._forget, key, pause))
        self._size += pause.size
        while len(self._pauses) > MOST_PAUSES or self._size > MOST_TOKENS:
            self._drop(next(iter(self._pauses)))

    def stop(self) -> None:
        for key in list(self._pauses):
            self._drop(key)

    async def _fill(self, pause: _Pause, results: list[Result]) -> None:
        """The result comes in a list, so that it can be let go of once the ids are known."""
        model = results[0].job.model.name
        with suppress(TimeoutError, RequestError):
            async with asyncio.timeout(PAUSE_SECONDS):
                if not await _is_quiet(pause):
                    return
                patience = results[0].job.settings.first_token_timeout
                leg, pause.known = await in_worker(None, partial(_next_leg, results.pop()))
                if len(leg.prompt) - pause.known < FEWEST_SAVED or not await _read(pause, leg, patience):
                    return
                self.read[model] += len(leg.prompt) - pause.known
                await asyncio.Future()  # until its next request has told how much of that it used

    def _drop(self, key: bytes) -> _Pause | None:
        pause = self._pauses.pop(key, None)
        if pause and pause.task:
            self._size -= pause.size
            pause.task.cancel()
        return pause

    def _forget(self, key: bytes, pause: _Pause, task: "asyncio.Task[None]") -> None:
        if self._pauses.get(key) is pause:
            self._drop(key)
        if not task.cancelled() and task.exception():
            log.error("reading ahead failed unexpectedly", exc_info=task.exception())


def _hands_over(result: Result) -> bool:
    """Whether a reply ends a turn of some length. After a lone question, there is usually no next one."""
    conversation = result.job.request.conversation
    if conversation is None or conversation.ending != "reply" or len(result.replies) > 1:
        return False
    if result.replies[0].turn.calls or result.job.prompts[0].images or result.usage.total_tokens < FEWEST_SAVED:
        return False
    return any(message.role == "assistant" for message in conversation.messages)


def _key(request: GenerationRequest, model: str, position: int, text: str) -> bytes:
    """Of the pause after a turn with this text, at this position. It needs no store."""
    return sha256(repr((request.owner, request.cache_salt, model, position, text.strip())).encode()).digest()


def _pause_before(request: GenerationRequest, model: str) -> bytes:
    if request.conversation:
        messages = request.conversation.messages
        for position in reversed(range(len(messages))):
            if messages[position].role == "assistant":
                return _key(request, model, position, messages[position].text)
    return b""


def _next_leg(result: Result) -> tuple[Leg, int]:
    """A leg that reads the start of the next prompt, and how many of its ids the reply has left in the cache."""
    job = result.job
    reply = result.replies[0]
    prompt = job.prompts[0]
    assert job.request.conversation
    turn = Message("assistant", reply.turn.text, reply.turn.reasoning)
    if job.settings.store != "off":  # as it will be recalled
        turn = replace(turn, spelling=spelling_of(reply, anchor_of(prompt.rendering), job), is_recalled=True)
    messages = [*job.request.conversation.messages, turn]
    conversation = replace(job.request.conversation, messages=messages, cache_scope=job.request.cache_scope)
    ids = next_prefix(job.codec.render, conversation, job.pool.vision)
    if len(ids) >= (job.pool.context_length or len(ids) + 1):
        ids = []
    known = 0
    for cached, wanted in zip([*prompt.ids, *reply.ids], ids, strict=False):
        if cached != wanted:
            break
        known += 1
    return _reading_leg(job, Ids.of(ids)), known


def _reading_leg(job: Job, ids: Ids) -> Leg:
    sampling = Sampling({name: job.sampling[name] for name in ("cache_salt", "priority") if name in job.sampling})
    return Leg(ids, 1, sampling, headers=job.request.headers)


async def _is_quiet(pause: _Pause) -> bool:
    """Wait until the server has been idle for a moment. Return whether reading ahead is still of use then."""
    replica = pause.replica
    while (remaining := QUIET_SECONDS - replica.activity.idle_seconds) > 0 and not pause.is_over:
        await asyncio.sleep(remaining)
    return not pause.is_over and replica.state == "healthy"


async def _read(pause: _Pause, leg: Leg, patience: float) -> bool:
    """Return whether the server has read it all."""
    replica = pause.replica
    for _ in range(MOST_TRIES):
        if not (await _is_quiet(pause) and replica.upstream and await replica.upstream.is_awake()):
            return False
        if replica.activity.idle_seconds < QUIET_SECONDS or pause.is_over:  # a request came during that question
            continue
        ids = Ids.of(leg.prompt)
        if await replica.activity.do_spare_work(_send(replica.upstream, leg, patience), ids):
            pause.ids = ids
            return True
    return False


async def _send(upstream: Upstream, leg: Leg, patience: float) -> None:
    async with asyncio.timeout(patience):
        with closing(upstream.request(leg)) as request:
            await request.read(lambda batch: batch.finish)


def _tokens_used(pause: _Pause, result: Result) -> int:
    """By the server's own count, where it gives one."""
    reply = result.replies[0]
    prompt = Ids.of(result.job.prompts[0].ids)
    if pause.ids is None or reply.replica is not pause.replica or not prompt.items.startswith(pause.ids.items):
        return 0
    cached = len(pause.ids)
    if reply.cached_tokens is not None:
        cached = min(cached, reply.cached_tokens)
    return max(cached - pause.known, 0)
