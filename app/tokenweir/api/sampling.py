"""The fields that the chat and completions routes share."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, BeforeValidator, Field

from tokenweir.api.wire import ApiRequest, Wire, parse_nested, without_nulls
from tokenweir.decoding.decoder import Stop
from tokenweir.errors import RequestError
from tokenweir.generation.request import GenerationRequest
from tokenweir.upstream.interface import Constraint, JsonSchema, Native, OneOf
from tokenweir.upstream.registry import OWN_SAMPLING_FIELDS

ANY_OBJECT = JsonSchema({"type": "object"})


class NamedSchema(Wire):
    schema_: Annotated[dict[str, Any] | None, Field(alias="schema")] = None

    def constraint(self) -> JsonSchema:
        return JsonSchema(self.schema_) if self.schema_ else ANY_OBJECT


class ResponseFormat(NamedSchema):
    """OpenAI's field. llama.cpp's clients put a `schema` beside the `type`."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def answer(self) -> JsonSchema | None:
        if self.type == "json_schema" and self.json_schema is None and self.schema_ is None:
            raise RequestError("`response_format.json_schema` is missing", param="response_format.json_schema")
        if self.type == "json_schema" and self.json_schema:
            return self.json_schema.constraint()
        return None if self.type == "text" else self.constraint()


def structured_outputs(outputs: dict[str, Any]) -> Constraint | None:
    """vLLM's field. What every upstream can do is put in the gateway's own terms."""
    match outputs:
        case {"json": dict(schema)} if len(outputs) == 1:
            return JsonSchema(schema)
        case {"json_object": True} if len(outputs) == 1:
            return ANY_OBJECT
        case {"choice": [*choices]} if len(outputs) == 1 and choices and all(isinstance(c, str) for c in choices):
            return OneOf(choices)
    return Native("structured_outputs", outputs) if outputs else None


def _parsed_schema(schema: Any) -> Any:
    return (parse_nested(schema) if schema else None) if isinstance(schema, str) else schema


MAX_CHOICES = 128
MAX_STOPS = 64
MAX_STOP_LENGTH = 1000
MAX_TOP_LOGPROBS = 20
_SMALLEST_TOP_P = 1e-6  # OpenAI takes 0, and the servers do not

Int64 = Annotated[int, Field(ge=-(2**63), lt=2**63)]
TokenId = Annotated[int, Field(ge=0, lt=2**31)]
TokenLimit = Annotated[int, Field(ge=1)]
OptionalLimit = Annotated[TokenLimit | None, BeforeValidator(lambda limit: None if limit == -1 else limit)]
SchemaOrText = Annotated[dict[str, Any] | None, BeforeValidator(_parsed_schema)]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Temperature = Annotated[float, Field(ge=0, le=2)]
Probability = Annotated[float, Field(ge=0, le=1)]
TopK = Annotated[int, Field(ge=-1, lt=2**31)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
StopStrings = Annotated[
    list[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]],
    Field(max_length=MAX_STOPS),
    BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop),
]


class StreamOptions(Wire):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class SamplingRequest(ApiRequest):
    """How tokens are to be chosen, in OpenAI's words and in those of each kind of server."""

    refused: ClassVar[dict[str, str]] = {
        "use_beam_search": "beam search is not served",
        "prompt_embeds": "tokenweir exchanges only token ids with the model server",
        "truncate_prompt_tokens": "a prompt is never cut",
        "custom_logit_processor": "a request cannot bring code",
    }
    model_config = ApiRequest.model_config | {"extra": "allow"}

    stream_options: StreamOptions = StreamOptions()
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    best_of: Literal[1] = 1
    max_tokens: OptionalLimit = None
    min_tokens: TokenId | None = None
    temperature: Temperature | None = None
    top_p: Probability | None = None
    top_k: TopK | None = None
    min_p: Probability | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Field(ge=0.001, le=2)] | None = None
    seed: Annotated[Int64 | None, BeforeValidator(lambda seed: None if seed == -1 else seed)] = None
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] | None = None
    ignore_eos: bool | None = None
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
    prompt_logprobs: Annotated[TopLogprobs | None, BeforeValidator(lambda count: None if count is False else count)] = (
        None
    )
    ebnf: str | None = None
    priority: Int64 = 0
    cache_salt: str | None = None
    bad_words: list[str] = Field(default_factory=list)
    allowed_token_ids: list[TokenId] = Field(default_factory=list)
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
        return GenerationRequest(
            (),
            self.n,
            self.max_tokens,
            self._sampling(),
            [Stop(stop, visible) for stop in stops],
            answer=self._answer(),
            id_report="final" if self.return_token_ids else "none",
            skip_special_tokens=self.skip_special_tokens,
            affinity=self.prompt_cache_key,
            prompt_logprobs=self.prompt_logprobs,
        )

    def _sampling(self) -> dict[str, Any]:
        extensions = {name: value for name in _EXTENSIONS if (value := getattr(self, name))}
        own = {name: value for name, value in (self.model_extra or {}).items() if name in OWN_SAMPLING_FIELDS}
        return sampling_fields(
            extensions=extensions, own_fields=own, **{name: getattr(self, name) for name in _SAMPLING}
        )

    def _answer(self) -> Constraint | None:
        given = [
            self.response_format and self.response_format.answer(),
            structured_outputs(without_nulls(self.structured_outputs or {})),
            *(JsonSchema(schema) for schema in (self.guided_json, self.json_schema) if schema is not None),
            OneOf(self.guided_choice) if self.guided_choice else None,
            Native("regex", self.regex) if self.regex else None,
            Native("grammar", self.grammar) if self.grammar else None,
            Native("ebnf", self.ebnf) if self.ebnf else None,
        ]
        constraints = [constraint for constraint in given if constraint]
        if len(constraints) > 1:
            message = (
                "only one of `response_format`, `structured_outputs`, `regex`, `grammar` and their like can be set"
            )
            raise RequestError(message, param="response_format")
        return constraints[0] if constraints else None


_EXTENSIONS = ("priority", "cache_salt", "bad_words", "allowed_token_ids")
_SAMPLING = (
    *("temperature", "top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty"),
    *("seed", "logit_bias", "ignore_eos", "min_tokens"),
)


def sampling_fields(**given: Any) -> dict[str, Any]:
    """For `GenerationRequest.sampling`: what is None is left to the model's defaults."""
    return without_nulls(given | ({"top_p": _SMALLEST_TOP_P} if given.get("top_p") == 0 else {}))
