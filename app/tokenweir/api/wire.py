"""What every API consists of: a request that it reads, an encoder for the events, and errors as clients expect them."""

import codecs
import os
import re
from abc import abstractmethod
from itertools import chain
from typing import Any, Protocol, TypeVar

import msgspec
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from tokenweir.errors import RequestError
from tokenweir.generation.job import Job
from tokenweir.generation.request import GenerationRequest
from tokenweir.generation.steps import Step
from tokenweir.model.ids import encode_json

MAX_DEPTH = 128
_FEW_BYTES = 16_384  # in so few, it is quicker to count the brackets than to measure the depth
_CONTAINERS = frozenset({dict, list})
_ESCAPE = re.compile(rb"\\\\|\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(\\ud[89a-f][0-9a-f]{2})", re.IGNORECASE)
_UNION_MEMBER = re.compile(r"[\[-]|^(str|int|float|bool|[A-Z_]\w+)$")


class Wire(BaseModel):
    """A part of a request. Unknown keys are ignored, and null is the same as absent."""

    model_config = ConfigDict(allow_inf_nan=False, frozen=True)  # so that a default need not be copied

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, data: Any) -> Any:
        return without_nulls(data) if isinstance(data, dict) and None in data.values() else data


W = TypeVar("W", bound=Wire)


def without_nulls(data: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in data.items() if value is not None}


def parse(body: bytes, schema: type[W]) -> W:
    """Read a request's JSON, as leniently as is safe. Its content type is ignored: `curl -d` sends a wrong one."""
    data = _decode(body.removeprefix(codecs.BOM_UTF8))
    if not isinstance(data, dict):
        raise RequestError("the request body must be a JSON object")
    if len(body) > _FEW_BYTES or body.count(b"{") + body.count(b"[") >= MAX_DEPTH:
        _check_depth(data)
    return validate(data, schema)


def parse_nested(text: str) -> Any:
    """JSON that a request holds as a string. It has the same limit on its depth."""
    try:
        value = msgspec.json.decode(text)
    except RecursionError:
        raise _too_deep() from None
    _check_depth({"": value})
    return value


def validate(data: dict[str, Any], schema: type[W]) -> W:
    try:
        return schema.model_validate(data)
    except ValidationError as error:
        raise _explain(error) from None


def _decode(body: bytes) -> Any:
    try:
        try:
            return msgspec.json.decode(body)
        except msgspec.DecodeError:  # JavaScript clients cut strings in the middle of an emoji
            return msgspec.json.decode(_ESCAPE.sub(lambda found: rb"\ufffd" if found[1] else found[0], body))
    except ValueError as error:
        raise RequestError(f"the request body is not valid JSON in UTF-8: {error}") from None
    except RecursionError:
        raise _too_deep() from None


def _check_depth(data: dict[str, Any]) -> None:
    level: list[Any] = [data]
    for _ in range(MAX_DEPTH):
        items = chain.from_iterable([value.values() if type(value) is dict else value for value in level])
        if not (level := [item for item in items if type(item) in _CONTAINERS]):
            return
    raise _too_deep()


def _too_deep() -> RequestError:
    return RequestError(f"the request's JSON is nested more than {MAX_DEPTH} levels deep, which is the limit")


def _explain(error: ValidationError) -> RequestError:
    """Of a union's several complaints, the one that got furthest is the one meant."""
    problems = error.errors(include_url=False, include_input=False)
    problem = max((p for p in problems if p["loc"][:1] == problems[0]["loc"][:1]), key=lambda p: len(p["loc"]))
    steps = [step for step in problem["loc"] if isinstance(step, int) or not _UNION_MEMBER.search(step)]
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step[:100]}" for step in steps).lstrip(".")
    message = "Input should be an object" if problem["type"] == "model_type" else problem["msg"]
    return RequestError(f"`{param}`: {message.removeprefix('Value error, ')}", param=param or None)


Json = dict[str, Any]

COMMENT_PING = b": ping\n\n"
to_json = encode_json


class Encoder(Protocol):
    """Turns steps into one API's bytes.

    A stream is `start`, each `step`, and then `end` or `fail`. A reply that is not streamed is `whole` alone.
    """

    def start(self) -> bytes: ...

    def step(self, step: Step) -> bytes: ...

    def ping(self) -> bytes: ...

    def end(self) -> bytes: ...

    def fail(self, error: RequestError) -> bytes: ...

    def whole(self, replies: list[Step]) -> object:
        """Each reply comes as one step that holds all of it."""


class ApiRequest(Wire):
    """A request for generation, in one API's words."""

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
    return prefix + os.urandom(12).hex()


_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _TYPES | {
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    503: "overloaded_error",
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "2"}}


def openai_error(error: RequestError) -> dict[str, Any]:
    kind = _TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "server_error")
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


def anthropic_error(error: RequestError) -> dict[str, Any]:
    kind = _ANTHROPIC_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
    return {"type": "error", "error": {"type": kind, "message": str(error)}}


def error_body(error: RequestError, path: str) -> Json:
    """An error in the envelope of the API that a path belongs to."""
    return anthropic_error(error) if path.startswith("/v1/messages") else openai_error(error)


def error_headers(error: RequestError) -> dict[str, str]:
    return {**_HEADERS.get(error.status, {}), **error.headers}
