"""Reading a request's JSON, as leniently as is safe, and within limits."""

import codecs
import re
from itertools import chain
from typing import Any, TypeVar

import msgspec
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from tokenweir.errors import RequestError

MAX_DEPTH = 128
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
    """The content type is not looked at, since `curl -d` sends a wrong one."""
    data = _decode(body.removeprefix(codecs.BOM_UTF8))
    if not isinstance(data, dict):
        raise RequestError("the request body must be a JSON object")
    _check_depth(data)
    return validate(data, schema)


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
