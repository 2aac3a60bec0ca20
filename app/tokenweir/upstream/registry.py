"""Ask a server what it is, what it serves, and whether its tokenizer is ours."""

from dataclasses import dataclass

import msgspec

from tokenweir.errors import SetupError, UpstreamError
from tokenweir.model.files import ModelFiles
from tokenweir.upstream.endpoint import Endpoint
from tokenweir.upstream.llamacpp import LlamaCpp
from tokenweir.upstream.remote import ModelCard, RemoteUpstream
from tokenweir.upstream.sglang import Sglang
from tokenweir.upstream.vllm import Vllm

KINDS: dict[str, type[RemoteUpstream]] = {"vllm": Vllm, "sglang": Sglang, "llamacpp": LlamaCpp}
PROBE_TEXT = "The weir doesn't hold 12345 tokens back, naïvely: 你好世界 🦜"


class _Meta(msgspec.Struct):
    n_ctx: int | None = None


class _Status(msgspec.Struct):
    value: str


class _Entry(msgspec.Struct):
    id: str
    owned_by: str | None = None
    root: str | None = None
    parent: str | None = None
    max_model_len: int | None = None
    meta: _Meta | None = None
    status: _Status | None = None  # only from llama-server's router


class _Models(msgspec.Struct):
    data: list[_Entry]


@dataclass(frozen=True)
class Listing:
    adapter: type[RemoteUpstream]
    cards: list[ModelCard]

    def card_for(self, name: str) -> ModelCard | None:
        return next((card for card in self.cards if card.name == name), None)

    def only_model(self) -> ModelCard | None:
        """The one base model, even if it is listed under several names."""
        bases = [card for card in self.cards if not card.is_adapter]
        return bases[0] if len({card.source or card.name for card in bases}) == 1 else None


async def list_models(endpoint: Endpoint, kind: str) -> Listing:
    """Raises `UpstreamError` unless the server is healthy."""
    models = await endpoint.ask("/v1/models", _Models)
    if models is None:
        raise SetupError(f"{endpoint.label}/v1/models gives no list of models: check the upstream's URL")
    if not models.data:
        raise UpstreamError(f"{endpoint.label} lists no model")
    owner = models.data[0].owned_by or ""
    adapter = KINDS.get(owner.partition("-")[0] if kind == "auto" else kind)
    if adapter is None:
        raise SetupError(
            f"{endpoint.label} calls itself {owner!r}, and only vLLM, SGLang and llama.cpp take token ids: "
            f"if it is one of them, set its `kind` to {', '.join(KINDS)}"
        )
    await endpoint.ask(adapter.health_route, bytes)
    by_name = {entry.id: entry for entry in models.data}
    return Listing(adapter, [_card(entry, by_name, adapter) for entry in models.data])


def _card(entry: _Entry, by_name: dict[str, _Entry], adapter: type[RemoteUpstream]) -> ModelCard:
    base = entry
    if entry.parent:  # an adapter's own root holds only its weights
        bases = (other for other in by_name.values() if not other.parent)
        base = by_name.get(entry.parent) or next(bases, entry)
    context_length = base.max_model_len or (base.meta.n_ctx if base.meta else None)
    is_routed = adapter is LlamaCpp and entry.status is not None
    return ModelCard(entry.id, base.root, context_length, is_adapter=bool(entry.parent), is_dormant=is_routed)


async def check_tokenizer(upstream: RemoteUpstream, files: ModelFiles) -> None:
    """A wrong tokenizer raises no error anywhere else: it only turns the prompt and the reply into nonsense."""
    vocabulary = files.vocabulary
    if vocabulary.tokenizer.is_remote:  # it came from a server, which may have another file by now
        if (ids := await upstream.tokenize(PROBE_TEXT)) and vocabulary.spell(ids).lstrip() != PROBE_TEXT:
            raise SetupError(
                f"{upstream.endpoint.label} serves {upstream.card.name!r} with another vocabulary than was loaded: "
                "give all replicas the same model, and restart tokenweir if that has changed"
            )
        return
    text = PROBE_TEXT + vocabulary.spell(sorted(files.end_ids & vocabulary.controls.keys())[-1:])
    ours, theirs = vocabulary.tokenizer.encode(text), await upstream.tokenize(text)
    if theirs is not None and theirs not in (ours, [*vocabulary.prefix_ids, *ours]):
        raise SetupError(
            f"the tokenizer ({files.vocabulary_origin}) gives other ids than {upstream.endpoint.label} does: "
            f"set `tokenizer`, or --model, to the model that is served there as {upstream.card.name!r}"
        )
