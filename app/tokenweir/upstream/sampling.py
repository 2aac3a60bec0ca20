"""The fields that say how tokens are chosen. Each is one row of `SAMPLING_FIELDS`.

The APIs' request classes get their fields from this table, and the adapters make their bodies from it. So to add a
field is to add a row, and a line to the table in `docs/api.md`.
"""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, TypeAdapter, ValidatorFunctionWrapHandler, WrapValidator

Int64 = Annotated[int, Field(ge=-(2**63), lt=2**63)]
TokenId = Annotated[int, Field(ge=0, lt=2**31)]
Probability = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
MAX_BIAS = 100  # which forces a token, as its negative bans one


def minus_one_as_none(value: Any) -> Any:
    """llama.cpp's clients write -1 for "no seed" and for "no limit"."""
    if value == -1:
        return None
    return value


def _false_as_ban(bias: Any) -> Any:
    if bias is False:
        return -MAX_BIAS
    return bias


_BIAS_PAIRS = TypeAdapter(
    Annotated[
        list[
            tuple[
                TokenId | Annotated[str, Field(max_length=1000)],
                Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_false_as_ban)],
            ]
        ],
        Field(max_length=1024),
    ]
)


def _or_as_pairs(biases: Any, as_mapping: ValidatorFunctionWrapHandler) -> Any:
    """llama.cpp's clients send pairs of an id or a text, and a bias or `false`. A job turns them into a mapping."""
    if isinstance(biases, list):
        return _BIAS_PAIRS.validate_python(biases)
    return as_mapping(biases)


LogitBias = Annotated[dict[int, Annotated[float, Field(ge=-MAX_BIAS, le=MAX_BIAS)]], WrapValidator(_or_as_pairs)]

# "openai" is every route in OpenAI's style: chat, text completions, Responses and `/infill`. They take the same fields.
_EVERY_API = ("openai", "messages")
_EVERY_SERVER = ("vllm", "sglang", "llamacpp", "dynamo", "embedded")
_EMPTY: tuple[Any, ...] = (None, "", [], {})  # servers refuse some of these


@dataclass(frozen=True)
class SamplingField:
    """One field: its bounds, the APIs that take it, and the kinds of server that honour it."""

    name: str
    bounds: Any  # a type that pydantic validates
    neutral: Any = None  # the value that changes nothing
    apis: tuple[str, ...] = ("openai",)
    servers: tuple[str, ...] = _EVERY_SERVER
    renamed: Mapping[str, str] = field(default_factory=dict)  # its name on a server, where that differs
    aliases: tuple[str, ...] = ()  # other names that a client may give it
    floor: float | None = None  # clients may send less, and mean this
    is_optional: bool = False  # a server that lacks it is asked without it; otherwise the request is refused
    is_outer: bool = False  # a server that nests its sampling parameters wants this one beside them

    def name_in(self, server: str) -> str:
        return self.renamed.get(server, self.name)


def _own_fields(server: str, names: str) -> list[SamplingField]:
    """Samplers that only one kind of server has, and checks itself. None changes the wire or reaches its files."""
    return [SamplingField(name, Any, servers=(server,), is_optional=True) for name in names.split()]


# Where two rows have one name on a server, the later one wins.
SAMPLING_FIELDS = (
    SamplingField("temperature", Annotated[float, Field(ge=0, le=2)], 1.0, _EVERY_API),
    SamplingField("top_p", Probability, 1.0, _EVERY_API, floor=1e-6),  # the servers refuse 0
    SamplingField("top_k", Annotated[int, Field(ge=-1, lt=2**31)], 0, _EVERY_API, floor=0),
    SamplingField("min_p", Probability, 0.0),
    SamplingField("presence_penalty", Penalty, 0.0),
    SamplingField("frequency_penalty", Penalty, 0.0),
    SamplingField(
        "repetition_penalty", Annotated[float, Field(ge=0.001, le=2)], 1.0, renamed={"llamacpp": "repeat_penalty"}
    ),
    SamplingField(
        "seed",
        Annotated[Int64 | None, BeforeValidator(minus_one_as_none)],
        renamed={"sglang": "sampling_seed"},
        aliases=("sampling_seed",),
    ),
    SamplingField("logit_bias", LogitBias, {}),
    SamplingField("ignore_eos", bool, False),
    SamplingField(
        "min_tokens", TokenId, 0, servers=("vllm", "sglang", "dynamo", "embedded"), renamed={"sglang": "min_new_tokens"}
    ),
    SamplingField("priority", Int64, 0, servers=("vllm", "sglang"), is_outer=True),
    SamplingField("cache_salt", str, "", _EVERY_API, ("vllm", "sglang", "dynamo", "embedded"), is_outer=True),
    SamplingField("bad_words", list[str], [], servers=("vllm",)),
    SamplingField("allowed_token_ids", list[TokenId], [], servers=("vllm",)),
    SamplingField("mm_processor_kwargs", dict[str, Any], {}, servers=("vllm",), is_optional=True, is_outer=True),
    *_own_fields("vllm", "repetition_detection"),
    *_own_fields("llamacpp", "samplers min_keep typical_p top_n_sigma dynatemp_range dynatemp_exponent"),
    *_own_fields("llamacpp", "repeat_penalty repeat_last_n xtc_probability xtc_threshold"),
    *_own_fields("llamacpp", "dry_multiplier dry_base dry_allowed_length dry_penalty_last_n dry_sequence_breakers"),
    *_own_fields("llamacpp", "mirostat mirostat_tau mirostat_eta adaptive_target adaptive_decay cache_prompt"),
)
FIELD_NAMED = {row.name: row for row in SAMPLING_FIELDS}


class Sampling(dict[str, Any]):
    """The values of the fields that someone has set, by their names in the table. Any other reads as neutral."""

    def __missing__(self, name: str) -> Any:
        return FIELD_NAMED[name].neutral

    def replaced(self, **changes: Any) -> "Sampling":
        return Sampling(self, **changes)

    def lacking_on(self, server: str, dropped: Container[str] = ()) -> list[SamplingField]:
        """The fields that would change the reply, and that this kind of server does not have or a router drops."""
        rows = [FIELD_NAMED[name] for name, value in self.items() if value != FIELD_NAMED[name].neutral]
        return [row for row in rows if server not in row.servers or row.name in dropped]

    def for_server(self, server: str) -> tuple[dict[str, Any], dict[str, Any]]:
        """The fields under a server's names: its sampling parameters, and those that stand beside them.

        One that nobody has set is left out, so that the server's own default applies. If two have one name on
        the server, the later counts, and a client's come after the operator's defaults.
        """
        parameters: dict[str, Any] = {}
        outer: dict[str, Any] = {}
        for name, value in self.items():
            row = FIELD_NAMED[name]
            if server not in row.servers or value in _EMPTY:
                continue
            if row.floor is not None:
                value = max(value, row.floor)
            if row.is_outer:
                outer[row.name_in(server)] = value
            else:
                parameters[row.name_in(server)] = value
        return parameters, outer
