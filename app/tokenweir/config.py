"""The settings, from flags, the environment and a YAML file, in that order of precedence."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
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
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_core import ErrorDetails
from pydantic_settings import BaseSettings, EnvSettingsSource, NoDecode, SettingsConfigDict

from tokenweir.decoding.decoder import DecoderSettings
from tokenweir.errors import SetupError, place_of
from tokenweir.formats.definitions import read_format
from tokenweir.model.source import read_text
from tokenweir.upstream.registry import KINDS

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

# What people type where a setting takes a file, and they mean none. A file of such a name is written `./none`.
_OFF_WORDS = {"off", "none", "false", "no", "n", "0", "null", "nil", "~", "disable", "disabled", "never"}
_ON_WORDS = {"on", "true", "yes", "y", "1", "enable", "enabled", "default"}
_MEMORY_WORDS = {"memory", ":memory:", "in-memory", "in_memory", "inmemory", "mem", "ram"}

_VARIABLE = re.compile(r"\$\{(\w+)\}")
# The start of any `${`, or a whole item that is a variable as a shell, Kubernetes or Windows writes it.
_UNEXPANDED = re.compile(r"""\$\{+ *[\w.]*|(?<![^\s,\["'])(\$[A-Z_]+|\$\(\w+\)|%[A-Z_]+%)(?![^\s,\]}"'])""")
_FREE_TEXT = ("chat_template_kwargs", "format", "special_replacements", "image_placeholder")
_KEY_SETTINGS = ("api_keys", "api_key_file")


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


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {key: value for key, value in data.items() if value is not None or key not in cls.model_fields}


class KeyConfig(_Section):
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


def _as_word(value: Any) -> str:
    """The same for what YAML has read as a boolean or a number, and for the text of a variable."""
    return str(value).strip().lower()


def _records_place(place: Any) -> Any:
    if _as_word(place) in _OFF_WORDS:
        return None
    if _as_word(place) in _ON_WORDS:
        raise ValueError("it should be a file's path, or `off`")
    return place


def _store_place(place: Any, info: ValidationInfo) -> Any:
    if _as_word(place) in _OFF_WORDS:
        return "off"
    if _as_word(place) in _ON_WORDS | _MEMORY_WORDS:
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


class ServerConfig(_Section):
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


class _ServerEnvironment(BaseSettings, ServerConfig):
    model_config = SettingsConfigDict(env_prefix="TOKENWEIR_", env_ignore_empty=True)


class UpstreamConfig(_Section):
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


class ModelConfig(_Section):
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


class Config(_Section):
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


@dataclass(frozen=True)
class ConfigSource:
    """Where the settings come from, so that they can be read again. `server` and `model` hold the flags."""

    file: Path | None = None
    server: Mapping[str, Any] = field(default_factory=dict)
    model: Mapping[str, Any] | None = None

    def load(self) -> Config:
        return load_config(self.file, self.server, self.model)

    def without_removed_keys(self, settings: ServerConfig) -> ServerConfig:
        """The settings, less the API keys and key files that the file no longer mentions.

        This is for a file that does not load. It may not even be YAML, so it is taken as a heap of words.
        """
        if self.file is None:
            return settings
        try:
            text = self.file.read_text(encoding="utf-8-sig", errors="replace")
        except OSError:
            return settings
        text = re.sub(r"(^|\s)#.*", " ", text)
        text = re.sub(r"""\bapi_key["']? *: *\S+""", " ", text)  # an upstream's, which may be the same key
        words = _words_of(_VARIABLE.sub(lambda variable: os.environ.get(variable[1], ""), text))
        folder = self.file.parent

        def is_mentioned(entry: str | Path | KeyConfig | None) -> bool:
            if isinstance(entry, KeyConfig):
                return is_mentioned(entry.key or entry.key_file)
            if isinstance(entry, Path):
                return any(folder / Path(word).expanduser() == entry for word in words if word.endswith(entry.name))
            return entry is not None and _words_of(entry) <= words

        left: dict[str, Any] = {"api_keys": list(filter(is_mentioned, settings.api_keys))}
        if not is_mentioned(settings.api_key_file):
            left["api_key_file"] = None
        overridden = _overrides(self.server)
        return settings.model_copy(update={name: left[name] for name in left if name not in overridden})


def _words_of(text: str) -> set[str]:
    return set(re.findall(r"""[^\s,\[\]{}"']+""", text))


def load_config(
    file: Path | None = None, server: Mapping[str, Any] = {}, model: Mapping[str, Any] | None = None
) -> Config:
    data = {}
    if file:
        data = _expanded(_read_yaml(file))
        check_expanded(data, str(file))
    check_expanded(model, "a flag or its variable")
    overrides = _overrides(server)
    if isinstance(written := data.get("server") or {}, dict):
        data["server"] = written | overrides
    if model:
        data["models"] = [model]
    config = _validated(data, file, overrides)
    _check_key_variables(config.server)
    return config


def _overrides(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that the environment and the flags give."""
    overrides = EnvSettingsSource(_ServerEnvironment)()
    for name, value in overrides.items():
        check_expanded(value, f"TOKENWEIR_{name.upper()}")
    overrides |= {name: value for name, value in flags.items() if value is not None}
    for name in overrides.keys() & {"api_key_file", "records_file"}:
        if _as_word(overrides[name]) not in _OFF_WORDS | _ON_WORDS:
            overrides[name] = Path(overrides[name]).expanduser().absolute()
    return overrides


def _check_key_variables(settings: ServerConfig) -> None:
    """Any other variable that is empty or misspelt is passed over, but one of these would leave the gateway open."""
    for name, value in os.environ.items():
        prefix, _, setting = name.lower().partition("_")
        if prefix != "tokenweir":
            continue
        if setting in _KEY_SETTINGS:
            if not value.strip():
                raise SetupError(f"{name} is empty: give it a value, or unset it")
        elif "key" in setting and "upstream" not in setting and not settings.has_keys:
            raise SetupError(f"{name} is not a setting, and there is no API key: did you mean TOKENWEIR_API_KEYS?")


def check_expanded(value: Any, place: str) -> None:
    """Refuse a variable that stands where its value should. As a key, anyone could guess it."""
    if isinstance(value, dict):
        value = [item for name, item in value.items() if name not in _FREE_TEXT]
    if isinstance(value, list):
        for item in value:
            check_expanded(item, place)
    elif isinstance(value, str) and (found := _UNEXPANDED.search(value)):
        raise SetupError(
            f"{place} holds a variable that was not expanded, at `{found[0]}`: "
            "only a plain `${NAME}` is, and only in the config file"
        )


def model_config(settings: Mapping[str, Any]) -> ModelConfig:
    return _validated({"models": [settings]}, None, {}).models[0]


def _validated(data: Mapping[str, Any], file: Path | None, overrides: Mapping[str, Any]) -> Config:
    context = None
    if file:
        context = {"folder": file.parent}
    try:
        return Config.model_validate(data, context=context)
    except ValidationError as error:
        raise SetupError("; ".join(_explain(problem, file, overrides) for problem in error.errors())) from None


class _SpelledFloat(float):
    """A number wherever one can stand, and as text just what was written."""

    spelling: str

    def __new__(cls, number: float, spelling: str = "") -> Self:
        made = super().__new__(cls, number)
        made.spelling = spelling
        return made

    def __str__(self) -> str:
        return self.spelling


class _YamlLoader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """PyYAML would silently keep the last of two equal keys."""
        seen = []
        for key, _ in node.value:
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"the key {key.value!r} is there twice", problem_mark=key.start_mark)
            seen.append(key.value)
        return super().construct_mapping(node, deep)

    def construct_number(self, node: yaml.ScalarNode) -> Any:
        """A name such as 3.10, or a commit such as 0123456, would not survive as a number."""
        number: float
        if node.tag.endswith("int"):
            number = self.construct_yaml_int(node)
        else:
            number = self.construct_yaml_float(node)
        if str(number) == node.value:
            return number
        if isinstance(number, float):
            return _SpelledFloat(number, node.value)
        return node.value


for _tag in ("int", "float"):
    _YamlLoader.add_constructor(f"tag:yaml.org,2002:{_tag}", _YamlLoader.construct_number)


def _read_yaml(file: Path) -> dict[str, Any]:
    try:
        data = yaml.load(read_text(file), _YamlLoader)
    except yaml.MarkedYAMLError as error:
        line = ""
        if error.problem_mark:
            line = f", line {error.problem_mark.line + 1}"
        raise SetupError(f"{file}{line} is not valid YAML: {error.problem}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise SetupError(f"{file} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(data, dict | None):
        raise SetupError(f"{file} should hold the keys `server` and `models`")
    return data or {}


def _expanded(value: Any, holds_keys: bool = False) -> Any:
    if isinstance(value, dict):
        return {key: _expanded(item, holds_keys or key in _KEY_SETTINGS) for key, item in value.items()}
    if isinstance(value, list):
        return [_expanded(item, holds_keys) for item in value]
    if not isinstance(value, str):
        return value
    for name in _VARIABLE.findall(value):
        if name not in os.environ:
            raise SetupError(f"the config uses the environment variable {name!r}, which is not set")
        if holds_keys and not os.environ[name].strip():
            raise SetupError(f"the config's API keys use the environment variable {name!r}, which is empty")
    return _VARIABLE.sub(lambda variable: os.environ[variable[1]], value)


def _explain(problem: ErrorDetails, file: Path | None, overrides: Mapping[str, Any]) -> str:
    """Never quotes the value, which may be a key."""
    steps = [step for step in problem["loc"] if step not in ("plain", "named")]
    place = place_of(steps)
    if len(steps) > 1 and steps[0] == "server" and steps[1] in overrides:
        return f"`{steps[1]}`, set by a flag or by TOKENWEIR_{str(steps[1]).upper()}: {problem['msg']}"
    where = ""
    if file:
        where = f"{file}: "
    if problem["type"] == "extra_forbidden":
        sections: dict[Any, type[_Section]] = {
            "server": ServerConfig,
            "models": ModelConfig,
            "upstreams": UpstreamConfig,
            "api_keys": KeyConfig,
        }
        known = next((sections[step] for step in reversed(steps[:-1]) if step in sections), Config).model_fields
        guess = get_close_matches(str(steps[-1]), known, n=1)
        if guess:
            return f"{where}unknown key `{place}`: did you mean `{guess[0]}`?"
        return f"{where}unknown key `{place}`: the keys there are {', '.join(known)}"
    if place:
        where += f"`{place}`: "
    if problem["type"] == "model_type":
        return f"{where}it should be a set of `key: value` lines"
    return where + problem["msg"].removeprefix("Value error, ")
