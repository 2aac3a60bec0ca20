"""What every API consists of: a request that is read from JSON, and an encoder that turns steps into bytes."""

import codecs
import os
import re
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence, Set
from contextlib import suppress
from functools import cache
from typing import Any, ClassVar, Protocol, TypeVar, get_args

import msgspec
from pydantic import (
    AliasChoices,
    BaseModel,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
    ValidationError,
    create_model,
    model_validator,
)
from pydantic_core import CoreSchema

from tokenweir.errors import RequestError, place_of
from tokenweir.generation.request import GenerationRequest
from tokenweir.generation.results import Result, Step, Usage
from tokenweir.memory.stores import Store
from tokenweir.model.ids import encode_json
from tokenweir.prompt.conversation import Effort
from tokenweir.routing.catalog import Catalog
from tokenweir.routing.replicas import Pool
from tokenweir.upstream.sampling import FIELD_NAMED, SAMPLING_FIELDS

MAX_DEPTH = 128
_FEW_BYTES = 16_384  # in so few, it is quicker to count the brackets than to measure the depth
_CONTAINERS = frozenset({dict, list})
_ESCAPE = re.compile(rb"\\\\|\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(\\ud[89a-f][0-9a-f]{2})", re.IGNORECASE)
_EMPTY: tuple[object, ...] = ("", [], {})
_PLAIN_TEXT = frozenset({"type", "text"})
_UNION_MEMBER = re.compile(r"[\[-]|^(str|int|float|bool|[A-Z_]\w+)$")


def _fail_fast(schema: object) -> None:
    """Have every list and mapping stop at its first bad item. An error for each would take 500 times its memory."""
    if isinstance(schema, list | tuple):
        for part in schema:
            _fail_fast(part)
    elif isinstance(schema, dict):
        if schema.get("type") in ("list", "dict"):
            schema["fail_fast"] = True
        for key, part in schema.items():
            if key != "default":
                _fail_fast(part)


Steps = tuple[str | int, ...]  # from the top of a request to one of its parts


class Unread:
    """The places in a request that nothing acts on. Of those that differ only in their indexes, it has the first."""

    def __init__(self) -> None:
        self.places: dict[Steps, Steps] = {}

    def add(self, steps: Steps, kind: str = "") -> None:
        """Parts of different kinds are no repeats of each other."""
        keys = [step for step in steps if isinstance(step, str)]
        self.places.setdefault((*keys, kind), steps)


class Wire(BaseModel):
    """A part of a request. Null is the same as absent, and unknown keys are kept, so that `unread` can name them."""

    # It is frozen so that a default need not be copied.
    model_config = ConfigDict(allow_inf_nan=False, frozen=True, extra="allow")

    harmless: ClassVar[Set[str]] = {"cache_control", "prompt_cache_breakpoint", "metadata", "user"}  # change no answer
    neutral: ClassVar[Mapping[str, Any]] = {}  # for keys that are not read, the value that asks for what we do anyway

    def unread(self) -> list[str]:
        """The place of all that it holds, that could change the answer, and that no reader acts on."""
        found = Unread()
        self.find_unread((), found)
        return [place_of(steps) for steps in found.places.values()]

    def find_unread(self, steps: Steps, found: Unread) -> None:
        """Look through this part, which is at `steps`. A class that declares more than it acts on adds to this."""
        if self.__pydantic_extra__:
            self.report(self.__pydantic_extra__, steps, found)
        values = self.__dict__
        given = self.__pydantic_fields_set__
        for name in _fields_with_parts(type(self)):
            value = values[name]
            if name in given and type(value) is not str:
                find_unread_in(value, (*steps, name), found)

    def report(self, values: Mapping[str, Any], steps: Steps, found: Unread) -> None:
        """Add the keys of values that were not read, but for those that ask for nothing."""
        for key, value in values.items():
            if key not in self.harmless and value not in _EMPTY and value != self.neutral.get(key):
                found.add((*steps, key))

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, data: Any) -> Any:
        if isinstance(data, dict) and None in data.values():
            return without_nulls(data)
        return data

    @classmethod
    def __get_pydantic_core_schema__(cls, source: type[BaseModel], handler: GetCoreSchemaHandler) -> CoreSchema:
        schema = handler(source)
        with suppress(LookupError):  # a model that refers to itself, and is still being built
            _fail_fast(handler.resolve_ref_schema(schema))
        return schema


