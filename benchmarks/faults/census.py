"""The `tokenweir` command with one addition: on SIGUSR1 it prints what the process holds, as a line of JSON."""

import asyncio
import gc
import json
import os
import signal
import sys
from dataclasses import asdict, dataclass
from pathlib import Path

from tokenweir.cli import app
from tokenweir.generation.job import Job
from tokenweir.memo import Memo


@dataclass(frozen=True)
class Census:
    tasks: int
    sockets: int  # but for those to the store, whose pool keeps what it once needed
    jobs: int  # requests that something still refers to
    python_blocks: int
    resident_mib: float


def _sockets() -> set[int]:
    return {file.stat().st_ino for file in Path("/proc/self/fd").iterdir() if file.is_socket()}


def _sockets_to(port: int) -> set[int]:
    rows = map(str.split, Path("/proc/self/net/tcp").read_text().splitlines()[1:])
    return {int(row[9]) for row in rows if row[2].endswith(f":{port:04X}")}


def take_census() -> Census:
    gc.unfreeze()  # or what the start-up made would be hidden
    for cache in (thing for thing in gc.get_objects() if type(thing) is Memo):
        cache.clear()  # it has a bound of its own, which a run is too short to reach
    gc.collect()
    resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
    return Census(
        tasks=len(asyncio.all_tasks()),
        sockets=len(_sockets() - _sockets_to(int(os.environ["STORE_PORT"]))),
        jobs=sum(type(thing) is Job for thing in gc.get_objects()),
        python_blocks=sys.getallocatedblocks(),
        resident_mib=round(resident_pages * os.sysconf("SC_PAGESIZE") / 2**20, 1),
    )


if __name__ == "__main__":
    signal.signal(signal.SIGUSR1, lambda *_: print(json.dumps(asdict(take_census())), flush=True))
    app()
