"""The built-in formats, and reading a format that an operator wrote."""

from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from typing import Any

import msgspec
import yaml

from tokenweir.decoding.format import Format
from tokenweir.errors import SetupError


def builtin_formats() -> dict[str, Format]:
    return {name: read_format(name) for name in _builtin_data()}


def read_format(written: str | Mapping[str, Any]) -> Format:
    """Read a built-in format's name, or a format written out. One that `extends` another states how it differs."""
    try:
        return msgspec.convert(_resolve(written), Format)
    except msgspec.ValidationError as error:
        raise SetupError(f"the format has a mistake: {error}".replace("`$.", "`format.")) from error


def format_as_yaml(format: Format) -> str:
    """YAML that can stand under `format:` in the config."""
    return yaml.dump(msgspec.to_builtins(format), Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=10_000)


class _Dumper(yaml.SafeDumper):
    """Keeps each marker on one line, with its whitespace in plain sight."""

    def represent_scalar(self, tag: str, value: str, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, style if value.isprintable() else '"')

    def ignore_aliases(self, data: object) -> bool:
        return True


@cache
def _builtin_data() -> dict[str, Any]:
    paths = sorted((files(__package__) / "builtin").iterdir(), key=lambda path: path.name)
    return {path.name.removesuffix(".yaml"): yaml.safe_load(path.read_bytes()) for path in paths}


def _resolve(written: str | Mapping[str, Any]) -> dict[str, Any]:
    if isinstance(written, str):
        if written not in _builtin_data():
            raise SetupError(f"no built-in format is named {written!r}; there are: {', '.join(_builtin_data())}")
        return _resolve(_builtin_data()[written]) | {"name": written}
    own = dict(written)
    if "extends" in own:
        parent = _resolve(str(own.pop("extends"))) | {"name": "custom"}
    else:
        parent = {}
    return _merged(parent, own)


def _merged(parent: Mapping[str, Any], child: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(parent)
    for key, value in child.items():
        inherited = merged.get(key)
        if isinstance(inherited, dict) and isinstance(value, dict):
            merged[key] = _merged(inherited, value)
        else:
            merged[key] = value
    return merged