class TypedWire(Wire):
    """A part that may be of many types. Its class has the fields of them all, and each type reads only some."""

    keys_read: ClassVar[Mapping[str, Set[str]]]  # for each type that is read

    type: str

    @property
    def is_read(self) -> bool:
        return self.type in self.keys_read

    def find_unread(self, steps: Steps, found: Unread) -> None:
        if self.type == "text" and self.__pydantic_fields_set__ <= _PLAIN_TEXT:  # most of a long history
            return
        if not self.is_read:
            found.add(steps, self.type)
            return
        read = self.keys_read[self.type]
        values = self.__dict__
        for key in self.__pydantic_fields_set__:
            if key in read:
                if type(values[key]) is not str:
                    find_unread_in(values[key], (*steps, key), found)
            elif key != "type" and key in values:
                self.report({key: values[key]}, steps, found)
        if self.__pydantic_extra__:
            self.report(self.__pydantic_extra__, steps, found)


def find_unread_in(value: object, steps: Steps, found: Unread) -> None:
    """Look through a part, or a list of parts. Any other value is read whole."""
    if isinstance(value, list):
        if value and isinstance(value[0], Wire):
            for position, part in enumerate(value):
                part.find_unread((*steps, position), found)
    elif isinstance(value, Wire):
        value.find_unread(steps, found)


@cache
def _fields_with_parts(schema: type[Wire]) -> list[str]:
    return [name for name, field in schema.model_fields.items() if _holds_parts(field.annotation)]


def _holds_parts(annotation: Any) -> bool:
    if isinstance(annotation, type(Wire)):
        return True
    return any(map(_holds_parts, get_args(annotation)))


W = TypeVar("W", bound=Wire)


def without_nulls(data: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in data.items() if value is not None}


def parse(body: bytes, schema: type[W]) -> W:
    """Read a request's JSON, as leniently as is safe. Its content type is ignored: `curl -d` sends a wrong one."""
    data = _decode(body.removeprefix(codecs.BOM_UTF8))
    if not isinstance(data, dict):
        raise RequestError("the request body must be a JSON object")
    if may_be_too_deep(body):
        check_depth(data)
    return validate(data, schema)


def parse_nested(text: str) -> Any:
    """JSON that a request holds as a string. It has the same limit on its depth."""
    try:
        value = msgspec.json.decode(text)
    except RecursionError:
        raise _too_deep() from None
    check_depth({"": value})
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
            return msgspec.json.decode(_ESCAPE.sub(_without_lone_surrogate, body))
    except ValueError as error:
        raise RequestError(f"the request body is not valid JSON in UTF-8: {error}") from None
    except RecursionError:
        raise _too_deep() from None


def _without_lone_surrogate(escape: re.Match[bytes]) -> bytes:
    if escape[1]:
        return rb"\ufffd"
    return escape[0]


def may_be_too_deep(text: bytes) -> bool:
    """Whether this JSON needs `check_depth`, even as a value within a request."""
    return len(text) > _FEW_BYTES or text.count(b"{") + text.count(b"[") >= MAX_DEPTH - 1


def check_depth(data: dict[str, Any]) -> None:
    level: list[Any] = [data]
    for _ in range(MAX_DEPTH):
        items: list[Any] = []
        for value in level:
            if type(value) is dict:
                items += value.values()
            else:
                items += value
        level = [item for item in items if type(item) in _CONTAINERS]
        if not level:
            return
    raise _too_deep()


def _too_deep() -> RequestError:
    return RequestError(f"the request's JSON is nested more than {MAX_DEPTH} levels deep, which is the limit")


def _explain(error: ValidationError) -> RequestError:
    """Of a union's several complaints, the one that got furthest is the one meant."""
    problems = error.errors(include_url=False, include_input=False)
    problem = max((p for p in problems if p["loc"][:1] == problems[0]["loc"][:1]), key=lambda p: len(p["loc"]))
    steps = [step for step in problem["loc"] if isinstance(step, int) or not _UNION_MEMBER.search(step)]
    param = place_of(steps)
    message = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "model_type":
        message = "Input should be an object"
    return RequestError(f"`{param}`: {message}", param=param or None)


