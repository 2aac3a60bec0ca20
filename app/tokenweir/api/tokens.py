"""`/tokenize` and `/detokenize`, in vLLM's shape."""

from typing import Annotated

from pydantic import AliasChoices, Field, StrictInt
from starlette.requests import Request
from starlette.responses import Response

from tokenweir.api.anthropic.request import MessagesRequest
from tokenweir.api.body import Wire
from tokenweir.api.chat.messages import ChatFields, ChatMessage
from tokenweir.api.errors import json_response
from tokenweir.codec import Codec
from tokenweir.errors import RequestError
from tokenweir.generation.checks import check_ids
from tokenweir.server.intake import Intake


class TokenizeRequest(ChatFields):
    model: str | None = None
    messages: list[ChatMessage] = []
    prompt: Annotated[str | None, Field(validation_alias=AliasChoices("prompt", "text", "content"))] = None
    add_special_tokens: bool = True

    def ids(self, codec: Codec) -> list[int]:
        if bool(self.messages) == (self.prompt is not None):
            raise RequestError("give either `prompt` or `messages`", param="prompt")
        if self.prompt is not None:
            return codec.raw_prompt(self.prompt, self.add_special_tokens).ids
        return codec.render(self.conversation()).ids


class DetokenizeRequest(Wire):
    model: str | None = None
    tokens: list[StrictInt]
    skip_special_tokens: bool = False

    def text(self, codec: Codec) -> str:
        check_ids(codec, self.tokens, "tokens")
        return codec.detokenize(self.tokens, self.skip_special_tokens)


async def tokenize(request: Request) -> Response:
    intake = Intake(request)
    asked = await intake.read(TokenizeRequest)
    model = await intake.find(asked.model)
    ids = await intake.work(asked.ids, model.codec)
    return json_response({"tokens": ids, "count": len(ids), "max_model_len": model.context_length})


async def detokenize(request: Request) -> Response:
    intake = Intake(request)
    asked = await intake.read(DetokenizeRequest)
    model = await intake.find(asked.model)
    return json_response({"prompt": await intake.work(asked.text, model.codec)})


async def count_tokens(request: Request) -> Response:
    intake = Intake(request)
    asked = await intake.read(MessagesRequest)
    codec = (await intake.find(asked.model)).codec
    prompt = await intake.work(lambda: codec.render(asked.conversation()))
    return json_response({"input_tokens": len(prompt.ids)})
