"""One entry of the config's `models`, kept in step with what its upstreams serve."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Callable, Container, Iterator
from functools import partial

import httpx

from tokenweir.codec import Codec
from tokenweir.config import ModelConfig, UpstreamConfig
from tokenweir.errors import SetupError, TokenweirError, UpstreamError
from tokenweir.model.source import NAME_THE_MODEL, HubUnreachableError
from tokenweir.serving.loading import codec_from_files, codec_from_source, embedded_engine, in_background, log_codec
from tokenweir.serving.replicas import Replica, ServedModel
from tokenweir.upstream.blocking import blocking_client
from tokenweir.upstream.endpoint import Endpoint
from tokenweir.upstream.llamacpp import LlamaCpp
from tokenweir.upstream.llamacpp_files import fetch_files
from tokenweir.upstream.registry import Listing, check_tokenizer, list_models
from tokenweir.upstream.remote import ModelCard, RemoteUpstream

log = logging.getLogger(__name__)


class Deployment:
    """An entry with no `name` serves every model that its upstreams list."""

    def __init__(self, config: ModelConfig, client: httpx.AsyncClient) -> None:
        self.config = config
        self.models: dict[str, ServedModel] = {}
        self.is_started = False
        self._client = client
        self._codecs: dict[str, Codec] = {}  # shared by a model's names and adapters
        self._loading: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._addresses: dict[int, list[Endpoint]] = {}  # by the upstream's place in the config
        self._problems: dict[str, str] = {}
        self._waking: dict[ServedModel, asyncio.Task[None]] = {}
        if name := config.name or (None if config.upstreams else config.tokenizer):
            self._model(name)

    async def start(self) -> None:
        """Only now is a mistake in the setup raised. Later, it must not bring down the models that work."""
        if self.config.upstreams:
            await self.survey()
        else:
            await self._start_embedded(next(iter(self.models.values())), self.config.tokenizer or "")
        self.is_started = True

    async def survey(self, wanted: ServedModel | None = None) -> None:
        """Check every replica's health, and take up new addresses and models."""
        await asyncio.gather(*(self._survey_upstream(place, wanted) for place in range(len(self.config.upstreams))))

    async def wake(self, model: ServedModel) -> None:
        """A request has come for a model with no replica. Requests that come meanwhile share the attempt."""
        if self.is_started and model not in self._waking:
            self._waking[model] = asyncio.create_task(self.survey(model))
            self._waking[model].add_done_callback(lambda _: self._waking.pop(model))
        if model in self._waking:
            await asyncio.shield(self._waking[model])

    def _model(self, name: str) -> ServedModel:
        return self.models.setdefault(name, ServedModel(name, self.config))

    async def _start_embedded(self, model: ServedModel, source: str) -> None:
        codec = await in_background(partial(codec_from_source, source, self.config))
        engine = await in_background(partial(embedded_engine, source, codec, self.config))
        log_codec(model.name, codec)
        model.loaded_codec, model.pool.replicas[engine.kind] = codec, Replica(engine.kind, engine)

    async def _survey_upstream(self, place: int, wanted: ServedModel | None) -> None:
        upstream = self.config.upstreams[place]
        named, known = Endpoint(self._client, upstream.url, upstream.api_key), self._addresses.get(place, [])
        try:
            endpoints = await named.each_address() if upstream.resolve else [named]
        except UpstreamError as error:
            self._report(named.label, error)
            endpoints = known
        self._addresses[place] = endpoints
        for gone in set(known) - set(endpoints):
            self._withdraw(gone.label)
        await asyncio.gather(*(self._survey_endpoint(upstream, endpoint, wanted) for endpoint in endpoints))

    async def _survey_endpoint(self, upstream: UpstreamConfig, endpoint: Endpoint, wanted: ServedModel | None) -> None:
        try:
            if source := self.config.tokenizer:  # a mistake in it should not wait for the server to come up
                await self._codec(source, partial(codec_from_source, source, self.config))
            listing = await list_models(endpoint, upstream.kind)
            offered = dict(self._offers(upstream, endpoint, listing))
            self._withdraw(endpoint.label, offered)
            for model, card in offered.items():
                await self._attach(model, endpoint, listing.adapter, card, model is wanted)
            self._problems.pop(endpoint.label, None)
        except TokenweirError as error:
            if not (self.is_started or isinstance(error, UpstreamError | HubUnreachableError)):
                raise
            self._report(endpoint.label, error)
            if wanted is None:
                self._mark_unhealthy(endpoint.label)

    def _offers(
        self, upstream: UpstreamConfig, endpoint: Endpoint, listing: Listing
    ) -> Iterator[tuple[ServedModel, ModelCard]]:
        name = self.config.name
        if not (name or upstream.model):
            yield from ((self._model(card.name), card) for card in listing.cards)
            return
        card = listing.card_for(upstream.model or name or "")
        # A name that was ever an adapter's must not fall back on the base model.
        if card is None and not upstream.model and not self._model(name or "").is_adapter:
            card = listing.only_model()
        if card is None:
            self._withdraw(endpoint.label)
            listed = ", ".join(card.name for card in listing.cards)
            raise SetupError(
                f"{endpoint.label} does not list {upstream.model or name!r}: set `model` to one of {listed}"
            )
        yield self._model(name or card.name), card

    async def _attach(
        self, model: ServedModel, endpoint: Endpoint, adapter: type[RemoteUpstream], card: ModelCard, is_wanted: bool
    ) -> None:
        label, replicas = endpoint.label, model.pool.replicas
        replica = replicas.get(label)
        if replica and replica.card == card and (card.is_dormant or (replica.is_healthy and not replica.is_suspect)):
            replica.is_healthy, replica.is_suspect = True, False
            return
        if card.is_dormant and not is_wanted:
            model.dormant_on.add(label)
            return
        described = await adapter.describe(endpoint, card)
        codec = model.loaded_codec or await self._codec_for(model, endpoint, adapter, described)
        upstream = adapter(endpoint, described, codec.vocabulary)
        try:
            await check_tokenizer(upstream, codec.files)  # again after an outage: it may be another model now
        except SetupError:
            replicas.pop(label, None)
            raise
        if model.loaded_codec is None:
            log_codec(model.name, codec)
        if not (replica and replica.is_healthy):
            log.info(
                "%s: %s at %s, with a context of %s tokens", model.name, adapter.kind, label, upstream.context_length
            )
        model.loaded_codec, model.is_adapter = codec, card.is_adapter
        replica = replicas.setdefault(label, Replica(label, upstream))
        replica.upstream, replica.card, replica.is_healthy, replica.is_suspect = upstream, card, True, False

    async def _codec_for(
        self, model: ServedModel, endpoint: Endpoint, adapter: type[RemoteUpstream], card: ModelCard
    ) -> Codec:
        config = self.config
        if source := config.tokenizer or card.source:
            return await self._codec(source, partial(codec_from_source, source, config))
        if adapter is not LlamaCpp:
            raise SetupError(f"{endpoint.label} does not name its tokenizer: {NAME_THE_MODEL}")

        def tokenizers() -> list[Endpoint]:
            upstreams = [replica.upstream for replica in list(model.pool.replicas.values()) if replica.is_healthy]
            return [upstream.endpoint for upstream in upstreams if isinstance(upstream, LlamaCpp)] or [endpoint]

        def load() -> Codec:
            files = fetch_files(blocking_client(tokenizers), card.name, chat_template=config.chat_template)
            return codec_from_files(files, config)

        return await self._codec(card.name, load)

    async def _codec(self, key: str, load: Callable[[], Codec]) -> Codec:
        async with self._loading[key]:
            if key not in self._codecs:
                self._codecs[key] = await in_background(load)
        return self._codecs[key]

    def _withdraw(self, label: str, but: Container[ServedModel] = ()) -> None:
        """Open streams keep their replica, and run to their end."""
        for model in self.models.values():
            if model not in but:
                model.pool.replicas.pop(label, None)
                model.dormant_on.discard(label)

    def _mark_unhealthy(self, label: str) -> None:
        for model in self.models.values():
            model.dormant_on.discard(label)
            if replica := model.pool.replicas.get(label):
                replica.is_healthy = False

    def _report(self, label: str, error: TokenweirError) -> None:
        if self._problems.get(label) != str(error):
            self._problems[label] = str(error)
            log.warning("%s (tokenweir keeps trying)", error)