Json = dict[str, Any]

COMMENT_PING = b": ping\n\n"
to_json = encode_json


class Encoder(Protocol):
    """Turns steps into one API's bytes.

    A stream is `start`, each `step`, and then `end` or `fail`. An answer that is not streamed is `whole` alone. Between
    `closing` or `whole` and the client, an API that keeps state may store what they give.
    """

    id: str  # of the answer, as its body has it
    has_uniform_frames: bool = False  # a lone text's frame ends with that text, and does not depend on earlier ones

    def start(self, usage: Usage) -> bytes: ...

    def step(self, step: Step) -> bytes: ...

    def ping(self) -> bytes: ...

    def fail(self, error: RequestError) -> bytes: ...

    def closing(self, result: Result) -> Json:
        """What a stream's last frames are to say."""

    def end(self, closing: Json) -> bytes: ...

    def whole(self, replies: list[Step], result: Result) -> Json:
        """Each reply comes as one step that holds all of it."""


class PromptRequest(Wire):
    """A request that is rendered under a model's `defaults`. Its class says which fields overrule them."""

    limit_fields: ClassVar[Set[str]] = {"max_tokens"}  # those by which a client limits the reply's tokens
    tool_choice_fields: ClassVar[Set[str]] = {"tool_choice"}
    unasked_effort: ClassVar[Effort | None] = None  # where neither the request nor the operator has set one


class ApiRequest(PromptRequest):
    """A request for generation, in one API's words."""

    harmless: ClassVar[Set[str]] = Wire.harmless | {
        *("store", "service_tier", "safety_identifier", "client_metadata", "prediction"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    }

    model: str | None = None
    stream: bool = False

    def model_post_init(self, context: Any) -> None:
        """An unknown key sets no field, so it must not keep an operator's default of that name away."""
        self.model_fields_set.difference_update(self.model_extra or ())

    @abstractmethod
    def generation(self) -> GenerationRequest:
        """Raises `RequestError` for what cannot be served."""

    def fitted(self, request: GenerationRequest, pool: Pool) -> GenerationRequest:
        """The request cut down to the model's context, where its API promises that. Most would rather refuse."""
        return request

    def sampling(self) -> dict[str, Any]:
        """The sampling fields that the client has set. A seed of -1 is None, and overrides the server's own."""
        values = self.__dict__
        given = self.model_fields_set & FIELD_NAMED.keys()
        return {name: values[name] for name in given if values[name] is not None or name == "seed"}


class State:
    """What an API keeps between one caller's requests. Most keep nothing, as this base class does."""

    def __init__(self, store: Store | None, owner: bytes, max_bytes: int, catalog: Catalog) -> None:
        self.bytes_read = 0
        self._catalog = catalog
        self._store = store
        self._owner = owner
        self._max_bytes = max_bytes  # that one request may load

    async def load(self, asked: Any) -> Any:
        """The request, with all that it refers to put in."""
        return asked

    async def keep(self, asked: Any, answer: Json, turn_keys: Sequence[bytes]) -> Json:
        """Store an answer, and return it as the client is to get it. Its turn is remembered under `turn_keys`."""
        return answer


def with_sampling_fields(api: str) -> Callable[[type[W]], type[W]]:
    """A class decorator. It gives a request the rows of `SAMPLING_FIELDS` that its API takes."""
    fields: dict[str, Any] = {}
    for row in SAMPLING_FIELDS:
        if api not in row.apis:
            continue
        fields[row.name] = row.bounds | None, None
        if row.aliases:
            fields[row.name] = row.bounds | None, Field(None, validation_alias=AliasChoices(row.name, *row.aliases))

    def extended(request: type[W]) -> type[W]:
        name = request.__name__
        return create_model(name, __base__=request, __doc__=request.__doc__, __module__=request.__module__, **fields)

    return extended


def page_of(items: list[Json], has_more: bool = False) -> Json:
    page = {"object": "list", "data": items, "first_id": None, "last_id": None, "has_more": has_more}
    if items:
        page |= {"first_id": items[0]["id"], "last_id": items[-1]["id"]}
    return page


def data_frame(data: object) -> bytes:
    return b"data: %b\n\n" % to_json(data)


def new_id(prefix: str) -> str:
    return prefix + os.urandom(12).hex()
