"""What a client wants generated, whichever API it asked through, and how that is held against a model."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from tokenweir.checking.patterns import Patterns
from tokenweir.checking.schema import Schema
from tokenweir.codec import Codec
from tokenweir.config import ModelConfig
from tokenweir.decoding.arguments.schema import ToolSchemas
from tokenweir.decoding.decoder import Stop
from tokenweir.decoding.markers import PLACEHOLDERS
from tokenweir.errors import RequestError
from tokenweir.model.ids import encode_json
from tokenweir.prompt.conversation import Conversation, Tool
from tokenweir.prompt.infill import Infill
from tokenweir.upstream.interface import Constraint, JsonSchema
from tokenweir.waiting import stop_if_abandoned

RawPrompt = str | Sequence[int] | Infill
# Which ids a reply's steps carry. With "live", a step also comes when it has nothing final to tell.
IdReport = Literal["none", "final", "live"]
_LARGE_SCHEMA_BYTES = 32_768
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
_ANY_JSON = Schema({}, is_enforced=False)


class ToolChoice(Struct, frozen=True):
    """Which tools may or must be called."""

    mode: Literal["none", "auto", "required"] = "auto"
    allowed: Sequence[str] | None = None  # None is any tool
    parallel: bool = True


class LineLimits(Struct, frozen=True):
    """Where a suggestion of code ends. Neither limit ever cuts its first line, and 0 turns one off."""

    indent: int  # before the first line that is indented less
    seconds: float  # at the first line's end after so long, counted from the first token


class Lineage(Struct, frozen=True, array_like=True):
    """Where a remembered turn came from. It is stored with the turn."""

    record: str  # the `name` of its record
    episode: str  # that of its conversation's first record
    replica: str  # the label of the one that has its prompt cached


def record_name(response_id: str, choice: int) -> str:
    return f"{response_id}:{choice}"


class GenerationRequest(Struct, frozen=True):
    """A request for replies, in no API's words."""

    source: Conversation | Sequence[RawPrompt]
    n: int = 1  # replies for each prompt
    max_tokens: int | None = None
    sampling: Mapping[str, Any] = {}  # the rows of `SAMPLING_FIELDS` that the client set
    stops: Sequence[Stop] = ()
    tool_choice: ToolChoice = ToolChoice()
    answer: Constraint | None = None  # on the text, and never on the reasoning before it
    thinking_budget: int | None = None
    line_limits: LineLimits | None = None
    top_logprobs: int | None = None
    prompt_logprobs: int | None = None  # how many rivals of each of the prompt's tokens
    id_report: IdReport = "none"
    skip_special_tokens: bool | None = None
    affinity: str | None = None  # requests with the same key go to the same replica
    session: str | None = None  # the header by which its client names its conversation
    follows: str | None = None  # the id of the response that wrote its last turn, where its history tells that
    may_be_followed: bool = False  # a later request may name its response so
    continues: Lineage | None = None  # of the last turn in its history that memory knows
    keeps_logprobs: bool = False  # for its records, even if its client is not to get them
    reports_usage: bool = False  # with every step
    owner: bytes = b""  # stands for the caller's key
    has_private_cache: bool = False  # other callers must not find its prompt in the server's cache
    headers: Mapping[str, str] = {}  # that go upstream with each leg

    @property
    def conversation(self) -> Conversation | None:
        if isinstance(self.source, Conversation):
            return self.source
        return None

    @property
    def raw_prompts(self) -> Sequence[RawPrompt]:
        if isinstance(self.source, Conversation):
            return ()
        return self.source

    @property
    def cache_salt(self) -> str | None:
        return self.sampling.get("cache_salt") or None

    @property
    def cache_scope(self) -> bytes:
        """Requests may find each other's prompts in a cache only if this is the same. It is `OWNER/SALT`."""
        owner = ""
        if self.has_private_cache:
            owner = self.owner.hex()
        return f"{owner}/{self.cache_salt or ''}".encode()

    @property
    def tools(self) -> Sequence[Tool]:
        """Those whose calls are looked for."""
        if self.conversation and self.tool_choice.mode != "none":
            return self.conversation.all_tools
        return ()

    def with_answer_shown(self) -> "GenerationRequest":
        """The model is told an answer's schema too, since a grammar alone does not say what the fields mean."""
        if self.conversation and isinstance(self.answer, JsonSchema):
            return replace(self, source=replace(self.conversation, answer_schema=self.answer.schema))
        return self


