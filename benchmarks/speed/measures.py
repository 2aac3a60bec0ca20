"""How each figure is taken. CPU time is the gateway's alone, so a slow client or mock adds nothing to it."""

import re
import statistics
import time
from collections.abc import Iterable, Iterator
from contextlib import AsyncExitStack, contextmanager
from dataclasses import replace
from itertools import pairwise

from benchmarks.speed.process import Process
from benchmarks.speed.rig import SHORT_REQUEST, Rig
from benchmarks.speed.team import LIMITED_KEY
from benchmarks.speed.upstream.engine import STEP_SECONDS, STREAMS_PER_STEP
from benchmarks.speed.workload import QUESTION, chat_request

BURST_SECONDS = 0.7
MOST_BURSTS = 50
OVERLOAD_STREAMS = 2048  # more than two cores can carry


class Meter:
    """Adds up the CPU time of chosen stretches, and the tokens that were sent in them."""

    def __init__(self, process: Process) -> None:
        self._process = process
        self._seconds = 0.0
        self._tokens = 0

    @contextmanager
    def counting(self, tokens: int) -> Iterator[None]:
        before = self._process.cpu_seconds()
        yield
        self._seconds += self._process.cpu_seconds() - before
        self._tokens += tokens

    @property
    def microseconds_per_token(self) -> float:
        return self._seconds / self._tokens * 1e6


async def paced(rig: Rig) -> float:
    """Whole requests, set-up included, with each token in a write of its own."""
    reply, meter = rig.workload.reply(180, call=True), Meter(rig.process)
    await rig.rehearse(reply, streams=8)
    async with rig.clients(STREAMS_PER_STEP) as clients:
        with meter.counting(len(clients) * len(reply)):
            async with rig.wave(clients, reply, lead=1) as batch:
                await batch.pace(batch.remaining)
    return meter.microseconds_per_token


async def gap(rig: Rig) -> float:
    """Milliseconds between two reads of a paced stream, at the 99th percentile."""
    reply = rig.workload.reply(180, call=False)
    async with rig.clients(STREAMS_PER_STEP) as clients, rig.wave(clients, reply, reply.through_first_word) as batch:
        await rig.process.until_idle()
        for client in clients:
            client.arrivals.clear()
        await batch.pace(batch.remaining)
    gaps = [later - earlier for client in clients for earlier, later in pairwise(client.arrivals)]
    return statistics.quantiles(gaps, n=100)[-1] * 1000


async def burst(rig: Rig, *, call: bool, is_strict: bool = False) -> float:
    """Whole requests, set-up included, with all of a reply's events in one write."""
    reply, meter = rig.workload.reply(2000, call=call), Meter(rig.process)
    await rig.rehearse(reply)
    deadline = time.monotonic() + BURST_SECONDS
    async with rig.clients(16) as clients:
        for _ in range(MOST_BURSTS):
            with meter.counting(len(clients) * len(reply)):
                async with rig.wave(clients, reply, len(reply), chat_request([QUESTION], is_strict)):
                    pass
            if time.monotonic() > deadline:
                break
    return meter.microseconds_per_token


async def first_token(rig: Rig) -> float:
    return await _milliseconds_to_first_word(rig, [SHORT_REQUEST] * 100)


async def first_token_of_next_turn(rig: Rig) -> float:
    """Each timed request is the one before it plus new messages, so no cache has seen all of it."""
    turns = rig.workload.turns(128_000, count=8, seed=next(rig.seeds))
    return await _milliseconds_to_first_word(rig, [chat_request(messages) for messages in turns])


