"""Loading the settings from flags, the environment and a YAML file, in that order of precedence."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Self

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails
from pydantic_settings import BaseSettings, EnvSettingsSource, SettingsConfigDict

from tokenweir.config import (
    OFF_WORDS,
    ON_WORDS,
    Config,
    KeyConfig,
    ModelConfig,
    Section,
    ServerConfig,
    UpstreamConfig,
    as_word,
)
from tokenweir.errors import SetupError, place_of
from tokenweir.model.source import read_text

_VARIABLE = re.compile(r"\$\{(\w+)\}")
# The start of any `${`, or a whole item that is a variable as a shell, Kubernetes or Windows writes it.
_UNEXPANDED = re.compile(r"""\$\{+ *[\w.]*|(?<![^\s,\["'])(\$[A-Z_]+|\$\(\w+\)|%[A-Z_]+%)(?![^\s,\]}"'])""")
_FREE_TEXT = ("chat_template_kwargs", "format", "special_replacements", "image_placeholder")
_KEY_SETTINGS = ("api_keys", "api_key_file")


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


class _ServerEnvironment(BaseSettings, ServerConfig):
    model_config = SettingsConfigDict(env_prefix="TOKENWEIR_", env_ignore_empty=True)


def _overrides(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that the environment and the flags give."""
    overrides = EnvSettingsSource(_ServerEnvironment)()
    for name, value in overrides.items():
        check_expanded(value, f"TOKENWEIR_{name.upper()}")
    overrides |= {name: value for name, value in flags.items() if value is not None}
    for name in overrides.keys() & {"api_key_file", "records_file"}:
        if as_word(overrides[name]) not in OFF_WORDS | ON_WORDS:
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
        sections: dict[Any, type[Section]] = {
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
