"""What this gateway has a server doing, and the spare work that fills its pauses."""

import asyncio
import time
from collections.abc import Coroutine
from typing import Any
from weakref import WeakValueDictionary

from tokenweir.model.ids import Ids


class Activity:
    """The requests on one server, whichever of its models they are for."""

    def __init__(self) -> None:
        self.requests = 0
        self._idle_since = 0.0
        self._spare_work: asyncio.Task[Any] | None = None
        self._spare_ids = Ids.of([])

    @property
    def idle_seconds(self) -> float:
        if self.requests or self._spare_work:
            return 0
        return time.monotonic() - self._idle_since

    async def begin(self, prompt: Ids | None) -> None:
        """Count a request in, until `end`. Spare work gives way to it, unless that is reading this prompt's start.

        Then the request waits: llama-server would give it another slot, and read the same ids a second time.
        """
        self.requests += 1
        if self._spare_work is None:
            return
        if not (prompt and prompt.items.startswith(self._spare_ids.items)):
            self._spare_work.cancel()
        await asyncio.wait([self._spare_work])  # if it was cancelled, so that its socket closes before ours opens

    def end(self) -> None:
        self.requests -= 1
        self._idle_since = time.monotonic()

    async def do_spare_work(self, work: Coroutine[Any, Any, None], ids: Ids) -> bool:
        """Have an idle server read these ids. Return False if that had to give way to a request."""
        task = self._spare_work = asyncio.create_task(work)
        self._spare_ids = ids
        try:
            await asyncio.wait([task])
        finally:
            task.cancel()
            self._spare_work = None
            self._spare_ids = Ids.of([])
        if task.cancelled():
            return False
        task.result()
        return True


_by_server: WeakValueDictionary[str, Activity] = WeakValueDictionary()


def activity_at(label: str) -> Activity:
    """The one that all replicas on a server share. A label is the server's URL, and perhaps `#` and a model."""
    return _by_server.setdefault(label.partition("#")[0], Activity())
