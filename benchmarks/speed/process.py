"""A child process on one core, and what the kernel knows of its CPU time and memory."""

import asyncio
import os
import signal
import subprocess
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path

GRACE_SECONDS = 15  # enough for a profiler to write its file
QUIET_SECONDS = 0.03
OFFLINE = {"HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "1"}


class Process:
    """Figures are summed over the child and its descendants, so a wrapper around it hides nothing."""

    def __init__(self, child: subprocess.Popen[bytes]) -> None:
        self._child = child

    @property
    def alive(self) -> bool:
        return self._child.poll() is None

    def cpu_seconds(self) -> float:
        """User and system time of all threads. The CPU clock counts nanoseconds, where /proc counts 10 ms ticks."""
        return sum(time.clock_gettime(_cpu_clock(pid)) for pid in _family(self._child.pid))

    def peak_kib(self) -> int:
        lines = (line for pid in _family(self._child.pid) for line in _proc(pid, "status").read_text().splitlines())
        return sum(int(line.split()[1]) for line in lines if line.startswith("VmHWM:"))

    def reset_peak(self) -> None:
        """Lower the peak to what is resident now."""
        for pid in _family(self._child.pid):
            _proc(pid, "clear_refs").write_text("5")

    async def until_idle(self) -> None:
        """Wait until the process has worked off whatever it was sent. The caller sets the time limit."""
        while True:
            before = self.cpu_seconds()
            await asyncio.sleep(QUIET_SECONDS)
            if self.cpu_seconds() - before < QUIET_SECONDS / 100:
                return


@asynccontextmanager
async def pinned(command: Sequence[str], core: int, log: Path) -> AsyncIterator[Process]:
    with log.open("wb") as sink:
        child = subprocess.Popen(
            ["taskset", "--cpu-list", str(core), *command],
            env=os.environ | OFFLINE,
            stdin=subprocess.DEVNULL,
            stdout=sink,
            stderr=sink,
            start_new_session=True,  # a group of its own, which its id names
        )
    try:
        yield Process(child)
    finally:
        try:
            _signal_group(child, signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                await asyncio.to_thread(child.wait, GRACE_SECONDS)
        finally:
            _signal_group(child, signal.SIGKILL)


def _signal_group(child: subprocess.Popen[bytes], number: signal.Signals) -> None:
    with suppress(ProcessLookupError):
        os.killpg(child.pid, number)


def _family(pid: int) -> list[int]:
    children = _proc(pid, f"task/{pid}/children").read_text().split()
    return [pid, *(descendant for child in children for descendant in _family(int(child)))]


def _proc(pid: int, name: str) -> Path:
    return Path("/proc", str(pid), name)


def _cpu_clock(pid: int) -> int:
    """What C's `clock_getcpuclockid` returns. Python does not offer it."""
    return ~pid << 3 | 2
