"""What a route's handler returns: the last bytes to send, and what the log, the metrics and the span are made from."""

import asyncio
import logging
from collections.abc import Sequence

from msgspec import Struct

from tokenweir.api.dialects import error_body
from tokenweir.api.errors import error_headers
from tokenweir.errors import RequestError
from tokenweir.generation.results import ReplyResult, Result, Usage
from tokenweir.server.connection import Connection, Ending, shutting_down

log = logging.getLogger(__name__)


class Summary(Struct, frozen=True):
    """What became of a request. Its `ending` is still to be sent, unless the client has left."""

    ending: Ending | None
    model: str = ""
    error: str | None = None  # its code, since a message may quote the prompt
    operation: str | None = None  # what a model was asked to do, as OpenTelemetry names it
    usage: Usage | None = None
    result: Result | None = None
    rendered: tuple[float, float] | None = None  # from when to when, on the monotonic clock
    asked_model: str = ""  # the name in the request, which may be an alias, or have fallen back
    response_id: str = ""  # the id in the answer's body
    passed_over: Sequence[tuple[str, int]] = ()  # the models that it fell back from, with their upstream requests

    @property
    def replies(self) -> list[ReplyResult]:
        if self.result is None:
            return []
        return list(self.result.replies)


def explain(failure: BaseException, connection: Connection) -> RequestError:
    """A failure as the client is told it."""
    if isinstance(failure, RequestError):
        return failure
    if isinstance(failure, asyncio.CancelledError):  # the ASGI server will wait no longer
        return shutting_down()
    log.error("request %s failed", connection.id, exc_info=failure)
    return RequestError("tokenweir failed unexpectedly; its log has the details", status=500, code="internal_error")


def refused(error: RequestError, connection: Connection, model: str = "") -> Summary:
    ending = Ending.json(error_body(error, connection.path), error.status, error_headers(error))
    return Summary(ending, model, error.code or "invalid_request")
