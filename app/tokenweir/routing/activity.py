"""What this gateway has a server doing, and the spare work that fills its pauses."""

import asyncio
import time
from collections import deque
from collections.abc import Coroutine
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from tokenweir.model.ids import Ids

T = TypeVar("T")

PROMPTS_KEPT = 4  # as many as llama-server has slots by default


class Activity:
    """The requests on one server, whichever of its models they are for."""

    def __init__(self) -> None:
        self.requests = 0
        self._idle_since = 0.0
        self._spare_work: asyncio.Task[Any] | None = None
        self._spare_ids = Ids.of([])
        self._prompts: deque[tuple[float, Ids]] = deque(maxlen=PROMPTS_KEPT)  # the latest, and when each was sent

    @property
    def idle_seconds(self) -> float:
        if self.requests or self._spare_work:
            return 0
        return time.monotonic() - self._idle_since

    def prompts_since(self, moment: float) -> list[Ids]:
        return [prompt for sent_at, prompt in self._prompts if sent_at > moment]

    async def begin(self, prompt: Ids | None) -> None:
        """Count a request in, until `end`. Spare work gives way to it, unless that is reading this prompt's start.

        Then the request waits: llama-server would give it another slot, and read the same ids a second time.
        """
        self.requests += 1
        if prompt:
            self._prompts.append((time.monotonic(), prompt))
        if self._spare_work is None:
            return
        if not (prompt and starts_with(prompt, self._spare_ids)):
            self._spare_work.cancel()
        await asyncio.wait([self._spare_work])  # if it was cancelled, so that its socket closes before ours opens

    def end(self) -> None:
        self.requests -= 1
        self._idle_since = time.monotonic()

    async def do_spare_work(self, work: Coroutine[Any, Any, T], ids: Ids) -> T | None:
        """Have an idle server read these ids. Return None if that had to give way to a request."""
        task = self._spare_work = asyncio.create_task(work)
        self._spare_ids = ids
        try:
            await asyncio.wait([task])
        finally:
            task.cancel()
            self._spare_work = None
            self._spare_ids = Ids.of([])
        if task.cancelled():
            return None
        result: T = task.result()
        return result


def starts_with(prompt: Ids, start: Ids) -> bool:
    """Without making numbers of either. The comma keeps an id from passing for the first digits of another."""
    return (prompt.items + b",").startswith(start.items + b",")


_by_server: WeakValueDictionary[str, Activity] = WeakValueDictionary()


def activity_at(label: str) -> Activity:
    """The one that all replicas on a server share. A label is the server's URL, and perhaps `#` and a model."""
    return _by_server.setdefault(label.partition("#")[0], Activity())
