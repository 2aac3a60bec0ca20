"""Every failure that tokenweir can explain, sorted by who has to act on it."""


class TokenweirError(Exception):
    """Its message is one line, fit to be shown without a traceback."""


class SetupError(TokenweirError):
    """The operator has to change a setting or a file. The message says what to do."""


class RequestError(TokenweirError):
    """A request cannot be served. By default, the client has to change it."""

    retry_after: str | None = None  # a model server's own `Retry-After`, to be passed on

    def __init__(self, message: str, *, status: int = 400, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code


class ContextOverflowError(RequestError):
    """Each agent looks for another phrase before it compacts its history, so the message holds them all."""

    def __init__(self, tokens: int, limit: int) -> None:
        tokens = max(tokens, limit + 1)  # a prompt that fills the context leaves no room for the reply's first token
        super().__init__(
            f"prompt is too long: {tokens} tokens > {limit} maximum. This model's maximum context length is "
            f"{limit} tokens; the input exceeds the context window (context_length_exceeded).",
            param="messages",
            code="context_length_exceeded",
        )


class UpstreamError(RequestError):
    """A model server failed through no fault of the request, so another attempt may succeed."""

    def __init__(self, summary: str, detail: str = "", *, status: int = 502, is_refusal: bool = False) -> None:
        super().__init__(f"{summary}: {detail}" if detail else summary, status=status, code="upstream_error")
        self.summary = summary  # for the log: the server's own words may quote a prompt or a reply
        self.is_refusal = is_refusal  # the server works but turned the request away, so only another is worth asking
