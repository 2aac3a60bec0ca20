"""Timeouts that cost next to nothing per token: the deadline moves often, and the timer behind it seldom."""

import asyncio
import math
from types import TracebackType

from tokenweir.errors import RequestError, UpstreamError


class Watchdog:
    """Interrupts the wait inside its `with` block, at the deadline or on demand."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._task: asyncio.Task[object] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._seconds = self._deadline = self._alarm = math.inf
        self._aborted: RequestError | None = None
        self._interruption: RequestError | None = None

    def allow(self, seconds: float) -> None:
        self._seconds, self._deadline = seconds, self._loop.time() + seconds

    def abort(self, error: RequestError) -> None:
        """Fail this wait and every later one."""
        self._aborted = error
        self._interrupt(error)

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer, self._alarm = None, math.inf

    def __enter__(self) -> None:
        if self._aborted:
            raise self._aborted
        self._task = asyncio.current_task(self._loop)
        if self._deadline < self._alarm:
            self._set_alarm()

    def __exit__(self, kind: type[BaseException] | None, _: BaseException | None, __: TracebackType | None) -> None:
        task, self._task = self._task, None
        if self._interruption and task:
            error, self._interruption = self._interruption, None
            if task.uncancel() == 0 and kind is asyncio.CancelledError:
                raise error from None

    def _set_alarm(self) -> None:
        self.close()
        self._alarm, self._timer = self._deadline, self._loop.call_at(self._deadline, self._ring)

    def _ring(self) -> None:
        if self._task and self._deadline > self._alarm:
            self._set_alarm()
        else:
            self.close()
            self._interrupt(UpstreamError(f"the model server sent no token for {self._seconds:g} s", status=504))

    def _interrupt(self, error: RequestError) -> None:
        if self._task and not self._interruption:
            self._interruption = error
            self._task.cancel()
