"""A running gateway, with a mock upstream behind it and clients in front."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, closing
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

from benchmarks.speed import BenchError
from benchmarks.speed.client import Client
from benchmarks.speed.gateways import Gateway, free_port
from benchmarks.speed.model import Model
from benchmarks.speed.process import Process, pinned
from benchmarks.speed.upstream.engine import Batch, Engine, Wire
from benchmarks.speed.workload import QUESTION, Reply, Workload, chat_request

SHORT_REQUEST = chat_request([QUESTION])
START_SECONDS = 30
CONNECTIONS_AT_ONCE = 64  # smg's listen queue holds 128, and each overflow costs a second


@dataclass
class Rig:
    gateway: Gateway
    process: Process
    port: int
    engine: Engine
    workload: Workload
    seeds: Iterator[int] = field(default_factory=count)  # for input that this process has not seen yet
    api_key: str | None = None
    peer: "Rig | None" = None  # a second gateway before the same upstream

    @asynccontextmanager
    async def clients(self, number: int) -> AsyncIterator[list[Client]]:
        with ExitStack() as stack:
            clients: list[Client] = []
            while len(clients) < number:
                clients.append(stack.enter_context(closing(await Client.connect(self.port, self.api_key))))
                if len(clients) % CONNECTIONS_AT_ONCE == 0:
                    await asyncio.sleep(0.01)
            yield clients

    @asynccontextmanager
    async def wave(
        self, clients: list[Client], reply: Reply, lead: int, request: bytes = SHORT_REQUEST
    ) -> AsyncIterator[Batch]:
        """One request from each client.

        The block starts once every stream has been sent `lead` tokens. After it, whatever is left of the reply is sent
        at once, and every response is checked.
        """
        batch = self.engine.expect(reply, len(clients), lead)
        responses = [client.ask(request) for client in clients]
        # A refused request never reaches the upstream, so the batch would not fill.
        await asyncio.wait([batch.full, *responses], return_when=asyncio.FIRST_COMPLETED)
        for response in responses:
            if response.done():
                response.result()
        await batch.full
        yield batch
        batch.burst_to(len(reply))
        for body in [await response for response in responses]:
            self.gateway.check(body, reply)

    async def rehearse(self, reply: Reply, streams: int = 1) -> None:
        """Check the gateway's answer, and warm it up, before anything is timed."""
        async with self.clients(streams) as clients, self.wave(clients, reply, lead=len(reply)):
            pass


@dataclass(frozen=True)
class Workshop:
    """What all rigs of a run have in common."""

    model: Model
    workload: Workload
    core: int
    second_core: int  # for a second gateway
    scratch: Path

    @asynccontextmanager
    async def rig(self, gateway: Gateway, wire: Wire) -> AsyncIterator[Rig]:
        engine, port = Engine(wire), free_port()
        server, url = await wire.listen(self.model, engine.admit)
        log = self.scratch / f"{gateway.name}-{port}.log"
        with closing(server):
            async with pinned(gateway.command(port, url, self.model, self.scratch), self.core, log) as process:
                rig = Rig(gateway, process, port, engine, self.workload)
                await until_serving(rig)
                yield rig


async def until_serving(rig: Rig) -> None:
    """Gateways differ in what their health routes promise, so the test is a real request."""
    reply = rig.workload.reply(30, call=True)
    failure: Exception | str = "no answer"
    try:
        async with asyncio.timeout(START_SECONDS):
            while rig.process.alive:
                try:
                    return await rig.rehearse(reply)
                except (OSError, BenchError) as error:
                    failure = error
                    await asyncio.sleep(0.1)
    except TimeoutError:
        pass
    raise BenchError(f"did not start: {failure}")
