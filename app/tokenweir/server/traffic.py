"""The replies in progress: how many there may be, and what becomes of them at shutdown."""

from tokenweir.errors import RequestError
from tokenweir.generation.job import Job


class Traffic:
    def __init__(self, limit: int) -> None:
        self.streams = 0
        self.is_draining = False
        self._limit = limit
        self._jobs: set[Job] = set()

    def check_room(self, streams: int) -> None:
        if self.is_draining:
            raise _shutting_down()
        if streams > self._limit:
            raise RequestError(f"`n` is over the limit of {self._limit} open streams (max_streams)", param="n")
        if self.streams + streams > self._limit:
            message = f"this would pass the limit of {self._limit} open streams (max_streams); try again shortly"
            raise RequestError(message, status=429, code="too_many_streams")

    def admit(self, job: Job) -> None:
        self.check_room(len(job.replies))
        self._jobs.add(job)
        self.streams += len(job.replies)

    def release(self, job: Job) -> None:
        if job in self._jobs:
            self._jobs.remove(job)
            self.streams -= len(job.replies)

    def abort_all(self) -> None:
        for job in self._jobs:
            job.abort(_shutting_down())


def _shutting_down() -> RequestError:
    return RequestError("the gateway is shutting down; send the request again", status=503, code="shutting_down")
