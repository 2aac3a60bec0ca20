"""Every failure that tokenweir can explain, sorted by who has to act on it."""

from collections.abc import Iterable


class TokenweirError(Exception):
    """Its message is one line, fit to be shown without a traceback."""


class SetupError(TokenweirError):
    """The operator has to change a setting or a file. The message says what to do."""


class RequestError(TokenweirError):
    """A request cannot be served. By default, the client has to change it."""

    def __init__(self, message: str, *, status: int = 400, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code
        self.headers: dict[str, str] = {}  # for the response


class ContextOverflowError(RequestError):
    """A prompt leaves no room for a reply.

    Each agent looks for another phrase before it compacts its history, so the message holds them all.
    """

    def __init__(self, message: str) -> None:
        message = f"prompt is too long: {message}; the input exceeds the context window (context_length_exceeded)."
        super().__init__(message, param="messages", code="context_length_exceeded")

    @classmethod
    def counted(cls, tokens: int, context: int, is_whole: bool = True) -> "ContextOverflowError":
        """`tokens` is the count of the whole prompt, or of as much as it took to see that it cannot fit."""
        longest = context - 1 if tokens == context else context  # the reply's first token needs a place too
        where = "" if is_whole else ", and counting stopped there"
        return cls(
            f"{tokens} tokens > {longest} maximum{where}. This model's maximum context length is {context} tokens"
        )

    @classmethod
    def in_servers_words(cls, words: str) -> "ContextOverflowError":
        """Only the server knows what it counted, so we give no number of our own."""
        return cls(f"it is over this model's maximum context length. The model server says: {words.rstrip('.')}")


class ConstraintRefusedError(RequestError):
    """A model server turned down a request with a constraint. It may take a looser one."""


class ImageRefusedError(RequestError):
    """A model server could not use one of a prompt's images, or takes no more than `limit`."""

    def __init__(self, words: str, limit: int | None = None) -> None:
        super().__init__(f"the model server refused an image: {words}", code="upstream_error")
        self.limit = limit


class UpstreamError(RequestError):
    """A model server failed through no fault of the request, so another attempt may succeed."""

    def __init__(self, summary: str, detail: str = "", *, status: int = 502, is_refusal: bool = False) -> None:
        super().__init__(f"{summary}: {detail}" if detail else summary, status=status, code="upstream_error")
        self.summary = summary  # for the log: the server's own words may quote a prompt or a reply
        self.is_refusal = is_refusal  # the server works but turned the request away, so only another is worth asking


def place_of(steps: Iterable[str | int]) -> str:
    """A place in a request or a config as users write it, such as `messages[2].content`."""
    place = ""
    for step in steps:
        if isinstance(step, int):
            place += f"[{step}]"
        else:
            place += f".{step[:100]}"
    return place.lstrip(".")
