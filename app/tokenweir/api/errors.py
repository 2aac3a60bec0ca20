"""Errors as clients expect them."""

from typing import Any

from starlette.responses import Response

from tokenweir.api.wire import to_json
from tokenweir.errors import RequestError

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _TYPES | {404: "not_found_error", 413: "request_too_large", 503: "overloaded_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "2"}}


def openai_error(error: RequestError) -> dict[str, Any]:
    kind = _TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "server_error")
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


def anthropic_error(error: RequestError) -> dict[str, Any]:
    kind = _ANTHROPIC_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
    return {"type": "error", "error": {"type": kind, "message": str(error)}}


def error_response(error: RequestError, path: str) -> Response:
    envelope = anthropic_error if path.startswith("/v1/messages") else openai_error
    return json_response(envelope(error), error.status, _HEADERS.get(error.status))


def json_response(data: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(to_json(data), status, headers, "application/json")


def as_request_error(error: Exception) -> RequestError:
    if isinstance(error, RequestError):
        return error
    return RequestError("tokenweir failed unexpectedly; its log has the details", status=500, code="internal_error")
