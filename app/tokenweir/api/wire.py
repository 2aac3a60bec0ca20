"""What every API consists of: a request that it reads, and an encoder for the events."""

import secrets
from abc import abstractmethod
from typing import Any, Protocol

import msgspec

from tokenweir.api.body import Wire
from tokenweir.errors import RequestError
from tokenweir.generation.job import Job
from tokenweir.generation.request import GenerationRequest
from tokenweir.generation.steps import Step

Json = dict[str, Any]

COMMENT_PING = b": ping\n\n"
to_json = msgspec.json.Encoder().encode


class Encoder(Protocol):
    """A stream is `start`, each `step`, and then `end` or `fail`. A reply that is not streamed is `whole` alone."""

    def start(self) -> bytes: ...

    def step(self, step: Step) -> bytes: ...

    def ping(self) -> bytes: ...

    def end(self) -> bytes: ...

    def fail(self, error: RequestError) -> bytes: ...

    def whole(self, replies: list[Step]) -> object:
        """Each reply comes as one step that holds all of it."""


class ApiRequest(Wire):
    model: str | None = None
    stream: bool = False

    @abstractmethod
    def generation(self) -> GenerationRequest:
        """Raises `RequestError` for what cannot be served."""

    @abstractmethod
    def encoder(self, job: Job) -> Encoder: ...

    def refusal_as_stream(self, error: RequestError) -> bytes:
        """The frames to send in place of an error status, for a client that would not act on the status."""
        return b""


def data_frame(data: object) -> bytes:
    return b"data: %b\n\n" % to_json(data)


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)
