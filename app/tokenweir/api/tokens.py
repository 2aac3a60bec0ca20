"""`/tokenize` and `/detokenize` in vLLM's shape, and the two routes that count a request's prompt."""

from abc import abstractmethod
from typing import Annotated

from pydantic import AliasChoices, Field, StrictInt

from tokenweir.api.anthropic.request import MessagesRequest
from tokenweir.api.chat.request import ChatFields, ChatMessage
from tokenweir.api.responses.request import ResponsesRequest
from tokenweir.api.wire import Json, PromptRequest
from tokenweir.codec import Codec
from tokenweir.errors import RequestError
from tokenweir.generation.request import check_ids
from tokenweir.prompt.conversation import Conversation

MAX_COUNTED = 2_000_000  # tokens. More than a context may be counted, but not without a bound on the memory


class TokenRequest(PromptRequest):
    """A request that needs no generation."""

    model: str | None = None
    cache_salt: str | None = None

    def counted(self) -> Conversation | None:
        """The conversation whose prompt it asks about, if it does."""
        return None

    @abstractmethod
    def answer(self, codec: Codec, context: int | None, ids: list[int]) -> Json:
        """`ids` are those of that prompt."""


class TokenizeRequest(TokenRequest, ChatFields):
    """A text, or a chat request, whose ids are wanted."""

    messages: list[ChatMessage] = []
    prompt: Annotated[str | None, Field(validation_alias=AliasChoices("prompt", "text", "content"))] = None
    add_special_tokens: bool = True

    def counted(self) -> Conversation | None:
        if bool(self.messages) == (self.prompt is not None):
            raise RequestError("give either `prompt` or `messages`", param="prompt")
        if not self.messages:
            return None
        return self.conversation()

    def answer(self, codec: Codec, context: int | None, ids: list[int]) -> Json:
        if self.prompt is not None:
            ids = list(codec.raw_prompt(self.prompt, self.add_special_tokens, MAX_COUNTED).ids)
        return {"tokens": ids, "count": len(ids), "max_model_len": context}


class DetokenizeRequest(TokenRequest):
    """Ids whose text is wanted."""

    tokens: list[StrictInt]
    skip_special_tokens: bool = False

    def answer(self, codec: Codec, context: int | None, ids: list[int]) -> Json:
        check_ids(codec, self.tokens, "tokens")
        return {"prompt": codec.detokenize(self.tokens, self.skip_special_tokens)}


class CountTokensRequest(TokenRequest, MessagesRequest):
    """A Messages request whose prompt is only to be counted."""

    def counted(self) -> Conversation:
        return self.conversation()

    def answer(self, codec: Codec, context: int | None, ids: list[int]) -> Json:
        return {"input_tokens": len(ids)}


class InputTokensRequest(TokenRequest, ResponsesRequest):
    """A Responses request whose prompt is only to be counted."""

    def counted(self) -> Conversation:
        return self.read_conversation()

    def answer(self, codec: Codec, context: int | None, ids: list[int]) -> Json:
        return {"object": "response.input_tokens", "input_tokens": len(ids)}
