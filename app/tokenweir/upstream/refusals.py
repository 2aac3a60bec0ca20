"""What a model server says when it turns a request down, and whose fault that is."""

import re
from typing import Any

import httpx

from tokenweir.errors import (
    ConstraintRefusedError,
    ContextOverflowError,
    ImageRefusedError,
    RequestError,
    UpstreamError,
)
from tokenweir.model.ids import encode_json
from tokenweir.upstream.interface import JsonSchema, Leg, Native

BAD_REQUEST_STATUSES = (400, 413, 422)
_OVERFLOW = re.compile(r"maximum (context|model) length|exceeds the available context|longer than the model's context")
_WORD_FOR_IMAGES = re.compile(r"\w*(?:image|bitmap|multimodal|media)\w*", re.IGNORECASE)
_IMAGE_LIMIT = re.compile(r"at most (\d+) image|exceeds limit (\d+)", re.IGNORECASE)
_RETRY_AFTER = re.compile(r"[\w ,:]{1,40}", re.ASCII)  # seconds, or a date


class ServerError(Exception):
    """What a server said had gone wrong, in whichever shape. Its `status` is None if the server gave none."""

    def __init__(self, error: Any, status: int | None = None, retry_after: str = "") -> None:
        details = {"message": error}
        if isinstance(error, dict):
            details = error
        super().__init__(str(details.get("message") or details.get("detail") or error)[:1000])
        self.status = status
        code = details.get("code") or details.get("status_code")
        if status in (None, 500) and isinstance(code, int):
            self.status = code
        self.headers: dict[str, str] = {}  # that the client may be given too
        if _RETRY_AFTER.fullmatch(retry_after):
            self.headers["Retry-After"] = retry_after

    @classmethod
    def of(cls, response: httpx.Response) -> "ServerError":
        """The error in a response that has been read."""
        try:
            error = response.json()
        except ValueError:
            error = response.text or response.reason_phrase
        if isinstance(error, dict):
            error = error.get("error", error)
        return cls(error, response.status_code, response.headers.get("retry-after", ""))


def refusal_of(error: ServerError, leg: Leg) -> RequestError:
    """An error for which the server blames the request, by the part of the leg that it is about."""
    words = str(error)
    if _OVERFLOW.search(words):
        return ContextOverflowError.in_servers_words(words)
    if leg.images and _is_about_images(words, leg):
        if limit := _IMAGE_LIMIT.search(words):
            return ImageRefusedError(words, int(limit[1] or limit[2]))
        return ImageRefusedError(words)
    message = f"the model server refused the request: {words}"
    if leg.constraint:
        return ConstraintRefusedError(message, code="upstream_error")
    return RequestError(message, code="upstream_error")


def is_not_loaded(error: ServerError) -> bool:
    """llama-server's router answers so with a 400, though the request is good."""
    return str(error) == "model is not loaded"


def _is_about_images(words: str, leg: Leg) -> bool:
    """An error about a grammar quotes it, and a schema may well have a key such as `media_type`."""
    grammar = ""
    if isinstance(leg.constraint, JsonSchema | Native):
        grammar = encode_json(leg.constraint).decode().lower()
    return any(word not in grammar for word in _WORD_FOR_IMAGES.findall(words.lower()))


def failure_of(error: ServerError, status: int) -> RequestError:
    """An error that is not the client's to mend."""
    if status in (404, 429, 503):  # another replica may well have the model, or room
        summary = f"the model server turned the request away with status {status}"
        if status == 404:
            status = 502
        refusal = UpstreamError(summary, str(error), status=status, is_refusal=True)
        refusal.headers = error.headers
        return refusal
    if 400 <= status < 500:  # such as a wrong key between the gateway and its upstream
        return RequestError(f"the model server refused the request: {error}", status=502, code="upstream_error")
    return UpstreamError(f"the model server failed with status {status}", str(error))
