"""Waiting that can be given up: for a block of async code, and for work in a thread."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from contextvars import ContextVar, copy_context
from types import TracebackType
from typing import Self, TypeVar

T = TypeVar("T")

_abandoned: ContextVar[threading.Event | None] = ContextVar("abandoned", default=None)


class Interruptible:
    """A `with` block that a callback or another task can end. The block then raises the error that it is given."""

    def __init__(self) -> None:
        self._task: asyncio.Task[object] | None = None
        self._cause: Exception | None = None

    def interrupt(self, cause: Exception) -> None:
        """Outside the block, this does nothing."""
        if self._task and not self._cause:
            self._cause = cause
            self._task.cancel()

    def __enter__(self) -> Self:
        self._task = asyncio.current_task()
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        task = self._task
        self._task = None
        try:
            if task and self._cause and task.uncancel() == 0 and isinstance(error, asyncio.CancelledError):
                error.__traceback__ = None  # a task group's frame holds the error, and that cycle would keep the prompt
                raise self._cause from None
        finally:
            self._cause = None


class Abandoned(BaseException):
    """Nobody waits for a thread's work any more. It is no `Exception`, so that nothing takes it for a failure."""


def stop_if_abandoned() -> None:
    """Long work calls this now and then, since a thread cannot be stopped from outside."""
    abandoned = _abandoned.get()
    if abandoned and abandoned.is_set():
        raise Abandoned


async def in_worker(workers: Executor | None, work: Callable[[], T]) -> T:
    """Do work in a thread. If the waiting is cancelled, the work ends at its next `stop_if_abandoned`."""
    abandoned = threading.Event()
    context = copy_context()
    context.run(_abandoned.set, abandoned)
    try:
        return await asyncio.get_running_loop().run_in_executor(workers, context.run, work)
    finally:
        abandoned.set()


async def in_background(work: Callable[[], T]) -> T:
    """Like `asyncio.to_thread`, but Ctrl-C does not have to wait for a download to end."""
    future: Future[T] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)
