"""API keys: who may ask, and for what."""

from collections.abc import Mapping
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

from tokenweir.config import KeyConfig, ServerConfig
from tokenweir.errors import RequestError, SetupError
from tokenweir.model.source import read_text


@dataclass(frozen=True)
class Caller:
    """Whoever holds a key. Where there are no keys, everyone is the one default caller."""

    owner: bytes = b""  # of what is stored: it stands for the name, or else for the key
    name: str = ""
    models: frozenset[str] | None = None  # None is all of them
    max_streams: int | None = None
    only_metrics: bool = False
    is_operator: bool = False


class Keys:
    """The keys that are accepted. With none, everyone is."""

    def __init__(self, settings: ServerConfig) -> None:
        plain = [key for key in settings.api_keys if isinstance(key, str)]
        plain += _keys_in(settings.api_key_file) if settings.api_key_file else []
        self._callers = {digest: Caller(digest) for digest in (_digest(key.encode()) for key in plain)}
        for named in (key for key in settings.api_keys if isinstance(key, KeyConfig)):
            caller = _caller_of(named)
            for key in _keys_in(named.key_file) if named.key_file else [named.key or ""]:
                if self._callers.setdefault(_digest(key.encode()), caller) != caller:
                    raise SetupError(f"the key named {named.name!r} is also given under another name, or none")
        # To empty one file revokes its keys, but it must not turn the keys off.
        if settings.key_files and not self._callers:
            raise SetupError(f"{settings.key_files[0]} holds no key: write one on each line")

    def __bool__(self) -> bool:
        return bool(self._callers)

    def caller(self, headers: Mapping[str, str]) -> Caller:
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        for key in (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
            if caller := self._callers.get(_digest(key.strip().encode("latin-1"))):
                return caller
        message = "a valid API key is needed, as `Authorization: Bearer KEY` or `x-api-key: KEY`"
        raise RequestError(message, status=401, code="invalid_api_key")


def _digest(key: bytes) -> bytes:
    """Only digests are compared, so the time that it takes tells nothing of a key."""
    return sha256(key).digest()


def _caller_of(key: KeyConfig) -> Caller:
    models = None if key.models is None else frozenset(key.models)
    return Caller(f"name:{key.name}".encode(), key.name, models, key.max_streams, key.only_metrics, key.operator)


def _keys_in(file: Path) -> list[str]:
    lines = map(str.strip, read_text(file).splitlines())
    return [line for line in lines if line and not line.startswith("#")]
