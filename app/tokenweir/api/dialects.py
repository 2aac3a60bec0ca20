"""The APIs through which a client can ask for generation. Each is one entry of `DIALECTS`."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tokenweir.api.anthropic.encoder import MessagesEncoder
from tokenweir.api.anthropic.request import MessagesRequest
from tokenweir.api.chat.encoder import chat_encoder
from tokenweir.api.chat.request import ChatRequest
from tokenweir.api.completions import CompletionEncoder, CompletionRequest
from tokenweir.api.errors import anthropic_error, openai_error
from tokenweir.api.infill import InfillEncoder, InfillRequest
from tokenweir.api.responses.encoder import CompactionEncoder, overflow_as_stream, responses_encoder
from tokenweir.api.responses.request import CompactRequest, ResponsesRequest
from tokenweir.api.responses.stored import StoredResponses
from tokenweir.api.tokens import CountTokensRequest, InputTokensRequest, TokenRequest
from tokenweir.api.wire import ApiRequest, Encoder, Json, State
from tokenweir.errors import RequestError
from tokenweir.generation.job import Job

StateRoute = Callable[[Any, Mapping[str, str]], Awaitable[Json]]  # given the caller's state, and the URL's parameters


@dataclass(frozen=True)
class Dialect:
    """One API: where it is served, how its requests are read, and how its answers and errors look."""

    paths: tuple[str, ...]  # that take a POST of `request`
    request: type[ApiRequest]
    encoder: Callable[[Any, Job], Encoder]  # given the request
    operation: str = "chat"  # as OpenTelemetry names it
    error_body: Callable[[RequestError], Json] = openai_error  # also for the paths below its own
    # The frames to send in place of an error status, for a client that would not act on the status.
    error_frames: Callable[[Any, RequestError], bytes | None] = lambda request, error: None
    counting_routes: Mapping[str, type[TokenRequest]] = field(default_factory=dict)
    state: type[State] = State
    state_routes: Mapping[tuple[str, str], StateRoute] = field(default_factory=dict)


DIALECTS = (
    Dialect(("/v1/chat/completions", "/chat/completions"), ChatRequest, chat_encoder),
    Dialect(("/v1/completions",), CompletionRequest, CompletionEncoder, operation="text_completion"),
    Dialect(("/infill",), InfillRequest, InfillEncoder, operation="text_completion"),
    Dialect(
        ("/v1/responses",),
        ResponsesRequest,
        responses_encoder,
        error_frames=overflow_as_stream,
        counting_routes={"/v1/responses/input_tokens": InputTokensRequest},
        state=StoredResponses,
        state_routes={
            ("GET", "/v1/responses/{id}"): StoredResponses.retrieve,
            ("DELETE", "/v1/responses/{id}"): StoredResponses.delete,
            ("GET", "/v1/responses/{id}/input_items"): StoredResponses.list_input_items,
        },
    ),
    Dialect(("/v1/responses/compact",), CompactRequest, CompactionEncoder, state=StoredResponses),
    Dialect(
        ("/v1/messages",),
        MessagesRequest,
        MessagesEncoder,
        error_body=anthropic_error,
        counting_routes={"/v1/messages/count_tokens": CountTokensRequest},
    ),
)


def error_body(error: RequestError, path: str) -> Json:
    """An error in the envelope of the API that a path belongs to."""
    for dialect in DIALECTS:
        if path.startswith(dialect.paths):
            return dialect.error_body(error)
    return openai_error(error)
