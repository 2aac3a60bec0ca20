"""Having a server read a conversation's next prompt while its user is still thinking.

Most templates drop a tool loop's reasoning once the user speaks again. The prompt then changes from the loop's start,
and the server reads all of its results once more, while the user waits. But that prompt is known beforehand, up to the
user's own words. So when a reply hands the word to the user, its replica is sent those ids, with a limit of one token.

This is only ever spare work. It waits until the server has been idle for a moment, and `routing/activity.py` cancels it
for any other request. It is no reply: it has no usage, record or failover, and if it fails, nothing is lost.

The ids go in pieces, each a longer prefix than the last. A server notices that a request is cancelled only between two
batches, and a batch holds thousands of tokens. So if they went at once, another client could wait for all of them. Now
it waits for the rest of one piece at most, and what has been read stays cached. Pieces also keep the reading in the
conversation's own slot on llama-server, which picks a slot only if that holds a tenth of the prompt.
"""

import asyncio
import logging
import math
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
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
from tokenweir.routing.activity import starts_with
from tokenweir.routing.replicas import Replica
from tokenweir.upstream.interface import Batch, Leg, Upstream
from tokenweir.upstream.sampling import Sampling
from tokenweir.waiting import in_worker

log = logging.getLogger(__name__)

QUIET_SECONDS = 1.0
FEWEST_SAVED = 256  # tokens
MOST_TRIES = 3  # of one reading, if other requests keep cancelling it
MOST_PIECES = 32
SHORTEST_PIECE = 16  # tokens
SURELY_CACHED = 1024  # a server that has kept nothing of so many tokens has no prefix cache
STALE_SECONDS = 300  # a server that was busy for so long holds newer conversations, which a reading would push out
PAUSE_SECONDS = 3600  # after which nobody is expected to come back
# What waits is bounded by both. A token that waits takes about 50 bytes, as ids and as text.
MOST_PAUSES = 256
MOST_TOKENS = 2_000_000


@dataclass(eq=False)
class _Pause:
    """A conversation whose user has the word."""

    replica: Replica
    size: int  # in tokens
    task: "asyncio.Task[None] | None" = None
    is_over: bool = False  # its next request has come
    began_at: float = field(default_factory=time.monotonic)
    ids: Sequence[int] = ()  # that the next prompt will start with
    known: int = 0  # how many of those the server had already
    done: int = 0  # how many it has by now


class ReadAhead:
    """The conversations that are paused. The counters are of tokens, by model."""

    def __init__(self) -> None:
        self.read: Counter[str] = Counter()
        self.used: Counter[str] = Counter()
        self._pauses: dict[bytes, _Pause] = {}  # oldest first
        self._size = 0

    def note_request(self, request: GenerationRequest, model: str) -> None:
        """No reading starts for a conversation that has gone on. Its request waits for a piece that is under way."""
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
        key = _key(job.request, job.model.name, job.request.conversation.messages, reply.turn.text)
        self._drop(key)
        pause = self._pauses[key] = _Pause(reply.replica, result.usage.total_tokens)
        pause.task = asyncio.create_task(self._fill(pause, [_without_text(result)]))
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
                rank = pause.replica.rank_for(results[0].job.affinities[0])
                leg, pause.known = await in_worker(None, partial(_next_leg, results.pop()))
                if len(leg.prompt) - pause.known < FEWEST_SAVED:
                    return
                pause.ids = leg.prompt
                pause.done = pause.known
                try:
                    await _read(pause, replace(leg, rank=rank), patience)
                finally:
                    self.read[model] += pause.done - pause.known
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


def _without_text(result: Result) -> Result:
    """A pause may wait for minutes, and its prompt's text takes several times the memory of the ids."""
    prompt = replace(result.job.prompts[0], stretches=(), rendering="")
    return replace(result, job=replace(result.job, prompts=[prompt]))


def _hands_over(result: Result) -> bool:
    """Whether a reply ends a turn of some length. After a lone question, there is usually no next one."""
    conversation = result.job.request.conversation
    if conversation is None or conversation.ending != "reply" or len(result.replies) > 1:
        return False
    if result.replies[0].turn.calls or result.job.prompts[0].images or result.usage.total_tokens < FEWEST_SAVED:
        return False
    return any(message.role == "assistant" for message in conversation.messages)


def _key(request: GenerationRequest, model: str, before: Sequence[Message], text: str) -> bytes:
    """Of the pause after a turn with this text. It needs no store.

    Many conversations end a turn with "Done.", so the turn before counts too, with the ids of its calls. The other
    messages do not, since agents add reminders to them and take those out again.
    """
    turns = [message for message in before if message.role == "assistant"]
    last_turn = [(turn.text.strip(), [call.id for call in turn.calls]) for turn in turns[-1:]]
    facts = request.owner, request.cache_salt, model, last_turn, text.strip()
    return sha256(repr(facts).encode()).digest()


