"""The settings: their names, defaults and bounds. `config_source.py` loads them."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import httpx
import yaml
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_settings import NoDecode

from tokenweir.decoding.decoder import DecoderSettings
from tokenweir.formats.definitions import read_format
from tokenweir.upstream.registry import KINDS

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

# What people type where a setting takes a file, and they mean none. A file of such a name is written `./none`.
OFF_WORDS = {"off", "none", "false", "no", "n", "0", "null", "nil", "~", "disable", "disabled", "never"}
ON_WORDS = {"on", "true", "yes", "y", "1", "enable", "enabled", "default"}
_MEMORY_WORDS = {"memory", ":memory:", "in-memory", "in_memory", "inmemory", "mem", "ram"}


def _beside_config(path: Path, info: ValidationInfo) -> Path:
    folder: Path = (info.context or {}).get("folder", Path())
    return folder / path.expanduser()


def _not_empty(value: Any) -> Any:
    """An empty variable in `api_keys: ${KEYS}` must not turn the keys off."""
    if isinstance(value, str) and not value.strip("[], \t\r\n"):
        raise ValueError("it is empty; to serve with no keys, leave the setting out")
    return value


def _listed(value: Any) -> Any:
    """One item may stand for a list, and so may several between commas, as in an environment variable."""
    if isinstance(value, list):
        return value
    if not isinstance(value, str):
        return [value]
    if not value.startswith("["):
        return list(filter(None, map(str.strip, value.split(","))))
    try:
        return yaml.load(value, yaml.BaseLoader)  # every item stays as it is written
    except yaml.YAMLError:
        raise ValueError("it starts with `[`, but is not a list") from None


def _header_name(name: str) -> str:
    if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII):
        raise ValueError("it is not the name of a header")
    if name.lower() in ("content-length", "content-type", "transfer-encoding", "connection"):
        raise ValueError("the gateway sets that header itself")
    return name.lower()


class Headers(dict[str, str]):
    """An upstream's own headers. They never change, so that an upstream can be a key."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))


Seconds = Annotated[float, Field(gt=0)]
Count = Annotated[int, Field(gt=0)]
Word = Annotated[str, AfterValidator(str.strip), Field(min_length=1)]
Words = Annotated[list[Word], NoDecode, BeforeValidator(_listed)]
File = Annotated[Path, AfterValidator(_beside_config)]
Character = Annotated[str, Field(min_length=1, max_length=1)]
HeaderName = Annotated[str, AfterValidator(_header_name)]
HeaderValue = Annotated[str, Field(pattern=r"^[ -~]*$")]
ReasoningField = Literal["reasoning_content", "reasoning"]


