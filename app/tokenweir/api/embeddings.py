"""`/v1/embeddings` and `/v1/rerank`. The server does all the work, and only the fields below reach it."""

from abc import abstractmethod
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from pydantic import AliasChoices, BeforeValidator, Field, StrictInt

from tokenweir.api.wire import Json, Wire, without_nulls
from tokenweir.errors import UpstreamError
from tokenweir.upstream.sampling import Int64

# The kinds of server that know a field, for those that not all do.
_SERVERS_WITH: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("truncate_prompt_tokens", "truncation_side", "use_activation", "cache_salt"), ("vllm",)),
    **dict.fromkeys(("add_special_tokens", "embed_dtype", "endianness"), ("vllm",)),
    **dict.fromkeys(("max_tokens_per_query", "max_tokens_per_doc", "chat_template_kwargs"), ("vllm",)),
    **dict.fromkeys(("dimensions", "priority", "instruction"), ("vllm", "sglang")),
    "embd_normalize": ("llamacpp",),
}


def is_known_to(server: str, field: str) -> bool:
    return server in _SERVERS_WITH.get(field, (server,))


class RelayedRequest(Wire):
    """A request that is passed on to a replica as a whole."""

    route: ClassVar[str]
    ability: ClassVar[str]
    operation: ClassVar[str]  # as OpenTelemetry names it
    other_paths: ClassVar[tuple[str, ...]] = ()  # under which one of the servers takes it too

    model: str | None = None
    truncate_prompt_tokens: Annotated[int, Field(ge=-1)] | None = None
    truncation_side: Literal["left", "right"] | None = None
    use_activation: bool | None = None
    priority: Int64 | None = None
    cache_salt: str | None = None

    def body(self) -> Json:
        return without_nulls({name: getattr(self, name) for name in type(self).model_fields if name != "model"})

    def lacking_on(self, server: str) -> list[str]:
        """The fields that it sets, and that this kind of server would take no notice of."""
        return [name for name in self.body() if not is_known_to(server, name)]

    @abstractmethod
    def answer(self, given: bytes, model: str) -> Json:
        """The server's answer, under the name that the client knows the model by."""


class EmbeddingRequest(RelayedRequest):
    """The body of `/v1/embeddings`."""

    route = "/v1/embeddings"
    ability = "embed"
    operation = "embeddings"

    input: Annotated[str | list[str] | list[StrictInt] | list[list[StrictInt]], Field(union_mode="left_to_right")]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[int, Field(gt=0)] | None = None
    add_special_tokens: bool | None = None
    embed_dtype: str | None = None
    endianness: str | None = None
    embd_normalize: int | None = None

    def answer(self, given: bytes, model: str) -> Json:
        fields = _decoded(given, dict[str, msgspec.Raw])  # the vectors are not parsed, and keep every digit
        return {**fields, "model": model, "usage": _decoded(fields.get("usage", b"{}"), dict | None) or {}}


def _text_of(document: Any) -> Any:
    if isinstance(document, dict):
        return document.get("text")
    return document


class _Ranked(msgspec.Struct):
    index: int
    relevance_score: float | None = None
    score: float | None = None  # as SGLang has it


class _Ranking(msgspec.Struct):
    results: list[_Ranked]
    usage: Json | None = None


class RerankRequest(RelayedRequest):
    """The body of `/v1/rerank`. Its answer has one shape, whichever the server's own is."""

    route = "/v1/rerank"
    ability = operation = "rerank"
    other_paths = ("/rerank", "/v2/rerank", "/reranking", "/v1/reranking")

    query: str
    documents: Annotated[
        list[Annotated[str, BeforeValidator(_text_of)]],
        Field(min_length=1, validation_alias=AliasChoices("documents", "texts")),
    ]
    top_n: Annotated[int, Field(ge=0)] = 0
    return_documents: bool = True
    instruction: Annotated[str | None, Field(validation_alias=AliasChoices("instruction", "instruct"))] = None
    max_tokens_per_query: Annotated[int, Field(ge=0)] | None = None
    max_tokens_per_doc: Annotated[int, Field(ge=0)] | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def body(self) -> Json:
        body = super().body()
        del body["top_n"], body["return_documents"]  # the gateway does these, since the servers differ
        if self.instruction is not None:
            body["instruct"] = self.instruction  # its name on SGLang
        return body

    def answer(self, given: bytes, model: str) -> Json:
        ranking = _decoded(given, _Ranking | list[_Ranked])
        if isinstance(ranking, list):
            ranking = _Ranking(ranking)
        scores = {each.index: each.relevance_score or each.score or 0.0 for each in ranking.results}
        if not all(0 <= index < len(self.documents) for index in scores):
            raise UpstreamError("the model server ranked a document that it was not sent")
        results: list[Json] = []
        for index in sorted(scores, key=scores.__getitem__, reverse=True)[: self.top_n or None]:
            results.append({"index": index, "relevance_score": scores[index]})
            if self.return_documents:
                results[-1]["document"] = {"text": self.documents[index]}
        return {"object": "list", "model": model, "results": results, "usage": ranking.usage or {}}


def _decoded(data: bytes | msgspec.Raw, shape: Any) -> Any:
    try:
        return msgspec.json.decode(data, type=shape)
    except msgspec.DecodeError as error:
        raise UpstreamError("the model server's answer is of an unknown form", str(error)) from None
