"""Errors in the shapes that clients expect."""

from tokenweir.api.anthropic.request import THREAD_UNSUPPORTED
from tokenweir.api.wire import Json
from tokenweir.errors import RequestError

_OPENAI_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _OPENAI_TYPES | {
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    503: "overloaded_error",
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "2"}}


def openai_error(error: RequestError) -> Json:
    kind = _type_of(error, _OPENAI_TYPES, "server_error")
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


def anthropic_error(error: RequestError) -> Json:
    kind = _type_of(error, _ANTHROPIC_TYPES, "api_error")
    body: Json = {"type": kind, "message": str(error)}
    if error.code == THREAD_UNSUPPORTED:
        body["details"] = {"error_code": error.code}
    return {"type": "error", "error": body}


def error_headers(error: RequestError) -> dict[str, str]:
    return {**_HEADERS.get(error.status, {}), **error.headers}


def _type_of(error: RequestError, types: dict[int, str], own_fault: str) -> str:
    if error.status in types:
        return types[error.status]
    if error.status < 500:
        return "invalid_request_error"
    return own_fault
