"""tokenweir as a team runs it: two gateways on one Valkey, with a key that has every limit and one that has none."""

import shutil
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import replace

from benchmarks.speed.gateways import Tokenweir, free_port
from benchmarks.speed.process import pinned
from benchmarks.speed.rig import Rig, Workshop, until_serving
from benchmarks.speed.upstream.engine import Engine, Wire
from tests.support.valkey import valkey_server

UNLIMITED_KEY = "unlimited"
LIMITED_KEY = "limited"
# They are accounted for, and never reached.
_LIMITS = {"max_streams": 4096, "requests_per_minute": 10**7, "tokens_per_minute": 10**9}
_KEYS = [{"name": UNLIMITED_KEY, "key": UNLIMITED_KEY}, {"name": LIMITED_KEY, "key": LIMITED_KEY, **_LIMITS}]


def has_valkey() -> bool:
    return bool(shutil.which("valkey-server") or shutil.which("redis-server"))


@asynccontextmanager
async def team_rig(workshop: Workshop, gateway: Tokenweir, wire: Wire) -> AsyncIterator[Rig]:
    """The first gateway's rig, with the second's as its `peer`. Valkey shares the core of the load."""
    engine = Engine(wire)
    server, url = await wire.listen(workshop.model, engine.admit)
    async with AsyncExitStack() as stack:
        stack.enter_context(closing(server))
        store = stack.enter_context(valkey_server())
        # A store that is late would be passed over, and look cheap.
        gateway = gateway.with_settings(store=store.url, store_timeout=10, api_keys=_KEYS)
        rigs = []
        for core in (workshop.core, workshop.second_core):
            port = free_port()
            command = gateway.command(port, url, workshop.model, workshop.scratch)
            process = await stack.enter_async_context(pinned(command, core, workshop.scratch / f"team-{port}.log"))
            rigs.append(Rig(gateway, process, port, engine, workshop.workload, api_key=UNLIMITED_KEY))
            await until_serving(rigs[-1])
        first, second = rigs
        yield replace(first, peer=second)