class Requirements:
    """What a request's replies have to meet, with the model's settings filled in. Raises what cannot be served."""

    def __init__(self, request: GenerationRequest, codec: Codec, config: ModelConfig) -> None:
        tools = request.tools
        if tools and codec.format.calls is None:
            raise RequestError(f"the model cannot be given tools: {codec.recognition.reason}", param="tools")
        self.tool_choice = choice = request.tool_choice
        self.answer = request.answer
        self.line_limits = request.line_limits
        self._patterns = Patterns()
        self.answer_schema = None
        if isinstance(self.answer, JsonSchema):
            self.answer_schema = Schema(self.answer.schema, patterns=self._patterns)
        self.thinking_budget = None
        self.ensure_answer = False
        if request.conversation:
            self.thinking_budget = request.thinking_budget
            if self.thinking_budget is None:
                self.thinking_budget = config.thinking_budget
            self.ensure_answer = config.ensure_answer or bool(self.answer) or choice.mode == "required"

        self.functions = {tool["function"]["name"]: tool["function"] for tool in tools}
        self.allowed_names = _allowed_names(choice, self.functions, codec)
        enforces_all = config.strict_tools or choice.mode == "required"
        strict = [name for name in self.allowed_names if enforces_all or self.functions[name].get("strict") is True]
        self._enforced = {name: self._schema(name) for name in strict}
        self.checks_names = bool(strict) or choice.allowed is not None
        self.tools = ToolSchemas(tools, codec.known_places, request.cache_scope)  # for the decoders of all choices
        self._prepare_large_schemas()

    def _prepare_large_schemas(self) -> None:
        """Schemas are looked at when a call needs them, on the event loop. A large one is worth doing beforehand."""
        schemas = [self.answer_schema]
        for name, function in self.functions.items():
            if len(encode_json(function)) > _LARGE_SCHEMA_BYTES:
                stop_if_abandoned()
                self.tools.place(name)
                schemas.append(self._enforced.get(name))
        for schema in filter(None, schemas):
            schema.root.accepts({})  # which compiles its validator

    @property
    def unenforced(self) -> set[str]:
        """The keywords of which some part could not be enforced."""
        schemas = filter(None, [*self._enforced.values(), self.answer_schema])
        return {keyword for schema in schemas for keyword in schema.unenforced}

    def schema_of(self, name: str, is_forced: bool = False) -> Schema:
        """The schema of a tool's arguments. A call that the model did not choose is held to it like a strict one."""
        if name in self._enforced:
            return self._enforced[name]
        if is_forced:
            return self._schema(name)
        return _ANY_JSON

    def _schema(self, name: str) -> Schema:
        parameters = self.functions.get(name, {}).get("parameters") or _NO_PARAMETERS
        return Schema(parameters, patterns=self._patterns, is_object=True)


def _allowed_names(choice: ToolChoice, functions: Mapping[str, Any], codec: Codec) -> list[str]:
    if choice.mode == "none":
        return []
    names = list(functions if choice.allowed is None else dict.fromkeys(choice.allowed))
    if choice.mode == "auto" and choice.allowed is None:
        return names
    if not names:
        raise RequestError("`tool_choice` asks for a call, but there is no tool to call", param="tool_choice")
    for name in names:
        if name not in functions:
            raise RequestError(f"`tool_choice` names {name!r}, which is not in `tools`", param="tool_choice")
        if not can_be_written(name, codec):
            raise RequestError(f"a call to {name!r} cannot be forced: use letters, digits, _ and -", param="tools")
    return names


def can_be_written(name: str, codec: Codec) -> bool:
    """Whether a tool's name would stay a name if the gateway wrote it into a call."""
    return bool(re.fullmatch(PLACEHOLDERS["name"], name)) and codec.vocabulary.split(name) == [name]


def check_ids(codec: Codec, ids: Sequence[int], param: str) -> None:
    for token in ids:
        if token not in codec.vocabulary.token_bytes:
            raise RequestError(f"`{param}` holds the id {token}, which is not in the model's vocabulary", param=param)
