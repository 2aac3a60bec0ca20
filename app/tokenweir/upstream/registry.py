"""The kinds of model server, and how to find out which one is at an address, and whether it suits a tokenizer."""

from contextlib import closing
from dataclasses import dataclass

from tokenweir.errors import RequestError, SetupError, UpstreamError
from tokenweir.model.files import ModelFiles
from tokenweir.upstream.dynamo import Dynamo
from tokenweir.upstream.endpoint import Endpoint
from tokenweir.upstream.interface import Leg
from tokenweir.upstream.llamacpp.adapter import LlamaCpp
from tokenweir.upstream.remote import ListedModel, ModelCard, ModelList, RemoteUpstream
from tokenweir.upstream.sglang import Sglang, SglangRouter
from tokenweir.upstream.vllm import Vllm

KINDS: dict[str, type[RemoteUpstream]] = {kind.kind: kind for kind in (Vllm, Sglang, LlamaCpp, Dynamo)}
PROBE_TEXT = "The weir doesn't hold 12345 tokens back, naïvely: 你好世界 🦜"
_TAKE_NO_IDS = {"library": "Ollama", "organization_owner": "LM Studio"}  # by their models' `owned_by`
_USE_ANOTHER = "Ollama, LM Studio and mlx-lm take no token ids: serve the same model with llama.cpp's llama-server"


@dataclass(frozen=True)
class Listing:
    """What a server is, and what it serves."""

    kind: type[RemoteUpstream]
    cards: list[ModelCard]
    says_its_kind: bool  # if not, we have only the config's word for it

    def card_for(self, name: str) -> ModelCard | None:
        named = [card for card in self.cards if card.name == name]
        aliased = [card for card in self.cards if name in card.aliases]
        return next(iter(named + aliased), None)

    def only_model(self) -> ModelCard | None:
        """The one base model, even if it is listed under several names."""
        bases = [card for card in self.cards if not card.is_adapter]
        if len({card.source or card.name for card in bases}) == 1:
            return bases[0]
        return None


async def list_models(endpoint: Endpoint, configured_kind: str) -> Listing:
    response = await endpoint.fetch("/v1/models")
    if response.status_code in (401, 403):
        raise endpoint.wrong_key()
    models = endpoint.answer_in(response, "/v1/models", ModelList)
    if models is None:
        raise SetupError(f"{endpoint.label}/v1/models gives no list of models: check the upstream's URL")
    if not models.data:
        raise UpstreamError(f"{endpoint.label} lists no model")
    owner = models.data[0].owned_by or ""
    if owner in _TAKE_NO_IDS:
        raise SetupError(f"{endpoint.label} is {_TAKE_NO_IDS[owner]}. {_USE_ANOTHER}")
    own_kind = KINDS.get(owner.partition("-")[0])
    if owner == "nvidia" and models.data[0].context_window:
        own_kind = Dynamo
    if owner == "local" and await SglangRouter.is_at(endpoint):
        own_kind = SglangRouter
    kind = own_kind
    if own_kind is None or configured_kind != own_kind.kind:
        kind = KINDS.get(configured_kind, own_kind)
    if kind is None:
        raise SetupError(
            f"{endpoint.label} calls itself {owner!r}. If it is vLLM, SGLang, llama.cpp or Dynamo, set its `kind` to "
            f"{', '.join(KINDS)}. {_USE_ANOTHER}"
        )
    entries = list({entry.id: entry for entry in models.data}.values())  # a router may list each worker's
    cards = [kind.card_of(entry, _base_of(entry, entries)) for entry in entries]
    return Listing(kind, cards, says_its_kind=kind is own_kind)


def _base_of(entry: ListedModel, entries: list[ListedModel]) -> ListedModel:
    if not entry.parent:
        return entry
    parents = [other for other in entries if other.id == entry.parent]
    bases = [other for other in entries if not other.parent]
    return (parents or bases or [entry])[0]


async def check_takes_ids(upstream: RemoteUpstream) -> None:
    """Have a server that does not say what it is generate one token, or it would fail only on a user's request."""
    leg = Leg([min(upstream.vocabulary.whole_texts)], max_tokens=1)
    try:
        with closing(upstream.request(leg)) as request:
            await request.read(lambda batch: batch.finish)
    except RequestError as error:
        if error.status in (429, 503):
            raise
        raise SetupError(
            f"{upstream.endpoint.label} does not answer as {upstream.kind} does ({error}). {_USE_ANOTHER}"
        ) from None


async def check_tokenizer(upstream: RemoteUpstream, files: ModelFiles) -> bool:
    """Compare the server's ids with ours, and return whether it told them.

    A wrong tokenizer raises no error anywhere else: it only makes nonsense.
    """
    vocabulary = files.vocabulary
    if vocabulary.tokenizer.is_remote:  # it came from a server, which may have another file by now
        theirs = await upstream.tokenize(PROBE_TEXT)
        if theirs and vocabulary.spell(theirs).lstrip() != PROBE_TEXT:
            raise SetupError(
                f"{upstream.endpoint.label} serves {upstream.card.name!r} with another vocabulary than was loaded: "
                "give a different model a different name"
            )
        return theirs is not None
    text = PROBE_TEXT + vocabulary.spell(sorted(files.end_ids & vocabulary.controls.keys())[-1:])
    ours = vocabulary.tokenizer.encode(text)
    theirs = await upstream.tokenize(text)
    if theirs is not None and theirs not in (ours, [*vocabulary.prefix_ids, *ours]):
        raise SetupError(
            f"the tokenizer ({files.vocabulary_origin}) gives other ids than {upstream.endpoint.label} does: "
            f"set `tokenizer`, or --model, to the model that is served there as {upstream.card.name!r}"
        )
    return theirs is not None