async def first_token_in_a_loop(rig: Rig, turns: int, tokens_each: int) -> float:
    """The median over the last 8 turns of a tool loop that went through this gateway, which so remembers them all."""
    reply, seconds = rig.workload.reply(tokens_each // 2, call=True), []
    messages = [QUESTION]
    async with rig.clients(1) as clients:
        for _ in range(turns):
            async with rig.wave(clients, reply, reply.through_first_word, chat_request(messages)):
                seconds.append(await clients[0].first_word)
            given = re.search(rb'"id":"(call_\w+)"', clients[0].body)  # the relay gives none
            call_id = given[1].decode() if given else f"call_{next(rig.seeds)}"
            messages += rig.workload.sent_back(reply, call_id, tokens_each // 2)
    return statistics.median(seconds[-8:]) * 1000


async def first_token_per_turn(rig: Rig, turns: int) -> float:
    return await first_token_in_a_loop(rig, turns, tokens_each=120) / turns * 1000


async def _milliseconds_to_first_word(rig: Rig, requests: Iterable[bytes]) -> float:
    """The median over all requests but the first, which is the rehearsal."""
    reply, seconds = rig.workload.reply(20, call=False), []
    async with rig.clients(1) as clients:
        for request in requests:
            async with rig.wave(clients, reply, reply.through_first_word, request):
                seconds.append(await clients[0].first_word)
    return statistics.median(seconds[1:]) * 1000


async def memory(rig: Rig) -> float:
    """KiB per stream: peak resident memory less that of the warm process, which must never have carried a crowd."""
    streams, reply = 1000, rig.workload.reply(6, call=False)
    await rig.rehearse(reply, streams=8)
    rig.process.reset_peak()
    warm = rig.process.peak_kib()
    async with rig.clients(streams) as clients, rig.wave(clients, reply, lead=1) as batch:
        await batch.pace(batch.remaining)
    return (rig.process.peak_kib() - warm) / streams


async def cost_at_length(rig: Rig, tokens: int) -> float:
    """Paced tokens in the middle of the reasoning, the text and the argument; the rest goes by untimed.

    Set-up is left out, since a longer reply would spread it thinner and so hide a cost that grows.
    """
    steps, reply, meter = 15, rig.workload.reply(tokens, call=True), Meter(rig.process)
    await rig.rehearse(reply)
    async with rig.clients(32) as clients, rig.wave(clients, reply, lead=1) as batch:
        for sixths in (1, 3, 5):
            batch.burst_to(len(reply) * sixths // 6)
            await rig.process.until_idle()
            with meter.counting(len(clients) * steps):
                await batch.pace(steps)
    return meter.microseconds_per_token


async def cost_at_streams(rig: Rig, streams: int) -> float:
    """The same tokens per step and per second, spread over that many open streams. Set-up is left out."""
    tokens_each, reply, meter = (
        50 * STREAMS_PER_STEP // streams,
        rig.workload.reply(110, call=False),
        Meter(rig.process),
    )
    await rig.rehearse(reply)
    async with rig.clients(streams) as clients, rig.wave(clients, reply, reply.through_first_word) as batch:
        await rig.process.until_idle()
        with meter.counting(streams * tokens_each):
            await batch.pace(tokens_each)
    return meter.microseconds_per_token


async def first_token_with_key(rig: Rig, key: str) -> float:
    return await first_token(replace(rig, api_key=key))


async def cost_of_request(rig: Rig, key: str) -> float:
    """Microseconds of the gateway's CPU for a whole short request, so with what it tells the store at the end."""
    requests = 100
    before = rig.process.cpu_seconds()
    await _milliseconds_to_first_word(replace(rig, api_key=key), [SHORT_REQUEST] * requests)
    return (rig.process.cpu_seconds() - before) / requests * 1e6


async def streams_carried(rig: Rig, gateways: int) -> float:
    """How many streams could each get 50 tokens a second, every token in a write of its own.

    More are offered than the gateways can carry. One that falls behind puts several tokens into a write, so it is the
    clients' reads that are counted, and not the tokens.
    """
    rigs = [replace(each, api_key=LIMITED_KEY) for each in (rig, rig.peer)[:gateways]]
    reply = rig.workload.reply(110, call=False)
    async with AsyncExitStack() as stack:
        clients = []
        for each in rigs:
            clients += await stack.enter_async_context(each.clients(OVERLOAD_STREAMS // gateways))
        async with rig.wave(clients, reply, reply.through_first_word) as batch:
            for each in rigs:
                await each.process.until_idle()
            started_at = time.perf_counter()
            await batch.pace(batch.remaining - 1, OVERLOAD_STREAMS)
            ended_at = time.perf_counter()
    reads = sum(started_at < arrival <= ended_at for client in clients for arrival in client.arrivals)
    return reads / (ended_at - started_at) * STEP_SECONDS