class Section(BaseModel):
    """A group of settings, which refuses a key that it does not know."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {key: value for key, value in data.items() if value is not None or key not in cls.model_fields}


class KeyConfig(Section):
    """An API key with a name, and what it may do. Several keys may share a name, as while one replaces another."""

    name: Word
    key: Word | None = None
    key_file: File | None = None
    models: Annotated[Words, Field(min_length=1)] | None = None
    max_streams: Count | None = None
    requests_per_minute: Count | None = None
    tokens_per_minute: Count | None = None
    priority: Annotated[int, Field(ge=-(2**31), lt=2**31)] = 0
    only_metrics: bool = False
    operator: bool = False

    @model_validator(mode="before")
    @classmethod
    def _no_empty_limits(cls, data: Any) -> Any:
        """Elsewhere null means absent, but here that would open access."""
        for name in ("models", "max_streams", "requests_per_minute", "tokens_per_minute", "only_metrics"):
            if isinstance(data, dict) and name in data and data[name] is None:
                raise ValueError(f"`{name}` is empty; for no limit, leave it out")
        return data

    @model_validator(mode="after")
    def _has_one_key(self) -> Self:
        if (self.key is None) == (self.key_file is None):
            raise ValueError("it needs either `key` or `key_file`")
        return self


def _kind_of_key(entry: Any) -> str:
    if isinstance(entry, dict | KeyConfig):
        return "named"
    return "plain"


def as_word(value: Any) -> str:
    """The same for what YAML has read as a boolean or a number, and for the text of a variable."""
    return str(value).strip().lower()


def _records_place(place: Any) -> Any:
    if as_word(place) in OFF_WORDS:
        return None
    if as_word(place) in ON_WORDS:
        raise ValueError("it should be a file's path, or `off`")
    return place


def _store_place(place: Any, info: ValidationInfo) -> Any:
    if as_word(place) in OFF_WORDS:
        return "off"
    if as_word(place) in ON_WORDS | _MEMORY_WORDS:
        return "memory"
    if not isinstance(place, str) or not place.strip():
        return place
    scheme, is_url, _ = place.partition("://")
    if not is_url:
        return str(_beside_config(Path(place), info).absolute())
    if scheme not in ("redis", "rediss", "valkey", "valkeys"):
        raise ValueError("it should be `memory`, `off`, a file, or a URL with redis, rediss, valkey or valkeys")
    return place


AnyKey = Annotated[Annotated[Word, Tag("plain")] | Annotated[KeyConfig, Tag("named")], Discriminator(_kind_of_key)]


class ServerConfig(Section):
    """The settings of the gateway as a whole."""

    host: Word = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65535)] = 8400
    api_keys: Annotated[list[AnyKey], NoDecode, BeforeValidator(_listed), BeforeValidator(_not_empty)] = []
    api_key_file: File | None = None
    lend_upstream_keys: bool = False
    share_prefix_cache: bool = False
    cors_origins: Words = []
    forward_headers: Annotated[list[HeaderName], NoDecode, BeforeValidator(_listed)] = []
    inspector: bool = True
    log_format: Literal["text", "json"] = "text"
    reasoning_field: ReasoningField = "reasoning_content"
    max_body_bytes: Count = 32 * 2**20
    max_streams: Count = 4096
    connect_timeout: Seconds = 5
    first_token_timeout: Seconds = 600
    token_timeout: Seconds = 120
    send_timeout: Seconds = 120
    ping_interval: Seconds = 15
    health_interval: Seconds = 5
    shutdown_grace: Annotated[float, Field(ge=0)] = 60
    max_attempts: Count = 6
    read_ahead: bool = True
    store: Annotated[Word, BeforeValidator(_store_place)] = "memory"
    store_max_bytes: Count = 128 * 2**20
    store_expiry: Seconds = 86_400
    store_timeout: Seconds = 0.5
    records_file: Annotated[File | None, BeforeValidator(_records_place)] = None
    record_logprobs: bool = False
    records: Literal["all", "faults"] = "all"
    recent_replies: Annotated[int, Field(ge=0)] = 0

    @field_validator("forward_headers")
    @classmethod
    def _no_clients_key(cls, names: list[str]) -> list[str]:
        for name in names:
            if name in ("authorization", "x-api-key", "host"):
                raise ValueError(
                    f"`{name}` is meant for the gateway; an upstream has `api_key` and `headers` of its own"
                )
        return names

    @field_validator("cors_origins")
    @classmethod
    def _as_browsers_send_them(cls, origins: list[str]) -> list[str]:
        return [origin.lower().rstrip("/") for origin in origins]

    @property
    def has_keys(self) -> bool:
        return bool(self.api_keys or self.api_key_file)

    @property
    def key_files(self) -> list[Path]:
        named = [key.key_file for key in self.api_keys if isinstance(key, KeyConfig)]
        return [file for file in (self.api_key_file, *named) if file]


class UpstreamConfig(Section):
    """A model server."""

    model_config = ConfigDict(frozen=True)

    url: Word
    kind: str = "auto"
    model: Word | None = None
    api_key: Annotated[str, AfterValidator(str.strip), Field(pattern=r"^[ -~]*$")] | None = None
    headers: Annotated[dict[HeaderName, HeaderValue], AfterValidator(lambda headers: Headers(headers))] = Headers()
    resolve: Literal["dns"] | None = None
    on_demand: bool = False

    @property
    def has_key(self) -> bool:
        is_in_header = any(re.search("auth|key|token|secret", name) for name in self.headers)
        return is_in_header or bool(self.api_key or httpx.URL(self.url).userinfo)

    @field_validator("kind")
    @classmethod
    def _known_kind(cls, kind: str) -> str:
        if kind != "auto" and kind not in KINDS:
            raise ValueError(f"it should be one of auto, {', '.join(KINDS)}")
        return kind

    @field_validator("url")
    @classmethod
    def _base_url(cls, url: str) -> str:
        if "://" not in url:
            url = f"http://{url}"
        url = re.sub(r"(/v1(/models|(/chat)?/completions)?)?/*$", "", url)
        try:
            parsed = httpx.URL(url)
        except httpx.InvalidURL as error:
            raise ValueError(str(error)) from None
        if parsed.scheme not in ("http", "https") or not parsed.host or (parsed.port or 0) > 65535:
            raise ValueError("it should look like http://host:8000")
        return url


class ModelConfig(Section):
    """An entry of `models`."""

    name: Word | None = None
    aliases: Words = []
    fallbacks: Words = []
    tokenizer: Word | None = None
    revision: Word | None = None
    chat_template: File | None = None
    chat_template_kwargs: dict[str, Any] = {}
    defaults: dict[str, Any] = {}  # `api/defaults.py` reads them
    format: Any = "auto"
    upstreams: list[UpstreamConfig] = []
    reasoning_field: ReasoningField | None = None
    thinking_budget: Annotated[int, Field(ge=0)] | None = None
    ensure_answer: bool = False
    strict_tools: bool = False
    loop_limit: Count | None = None
    calls_in_reasoning: bool = True
    greedy_structure: bool = False
    stop_scope: Literal["content", "all"] = "content"
    plain_readings: bool = True
    skip_special_tokens: bool = True
    special_replacements: dict[str, str] = {}
    metaspace_escape: tuple[Character, Character] | None = None
    trust_control_tokens: bool = False
    image_placeholder: Word | None = None
    max_images: Annotated[int, Field(ge=0)] = 64

    @field_validator("tokenizer")
    @classmethod
    def _folder_beside_config(cls, source: str, info: ValidationInfo) -> str:
        folder = _beside_config(Path(source), info)
        if info.context and folder.is_dir():
            return str(folder)
        return source

    @field_validator("format")
    @classmethod
    def _name_or_mapping(cls, format: Any) -> Any:
        if not isinstance(format, str | dict):
            raise ValueError("it should be `auto`, a built-in format's name, or a format written in place")
        if format != "auto":
            read_format(format)  # so that a mistake does not wait for the upstream to come up
        return format

    @model_validator(mode="after")
    def _says_what_to_serve(self) -> "ModelConfig":
        if not (self.upstreams or self.tokenizer):
            raise ValueError("it needs `upstreams`, or a `tokenizer` to run on the embedded engine")
        if not self.name and any(upstream.on_demand for upstream in self.upstreams):
            raise ValueError("it needs a `name`, since an upstream with `on_demand` is not asked for its models")
        return self

    @property
    def codec_settings(self) -> str:
        """All that goes into loading the model, apart from its files."""
        names = {
            "revision",
            "chat_template",
            "chat_template_kwargs",
            "format",
            "trust_control_tokens",
            "image_placeholder",
        }
        return repr(self.model_dump(include=names | set(DecoderSettings.__struct_fields__)))

    @property
    def decoder_settings(self) -> DecoderSettings:
        return DecoderSettings(**{name: getattr(self, name) for name in DecoderSettings.__struct_fields__})


class Config(Section):
    """All the settings."""

    server: ServerConfig = ServerConfig()
    models: Annotated[list[ModelConfig], Field(min_length=1)] = [ModelConfig(tokenizer=DEFAULT_MODEL)]

    @model_validator(mode="after")
    def _names_fit(self) -> "Config":
        names = [model.name for model in self.models if model.name]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise ValueError(f"two models are named {twice!r}; replicas of one model go in its `upstreams`")
        if len(names) == len(self.models):  # otherwise only the servers know which models there are
            for fallback in (fallback for model in self.models for fallback in model.fallbacks):
                if fallback not in names:
                    raise ValueError(f"the fallback {fallback!r} is none of the models: {', '.join(names)}")
        return self
