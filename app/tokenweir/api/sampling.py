"""The fields that the chat and completions routes share, and the ways in which a request can shape its answer."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, BeforeValidator, Field

from tokenweir.api.wire import ApiRequest, Wire, parse_nested, with_sampling_fields, without_nulls
from tokenweir.decoding.decoder import Stop
from tokenweir.errors import RequestError
from tokenweir.generation.request import GenerationRequest, IdReport
from tokenweir.upstream.interface import Constraint, JsonSchema, Native, OneOf
from tokenweir.upstream.sampling import TokenId, minus_one_as_none

ANY_OBJECT = JsonSchema({"type": "object"})
_ANSWER_FIELDS = frozenset(
    {"response_format", "structured_outputs", "guided_choice", "guided_json", "json_schema", "regex", "grammar", "ebnf"}
)


class NamedSchema(Wire):
    harmless = Wire.harmless | {"name", "strict", "type"}

    schema_: Annotated[dict[str, Any] | None, Field(alias="schema")] = None

    def constraint(self) -> JsonSchema:
        if self.schema_:
            return JsonSchema(self.schema_)
        return ANY_OBJECT


class ResponseFormat(NamedSchema):
    """OpenAI's field. llama.cpp's clients put a `schema` beside the `type`."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def answer(self) -> JsonSchema | None:
        if self.type == "json_schema" and self.json_schema is None and self.schema_ is None:
            raise RequestError("`response_format.json_schema` is missing", param="response_format.json_schema")
        if self.type == "json_schema" and self.json_schema:
            return self.json_schema.constraint()
        if self.type == "text":
            return None
        return self.constraint()


def structured_outputs(outputs: dict[str, Any]) -> Constraint | None:
    """vLLM's field. What every upstream can do is put in the gateway's own terms."""
    match outputs:
        case {"json": dict(schema)} if len(outputs) == 1:
            return JsonSchema(schema)
        case {"json_object": True} if len(outputs) == 1:
            return ANY_OBJECT
        case {"choice": [*choices]} if len(outputs) == 1 and choices and all(isinstance(c, str) for c in choices):
            return OneOf(choices)
    if not outputs:
        return None
    return Native("structured_outputs", outputs)


def _parsed_schema(schema: Any) -> Any:
    if schema == "":
        return None
    if isinstance(schema, str):
        return parse_nested(schema)
    return schema


def _false_as_none(count: Any) -> Any:
    if count is False:
        return None
    return count


def _as_list(stop: Any) -> Any:
    if isinstance(stop, str):
        return [stop]
    return stop


MAX_CHOICES = 128
MAX_STOPS = 64
MAX_STOP_LENGTH = 1000
MAX_TOP_LOGPROBS = 20

TokenLimit = Annotated[int, Field(ge=1)]
OptionalLimit = Annotated[TokenLimit | None, BeforeValidator(minus_one_as_none)]
SchemaOrText = Annotated[dict[str, Any] | None, BeforeValidator(_parsed_schema)]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
StopStrings = Annotated[
    list[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]],
    Field(max_length=MAX_STOPS),
    BeforeValidator(_as_list),
]


class StreamOptions(Wire):
    harmless = Wire.harmless | {"include_obfuscation"}

    include_usage: bool = False
    continuous_usage_stats: bool = False


@with_sampling_fields("openai")
class SamplingRequest(ApiRequest):
    """How tokens are to be chosen, in OpenAI's words and in those of each kind of server."""

    refused: ClassVar[dict[str, str]] = {
        "use_beam_search": "beam search is not served",
        "prompt_embeds": "tokenweir exchanges only token ids with the model server",
        "truncate_prompt_tokens": "a prompt is never cut",
        "custom_logit_processor": "a request cannot bring code",
    }

    stream_options: StreamOptions = StreamOptions()
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    best_of: Literal[1] = 1
    max_tokens: Annotated[OptionalLimit, Field(validation_alias=AliasChoices("max_tokens", "n_predict"))] = None
    stop: StopStrings = Field(default_factory=list)
    stop_token_ids: Annotated[list[TokenId], Field(max_length=1024)] = Field(default_factory=list)
    include_stop_str_in_output: bool = False
    no_stop_trim: bool = False
    skip_special_tokens: bool | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: dict[str, Any] | None = None
    guided_json: SchemaOrText = None
    json_schema: SchemaOrText = None
    guided_choice: list[str] = Field(default_factory=list)
    regex: Annotated[str | None, Field(validation_alias=AliasChoices("regex", "guided_regex"))] = None
    grammar: Annotated[str | None, Field(validation_alias=AliasChoices("grammar", "guided_grammar"))] = None
    ebnf: str | None = None
    prompt_logprobs: Annotated[TopLogprobs | None, BeforeValidator(_false_as_none)] = None
    prompt_cache_key: str | None = None
    return_token_ids: bool = False
    return_prompt_token_ids: bool = False
    return_prompt_text: bool = False

    def common(self) -> GenerationRequest:
        """A request with all but its source and each route's own fields."""
        for name, value in (self.model_extra or {}).items():
            if name in self.refused and value is not False and value not in ("", []):
                raise RequestError(f"`{name}` is not supported: {self.refused[name]}", param=name)
        visible = self.include_stop_str_in_output or self.no_stop_trim
        stops: list[str | int] = [*self.stop, *self.stop_token_ids]
        id_report: IdReport = "none"
        if self.return_token_ids:
            id_report = "final"
        return GenerationRequest(
            (),
            self.n,
            self.max_tokens,
            self.sampling(),
            [Stop(stop, visible) for stop in stops],
            answer=self._answer(),
            id_report=id_report,
            skip_special_tokens=self.skip_special_tokens,
            affinity=self.prompt_cache_key,
            prompt_logprobs=self.prompt_logprobs,
            reports_usage=self.stream_options.continuous_usage_stats,
        )

    def _answer(self) -> Constraint | None:
        if _ANSWER_FIELDS.isdisjoint(self.__pydantic_fields_set__):
            return None
        given: list[Constraint | None] = []
        if self.response_format:
            given.append(self.response_format.answer())
        if self.structured_outputs:
            given.append(structured_outputs(without_nulls(self.structured_outputs)))
        if self.guided_choice:
            given.append(OneOf(self.guided_choice))
        given += [JsonSchema(schema) for schema in (self.guided_json, self.json_schema) if schema is not None]
        native = {"regex": self.regex, "grammar": self.grammar, "ebnf": self.ebnf}
        given += [Native(name, value) for name, value in native.items() if value]
        constraints = [constraint for constraint in given if constraint]
        if len(constraints) > 1:
            message = (
                "only one of `response_format`, `structured_outputs`, `regex`, `grammar` and their like can be set"
            )
            raise RequestError(message, param="response_format")
        return next(iter(constraints), None)
