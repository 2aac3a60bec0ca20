"""API keys: who may ask, and for what."""

from collections.abc import Mapping
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

from tokenweir.config import Config, KeyConfig, ServerConfig
from tokenweir.config_source import check_expanded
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
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None
    priority: int | None = None  # None for a key with no name


class Keys:
    """The keys that are accepted. It is false only if the gateway has never had any, and then everyone is served."""

    def __init__(self, settings: ServerConfig) -> None:
        self._callers: dict[bytes, Caller] = {}  # by the key's digest
        self._are_required = False
        self.has_several_owners = False
        if mistakes := self.change_to(settings):
            raise mistakes[0]

    def __bool__(self) -> bool:
        return self._are_required

    def change_to(self, settings: ServerConfig) -> list[SetupError]:
        """Accept these keys and no others, and return what is wrong with them.

        A mistake costs only the keys that it touches. To stop at one would keep keys that have been taken away.
        """
        mistakes: list[SetupError] = []

        def keys_in(file: Path) -> list[str]:
            try:
                return _read_keys(file)
            except SetupError as error:
                mistakes.append(error)
                return []

        plain = [key for key in settings.api_keys if isinstance(key, str)]
        if settings.api_key_file:
            plain += keys_in(settings.api_key_file)
        callers = {digest: Caller(digest) for digest in map(_digest, map(str.encode, plain))}
        disputed = set()
        for named in (key for key in settings.api_keys if isinstance(key, KeyConfig)):
            caller = _caller_of(named)
            keys = [named.key or ""]
            if named.key_file:
                keys = keys_in(named.key_file)
            for digest in map(_digest, map(str.encode, keys)):
                if callers.setdefault(digest, caller) != caller:
                    disputed.add(digest)
                    mistakes.append(
                        SetupError(f"the key named {named.name!r} is also given under another name, or none")
                    )
        for digest in disputed:  # it keeps the rights that it had, if any
            del callers[digest]
            if digest in self._callers:
                callers[digest] = self._callers[digest]

        self._callers = callers
        self.has_several_owners = len({caller.owner for caller in callers.values() if not caller.only_metrics}) > 1
        self._are_required = self._are_required or settings.has_keys
        if settings.key_files and not callers:
            mistakes.append(SetupError(f"{settings.key_files[0]} holds no key: write one on each line"))
        elif self._are_required and not callers:
            mistakes.append(SetupError("no API key is left, so nobody is served; to serve with none, restart"))
        return mistakes

    def priority_of(self, caller: Caller) -> int | None:
        """The most urgent that its requests may be. None is no bound, where there is nobody to overtake."""
        if caller.priority is None and self.has_several_owners:
            return 0
        return caller.priority

    def caller(self, headers: Mapping[str, str]) -> Caller:
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer":
            bearer = ""
        for key in (bearer, headers.get("x-api-key", "")):
            if caller := self._callers.get(_digest(key.strip().encode("latin-1"))):
                return caller
        message = "a valid API key is needed, as `Authorization: Bearer KEY` or `x-api-key: KEY`"
        raise RequestError(message, status=401, code="invalid_api_key")


def check_lending(config: Config) -> None:
    """For a gateway that listens beyond loopback: whoever can reach it must not get the use of an upstream's key."""
    if config.server.has_keys or config.server.lend_upstream_keys:
        return
    if any(upstream.has_key for model in config.models for upstream in model.upstreams):
        raise SetupError(
            "the gateway listens beyond loopback with no API key of its own, so it would lend its upstream's key to "
            "the network: set `api_keys` (TOKENWEIR_API_KEYS) or, to allow that, `lend_upstream_keys` "
            "(TOKENWEIR_LEND_UPSTREAM_KEYS=true)"
        )


def _digest(key: bytes) -> bytes:
    """Only digests are compared, so the time that it takes tells nothing of a key."""
    return sha256(key).digest()


def _caller_of(key: KeyConfig) -> Caller:
    models = None
    if key.models is not None:
        models = frozenset(key.models)
    return Caller(
        f"name:{key.name}".encode(),
        key.name,
        models,
        key.max_streams,
        key.only_metrics,
        key.operator,
        key.requests_per_minute,
        key.tokens_per_minute,
        key.priority,
    )


def _read_keys(file: Path) -> list[str]:
    lines = map(str.strip, read_text(file).splitlines())
    keys = [line for line in lines if line and not line.startswith("#")]
    check_expanded(keys, str(file))
    return keys
