"""Timeouts that cost next to nothing per token: the deadline moves often, and the timer behind it seldom."""

import asyncio
import math
from types import TracebackType

from tokenweir.errors import RequestError, UpstreamError


class Watchdog:
    """Interrupts the task that it watches, at the deadline or on demand. Its `with` block then raises the cause."""

    def __init__(self) -> None:
        self.watched: asyncio.Task[object] | None = None  # set it to None while the wait is not the upstream's fault
        self.heard_at = 0.0
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._seconds = self._deadline = self._alarm = math.inf
        self._aborted: RequestError | None = None
        self._interruption: tuple[asyncio.Task[object], RequestError] | None = None

    def watch(self, seconds: float | None) -> None:
        """Watch the current task for so long from now, or with None, up to the last deadline."""
        if self._aborted:
            raise self._aborted
        self.watched = asyncio.current_task(self._loop)
        if seconds:
            self._seconds, self._deadline = seconds, self._loop.time() + seconds
        if self._deadline < self._alarm:
            self._set_alarm()

    def abort(self, error: RequestError) -> None:
        """Fail this wait and every later one."""
        self._aborted = error
        self.interrupt(error)

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type[BaseException] | None, _: BaseException | None, __: TracebackType | None) -> None:
        self.watched = None
        self._clear_alarm()
        if self._interruption:
            (task, error), self._interruption = self._interruption, None
            if task.uncancel() == 0 and kind is asyncio.CancelledError:
                raise error from None

    def _set_alarm(self) -> None:
        self._clear_alarm()
        self._alarm, self._timer = self._deadline, self._loop.call_at(self._deadline, self._ring)

    def _clear_alarm(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer, self._alarm = None, math.inf

    def _ring(self) -> None:
        if self.watched and self._deadline > self._alarm:
            self._set_alarm()
        else:
            self._clear_alarm()
            self.interrupt(UpstreamError(f"the model server sent no token for {self._seconds:g} s", status=504))

    def interrupt(self, error: RequestError) -> None:
        if self.watched and not self._interruption:
            self._interruption = self.watched, error
            self.watched.cancel()
