"""API keys: who may ask."""

from hashlib import sha256
from hmac import compare_digest

from starlette.datastructures import Headers

from tokenweir.config import ServerConfig
from tokenweir.errors import RequestError, SetupError
from tokenweir.model.source import read_text


class Keys:
    """The keys that are accepted. With none, everyone is."""

    def __init__(self, settings: ServerConfig) -> None:
        keys = list(settings.api_keys)
        if settings.api_key_file:
            lines = map(str.strip, read_text(settings.api_key_file).splitlines())
            from_file = [line for line in lines if line and not line.startswith("#")]
            if not from_file:
                raise SetupError(f"{settings.api_key_file} holds no key: write one on each line")
            keys += from_file
        self._digests = [sha256(key.encode()).digest() for key in keys]  # of one length, so time tells nothing

    def __bool__(self) -> bool:
        return bool(self._digests)

    def check(self, headers: Headers) -> None:
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        given = (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        digests = [sha256(key.strip().encode("latin-1")).digest() for key in given]
        if not sum(compare_digest(digest, known) for digest in digests for known in self._digests):
            message = "a valid API key is needed, as `Authorization: Bearer KEY` or `x-api-key: KEY`"
            raise RequestError(message, status=401, code="invalid_api_key")
