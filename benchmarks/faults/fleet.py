"""The processes of a run: a replica of each kind, the store, the gateways, and nginx if there are several."""

import asyncio
import json
import os
import signal
import sys
import time
from asyncio.subprocess import PIPE, Process
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO

from benchmarks.faults import HOST
from benchmarks.faults.census import Census
from tests.support.chat_model import write_chat_folder
from tests.support.fake_wires import KINDS
from tests.support.nginx import find_nginx, nginx_before
from tests.support.valkey import valkey_server
from tokenweir.server.quotas import LEASE_SECONDS, RENEWALS_IN_A_LEASE
from tokenweir.upstream.transport import IDLE_SECONDS

# Shortened, so that a stall costs seconds and draws pings. All else is as shipped.
TIMES = {"first_token_timeout": 6, "token_timeout": 6, "ping_interval": 1, "health_interval": 1}
FROZEN_SECONDS = 15
STORE_DOWN_SECONDS = 3
# A gateway finds the store again at its next renewal, and puts its leases back.
STORE_SETTLING_SECONDS = 2 * LEASE_SECONDS / RENEWALS_IN_A_LEASE
SETTINGS = {"log_format": "json", "store_timeout": 10, **TIMES}


class Fleet:
    def __init__(self, folder: Path) -> None:
        self.gateway_kills: list[float] = []  # their times
        self.store_era = 0  # it is odd while the store is dead or has only just come back
        self._replica_kills = 0
        self._folder = folder
        self._servers = ExitStack()
        self._config = folder / "config.yaml"
        self._logs: list[Path] = []
        self._gateways: dict[int, Process] = {}  # by port
        self._model = write_chat_folder(folder / "model")
        self._children: list[Process] = []
        self._replicas: dict[str, Process] = {}
        self._ports = dict.fromkeys(KINDS, 0)
        self._restarting = asyncio.Lock()

    async def start(self, gateways: int = 1, keys: Sequence[object] = ()) -> int:
        """Return the port for clients, once every gateway is ready."""
        if gateways > 1:
            find_nginx()
        self._store = self._servers.enter_context(valkey_server())
        await asyncio.gather(*map(self._start_replica, KINDS))
        upstreams = [{"url": f"http://{HOST}:{port}"} for port in self._ports.values()]
        settings = SETTINGS | {"store": self._store.url, "api_keys": keys}
        self._config.write_text(json.dumps({"server": settings, "models": [{"upstreams": upstreams}]}))
        ports = await asyncio.gather(*(self._start_gateway(0) for _ in range(gateways)))
        if gateways == 1:
            return ports[0]
        return self._servers.enter_context(nginx_before(ports))

    async def stop(self) -> None:
        self._servers.close()
        for child in self._children:
            await _kill(child)

    async def kill_and_restart(self, kind: str) -> None:
        async with self._restarting:
            await _kill(self._replicas[kind])
            self._replica_kills += 1
            await self._start_replica(kind)

    async def kill_and_restart_gateway(self, number: int) -> None:
        port = list(self._gateways)[number]
        self.gateway_kills.append(time.monotonic())
        await _kill(self._gateways[port])
        await self._start_gateway(port)

    def has_killed_a_gateway_since(self, moment: float) -> bool:
        """Or just before it, when nginx may not yet have seen its connections close."""
        return any(killed_at > moment - 1 for killed_at in self.gateway_kills)

    def has_store_been_up(self, since_era: int) -> bool:
        return since_era % 2 == 0 and since_era == self.store_era

    def counts(self) -> dict[str, int]:
        killed = {"replicas": self._replica_kills, "gateways": len(self.gateway_kills), "stores": self.store_era // 2}
        return {f"{name} killed": count for name, count in killed.items()}

    async def freeze(self, kind: str) -> None:
        async with self._restarting:
            self._replicas[kind].send_signal(signal.SIGSTOP)
            await asyncio.sleep(FROZEN_SECONDS)
            self._replicas[kind].send_signal(signal.SIGCONT)

    async def kill_and_restart_store(self) -> None:
        self.store_era += 1
        self._store.kill()
        await asyncio.sleep(STORE_DOWN_SECONDS)
        self._store = self._servers.enter_context(valkey_server(self._store.port))
        await asyncio.sleep(STORE_SETTLING_SECONDS)
        self.store_era += 1

    def take_splits(self, number: int) -> list[int]:
        """For each leg of a request whose prompt had a token split for llama.cpp, how many tokens that had added."""
        notes = self._folder / f"split-{number}"
        splits = list(map(int, notes.read_text().split())) if notes.exists() else []
        notes.unlink(missing_ok=True)
        return splits

    async def census_at_rest(self) -> Census:
        """The least of several, since a health check may be under way during any one."""
        await asyncio.sleep(IDLE_SECONDS)  # for unused connections to the replicas to expire
        counts = [await self._census() for _ in range(3)]
        return min(counts, key=lambda census: census.tasks + census.sockets)

    def log(self) -> list[dict]:
        return [entry for file in self._logs for entry in _entries_of(file)]

    async def _census(self) -> Census:
        (gateway,) = self._gateways.values()
        await asyncio.sleep(0.2)
        gateway.send_signal(signal.SIGUSR1)
        return Census(**json.loads(await gateway.stdout.readline()))

    async def _start_gateway(self, port: int) -> int:
        file = self._folder / f"gateway-{len(self._logs)}.log"
        self._logs.append(file)
        with file.open("wb") as log:
            gateway = await self._spawn("census", "serve", "--config", self._config, "--port", port, log=log)
        while not (ready := [entry for entry in _entries_of(file) if entry["message"].startswith("ready at")]):
            if gateway.returncode is not None:
                raise RuntimeError(f"the gateway did not start:\n{file.read_text()}")
            await asyncio.sleep(0.1)
        port = int(ready[0]["message"].rpartition(":")[2])
        self._gateways[port] = gateway
        return port

    async def _start_replica(self, kind: str) -> None:
        self._replicas[kind] = child = await self._spawn("replica", kind, self._model, self._ports[kind])
        self._ports[kind] = int(await child.stdout.readline())

    async def _spawn(self, module: str, *arguments: object, log: IO[bytes] | None = None) -> Process:
        command = [sys.executable, "-m", f"{__package__}.{module}", *map(str, arguments)]
        offline = os.environ | {"HF_HUB_OFFLINE": "1"}  # writing the model's folder has filled the cache
        variables = offline | {"STORE_PORT": str(self._store.port)}
        child = await asyncio.create_subprocess_exec(*command, stdin=PIPE, stdout=PIPE, stderr=log, env=variables)
        self._children.append(child)
        return child


def _entries_of(log: Path) -> list[dict]:
    entries = []
    for line in log.read_text().split("\n")[:-1]:
        if line.startswith("{"):
            entries.append(json.loads(line))
        else:  # it went around the gateway's logging, as a warning of Python's does
            entries.append({"level": "error", "message": line})
    return entries


async def _kill(child: Process) -> None:
    with suppress(ProcessLookupError):
        child.kill()
    await child.wait()