def _pause_before(request: GenerationRequest, model: str) -> bytes:
    if request.conversation:
        messages = request.conversation.messages
        for position in reversed(range(len(messages))):
            if messages[position].role == "assistant":
                return _key(request, model, messages[:position], messages[position].text)
    return b""


def _next_leg(result: Result) -> tuple[Leg, int]:
    """A leg that reads the start of the next prompt, and how many of its ids the reply has left in the cache."""
    job = result.job
    reply = result.replies[0]
    prompt = job.prompts[0]
    assert job.request.conversation
    conversation = replace(job.request.conversation, cache_scope=job.request.cache_scope)
    turn = Message("assistant", reply.turn.text, reply.turn.reasoning)
    if job.settings.store != "off":  # as it will be recalled
        anchor = anchor_of(job.codec.render(conversation, None, job.pool.vision).rendering)
        turn = replace(turn, spelling=spelling_of(reply, anchor, job), is_recalled=True)
    conversation = replace(conversation, messages=[*conversation.messages, turn])
    ids = next_prefix(job.codec.render, conversation, job.pool.vision)
    if len(ids) >= (job.pool.context_length or len(ids) + 1):
        ids = []
    return _reading_leg(job, ids), _shared_length([*prompt.ids, *reply.ids], ids)


def _shared_length(one: Iterable[int], other: Iterable[int]) -> int:
    length = 0
    for left, right in zip(one, other, strict=False):
        if left != right:
            break
        length += 1
    return length


def _reading_leg(job: Job, ids: Sequence[int]) -> Leg:
    """A router sends it where it sends the conversation, and loads no model for it."""
    sampling = Sampling({name: job.sampling[name] for name in ("cache_salt", "priority") if name in job.sampling})
    return Leg(ids, 1, sampling, headers=job.headers_of(0), is_failover=True)


async def _is_quiet(pause: _Pause) -> bool:
    """Wait until the server has been idle for a moment. Return whether reading ahead is still of use then."""
    replica = pause.replica
    while not pause.is_over and time.monotonic() - pause.began_at < STALE_SECONDS:
        remaining = QUIET_SECONDS - replica.activity.idle_seconds
        if remaining <= 0:
            return replica.state == "healthy"
        await asyncio.sleep(remaining)
    return False


async def _read(pause: _Pause, leg: Leg, patience: float) -> None:
    """Have the server read as much as it has time for. After it has given way, a reading goes on where it was."""
    replica = pause.replica
    for _ in range(MOST_TRIES):
        if not (await _is_quiet(pause) and replica.upstream and await replica.upstream.is_awake()):
            return
        if replica.upstream.kind == "llamacpp" and _has_lost_its_slot(pause):
            return
        if await _read_pieces(pause, replica.upstream, leg, patience):
            return


def _has_lost_its_slot(pause: _Pause) -> bool:
    """Whether to read would cost a later request on llama-server its cache.

    That server gives a request the slot with the longest common prefix. So a conversation with the same system prompt
    may have taken over this one's slot. The reading would take it back, and the server saves what a slot holds only if
    less than half of that is kept.
    """
    for prompt in pause.replica.activity.prompts_since(pause.began_at):
        if 2 * _shared_length(prompt, pause.ids) >= len(prompt):
            return True
    return False


async def _read_pieces(pause: _Pause, upstream: Upstream, leg: Leg, patience: float) -> bool:
    """Return False if that had to give way to a request."""
    activity = pause.replica.activity
    total = len(pause.ids)
    step = max(math.ceil((total - pause.known) / MOST_PIECES), SHORTEST_PIECE)
    while pause.done < total:
        if activity.idle_seconds < QUIET_SECONDS or pause.is_over:
            return False
        ids = Ids.of(pause.ids[: pause.done + step])
        told = await activity.do_spare_work(_send(upstream, replace(leg, prompt=ids), patience), ids)
        if told is None:
            return False
        if told.cached_tokens == 0 and pause.done > pause.known and pause.done >= SURELY_CACHED:
            break
        pause.done = len(ids)
    return True


async def _send(upstream: Upstream, leg: Leg, patience: float) -> Batch:
    """Return all that the server has told of the leg."""
    told = Batch([])

    def take(batch: Batch) -> str | None:
        if batch.cached_tokens is not None:
            told.cached_tokens = batch.cached_tokens
        return batch.finish

    async with asyncio.timeout(patience):
        with closing(upstream.request(leg)) as request:
            await request.read(take)
    return told


def _tokens_used(pause: _Pause, result: Result) -> int:
    """By the server's own count, where it gives one."""
    reply = result.replies[0]
    if pause.done == pause.known or reply.replica is not pause.replica:
        return 0
    if not starts_with(Ids.of(result.job.prompts[0].ids), Ids.of(pause.ids[: pause.done])):
        return 0
    cached = pause.done
    if reply.cached_tokens is not None:
        cached = min(cached, reply.cached_tokens)
    return max(cached - pause.known, 0)
