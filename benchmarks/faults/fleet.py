"""The processes of a run: a replica of each kind, and the gateway before them."""

import asyncio
import json
import os
import signal
import sys
from asyncio.subprocess import PIPE, Process
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO

from benchmarks.faults import HOST
from benchmarks.faults.census import Census
from tests.support.chat_model import write_chat_folder
from tests.support.fake_wires import KINDS
from tests.support.valkey import valkey_server
from tokenweir.upstream.transport import IDLE_SECONDS

# Shortened, so that a stall costs seconds and draws pings. All else is as shipped.
TIMES = {"first_token_timeout": 6, "token_timeout": 6, "ping_interval": 1, "health_interval": 1}
FROZEN_SECONDS = 15
STORE_DOWN_SECONDS = 3
SETTINGS = {"port": 0, "log_format": "json", "store_timeout": 10, **TIMES}


class Fleet:
    def __init__(self, folder: Path) -> None:
        self.kills = 0
        self.store_era = 0  # it is odd while the store is dead or has only just come back
        self._folder = folder
        self._stores = ExitStack()
        self._config, self._log = folder / "config.yaml", folder / "gateway.log"
        self._model = write_chat_folder(folder / "model")
        self._children: list[Process] = []
        self._replicas: dict[str, Process] = {}
        self._ports = dict.fromkeys(KINDS, 0)
        self._restarting = asyncio.Lock()

    async def start(self) -> int:
        """Return the gateway's port, once it is ready."""
        self._store = self._stores.enter_context(valkey_server())
        await asyncio.gather(*map(self._start_replica, KINDS))
        upstreams = [{"url": f"http://{HOST}:{port}"} for port in self._ports.values()]
        settings = SETTINGS | {"store": self._store.url}
        self._config.write_text(json.dumps({"server": settings, "models": [{"upstreams": upstreams}]}))
        with self._log.open("wb") as log:
            self._gateway = await self._spawn("census", "serve", "--config", self._config, log=log)
        while not (ready := [entry for entry in self.log() if entry["message"].startswith("ready at")]):
            if self._gateway.returncode is not None:
                raise RuntimeError(f"the gateway did not start:\n{self._log.read_text()}")
            await asyncio.sleep(0.1)
        return int(ready[0]["message"].rpartition(":")[2])

    async def stop(self) -> None:
        self._stores.close()
        for child in self._children:
            await _kill(child)

    async def kill_and_restart(self, kind: str) -> None:
        async with self._restarting:
            await _kill(self._replicas[kind])
            self.kills += 1
            await self._start_replica(kind)

    async def freeze(self, kind: str) -> None:
        async with self._restarting:
            self._replicas[kind].send_signal(signal.SIGSTOP)
            await asyncio.sleep(FROZEN_SECONDS)
            self._replicas[kind].send_signal(signal.SIGCONT)

    async def kill_and_restart_store(self) -> None:
        self.store_era += 1
        self._store.kill()
        await asyncio.sleep(STORE_DOWN_SECONDS)
        self._store = self._stores.enter_context(valkey_server(self._store.port))
        await asyncio.sleep(STORE_DOWN_SECONDS)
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
        """A line that is not JSON went around the gateway's logging, as a warning of Python's does."""
        lines = self._log.read_text().split("\n")[:-1]
        return [json.loads(line) if line.startswith("{") else {"level": "error", "message": line} for line in lines]

    async def _census(self) -> Census:
        await asyncio.sleep(0.2)
        self._gateway.send_signal(signal.SIGUSR1)
        return Census(**json.loads(await self._gateway.stdout.readline()))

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


async def _kill(child: Process) -> None:
    with suppress(ProcessLookupError):
        child.kill()
    await child.wait()
