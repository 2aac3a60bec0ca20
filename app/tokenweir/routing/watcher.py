"""Watching one server: what it lists, whether it is healthy, and which model each of its replicas really is.

Each round asks for the server's list and its health. A replica that is new, has changed, has failed a request or was
out of reach is examined, in a task of its own: its files are loaded, and the server's tokenizer is compared with them.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from tokenweir.codec import Codec
from tokenweir.config import ModelConfig, UpstreamConfig
from tokenweir.errors import SetupError, TokenweirError, UpstreamError
from tokenweir.model.source import HubUnreachableError
from tokenweir.routing.loading import Loader, log_codec
from tokenweir.routing.replicas import Replica, ServedModel, State
from tokenweir.upstream.endpoint import Endpoint
from tokenweir.upstream.registry import Listing, check_takes_ids, check_tokenizer, list_models
from tokenweir.upstream.remote import ModelCard, Relay, RemoteUpstream

log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Offer:
    """A model that the server lists, and its replica."""

    model: ServedModel
    replica: Replica
    card: ModelCard  # as it is listed
    identity: tuple[str | None, str] | None = None  # of its files, when it was first examined
    examination: asyncio.Task[None] | None = None


class Watcher:
    """Keeps the replicas on one server up to date. `model_named` gives the model that a name belongs to."""

    def __init__(
        self,
        endpoint: Endpoint,
        label: str,
        upstream: UpstreamConfig,
        name: str | None,
        model_named: Callable[[str], ServedModel],
        loader: Loader,
        interval: Callable[[], float],
    ) -> None:
        self.problems: dict[str, TokenweirError] = {}  # by the model's name, and under "" the server's own
        self._unlogged: list[tuple[str, TokenweirError]] | None = []  # None from `start_logging` on
        self._endpoint = endpoint
        self._label = label
        self._upstream = upstream
        self._name = name
        self._model_named = model_named
        self._loader = loader
        self._interval = interval
        self._offers: dict[ServedModel, _Offer] = {}
        self._wanted: set[ServedModel] = set()
        self._health: State = "unhealthy"
        self._is_hurried = asyncio.Event()
        self._next_round = asyncio.Event()
        self._task = asyncio.create_task(self._watch())

    @property
    def mistake(self) -> SetupError | None:
        """A problem that will not pass by itself, if there is one."""
        lasting = (error for error in self.problems.values() if not isinstance(error, HubUnreachableError))
        return next((error for error in lasting if isinstance(error, SetupError)), None)

    def start_logging(self, but_for: TokenweirError | None = None) -> None:
        """Log its problems, old and new. They wait for this, so that a mistake that ends the start is said once."""
        unlogged = self._unlogged or []
        self._unlogged = None
        for subject, error in unlogged:
            if str(error) != str(but_for):
                _log_problem(subject, error)

    def hurry(self) -> None:
        self._is_hurried.set()

    async def check(self, wanted: ServedModel | None = None) -> None:
        """Wait for a round that starts now, and for the examinations that it begins: all, or the wanted model's."""
        if wanted:
            self._wanted.add(wanted)
        self.hurry()
        await self._next_round.wait()
        offers = [offer for offer in self._offers.values() if wanted in (None, offer.model)]
        if examinations := [offer.examination for offer in offers if offer.examination]:
            await asyncio.wait(examinations)

    def stop(self) -> None:
        """Take its replicas out of service. Open streams keep theirs, and run to their end."""
        self._task.cancel()
        self._next_round.set()
        for model in list(self._offers):
            self._withdraw(model)

    async def _watch(self) -> None:
        while True:
            this_round = self._next_round
            self._next_round = asyncio.Event()
            self._is_hurried.clear()
            try:
                await self._round()
            except Exception:  # open streams matter more than one round of checks
                log.exception("a health check failed unexpectedly")
            finally:
                this_round.set()
            with suppress(TimeoutError):
                async with asyncio.timeout(self._interval()):
                    await self._is_hurried.wait()

    async def _round(self) -> None:
        started_at = time.monotonic()
        wanted = self._wanted
        self._wanted = set()
        try:
            listing = await list_models(self._endpoint, self._upstream.kind)
        except TokenweirError as error:
            self._note_outage(error, started_at, is_reachable=False)
            return
        try:
            await listing.kind.check_health(self._endpoint)
            self._health = "healthy"
        except TokenweirError as error:
            self._note_outage(error, started_at, is_reachable=True)
        try:
            listed = dict(self._listed_models(listing))
            if self._health == "healthy":
                self.problems.pop("", None)
        except SetupError as error:
            self._report("", error)
            listed = {}
        for model in self._offers.keys() - listed.keys():
            self._withdraw(model)
        for model, card in listed.items():
            self._update(model, card, listing, is_wanted=model in wanted)

    def _listed_models(self, listing: Listing) -> Iterator[tuple[ServedModel, ModelCard]]:
        """With neither a `name` nor a `model` in the config, that is all of them."""
        name = self._name
        chosen = self._upstream.model or name
        if chosen is None:
            yield from ((self._model_named(card.name), card) for card in listing.cards)
            return
        card = listing.card_for(chosen)
        # A name that was ever an adapter's must not fall back on the base model.
        if card is None and not self._upstream.model and not self._model_named(chosen).is_adapter:
            card = listing.only_model()
        if card is None:
            names = ", ".join(card.name for card in listing.cards)
            raise SetupError(f"{self._endpoint.label} does not list {chosen!r}: set `model` to one of {names}")
        yield self._model_named(name or card.name), card

    def _note_outage(self, error: TokenweirError, since: float, is_reachable: bool) -> None:
        self._report("", error)
        self._health = "unhealthy"
        offers = self._offers.values()
        for offer in offers:
            if not is_reachable:
                offer.replica.state = "down"
                _cancel_examination(offer)
            elif offer.replica.state == "healthy":
                offer.replica.state = "unhealthy"
        # A server that is only busy still sends tokens on some stream. One that sends none is frozen.
        if any(leg.heard_at > since for offer in offers for leg in offer.replica.open_legs):
            return
        for offer in offers:
            others = (other for other in offer.model.replicas if other.codec is offer.replica.codec)
            if any(other.state == "healthy" for other in others):
                for leg in list(offer.replica.open_legs):
                    leg.interrupt(UpstreamError("the model server fails its health check, and sends no token"))

    def _update(self, model: ServedModel, card: ModelCard, listing: Listing, is_wanted: bool) -> None:
        offer = self._offers.get(model)
        if offer is None:
            offer = self._offers[model] = _Offer(model, Replica(self._label, self), card)
            model.replicas.append(offer.replica)
        replica = offer.replica
        if card != offer.card:
            offer.card = card
            replica.state = "loading"
            _cancel_examination(offer)
        if replica.state in ("healthy", "unhealthy"):
            replica.state = self._health
        elif offer.examination:
            pass
        elif card.is_dormant and not is_wanted:
            replica.state = "dormant"
        else:
            offer.examination = asyncio.create_task(self._examine(offer, listing))

    def _withdraw(self, model: ServedModel) -> None:
        offer = self._offers.pop(model)
        _cancel_examination(offer)
        model.replicas.remove(offer.replica)
        self.problems.pop(model.name, None)

    async def _examine(self, offer: _Offer, listing: Listing) -> None:
        model = offer.model
        replica = offer.replica
        replica.relay = relay = Relay(self._endpoint, offer.card.name, listing.kind.kind)
        codec = None
        try:
            card = await listing.kind.describe(self._endpoint, offer.card)
            codec = await self._codec_for(offer, listing.kind, card)
            if codec.image_placeholder:
                card = await listing.kind.try_images(self._endpoint, card)
            upstream = listing.kind(self._endpoint, card, codec.vocabulary)
            await check_tokenizer(upstream, codec.files)
            if not listing.says_its_kind and replica.upstream is None:
                await check_takes_ids(upstream)
        except TokenweirError as error:
            lacks_files = codec is None and isinstance(error, SetupError) and not model.config.tokenizer
            if lacks_files and await relay.only_embeds():
                log.info("%s at %s serves only embeddings or reranking: %s", model.name, self._label, error)
                replica.upstream = replica.codec = None
                replica.state = self._health
            else:
                self._report(model.name, error)
                replica.state = "failed"
                if isinstance(error, UpstreamError):
                    replica.state = "down"
        except Exception:
            log.exception("%s could not be loaded", model.name)
            replica.state = "failed"
        else:
            self._put_in_service(offer, upstream, codec)
        offer.examination = None

    def _put_in_service(self, offer: _Offer, upstream: RemoteUpstream, codec: Codec) -> None:
        model = offer.model
        replica = offer.replica
        if all(other.codec is not codec for other in model.replicas):
            log_codec(model.name, codec)
            for other in model.replicas:  # a lone GGUF's replica may now do without its own files
                if other.codec and other.codec.vocabulary.tokenizer.is_remote and upstream.card.source:
                    other.examine_again()
        if replica.state != "suspect":
            context = upstream.context_length
            log.info("%s: %s at %s, with a context of %s tokens", model.name, upstream.kind, self._label, context)
        self.problems.pop(model.name, None)
        model.is_adapter = upstream.card.is_adapter
        replica.upstream = upstream
        replica.codec = codec
        replica.state = self._health

    async def _codec_for(self, offer: _Offer, kind: type[RemoteUpstream], card: ModelCard) -> Codec:
        """The codec of the files that the server has loaded.

        Where those cannot be had from a folder or the hub, the config's word is taken that the replica serves what
        the others do. That holds until the server is seen to change its model.
        """
        config = offer.model.config
        if config.tokenizer:
            return await self._loader.from_source(config.tokenizer, config)
        identity = card.source, card.fingerprint
        offer.identity = offer.identity or identity
        others = [other.codec for other in offer.model.replicas if other.codec and other is not offer.replica]
        local = [codec for codec in others if not codec.vocabulary.tokenizer.is_remote and identity == offer.identity]
        if card.source is None and local:
            return local[0]
        if card.source is None:
            return await self._codec_from_server(offer, kind, card, config)
        try:
            return await self._loader.from_source(card.source, config)
        except SetupError:
            if not local:
                raise
            return local[0]

    async def _codec_from_server(
        self, offer: _Offer, kind: type[RemoteUpstream], card: ModelCard, config: ModelConfig
    ) -> Codec:
        model = offer.model

        def tokenizing_endpoints() -> list[Endpoint]:
            upstreams = [replica.upstream for replica in tuple(model.replicas) if replica.state == "healthy"]
            remote = [upstream for upstream in upstreams if isinstance(upstream, kind)]
            same = [upstream.endpoint for upstream in remote if upstream.card.fingerprint == card.fingerprint]
            return same or [self._endpoint]

        fetch = partial(kind.fetch_files, tokenizing_endpoints, card, config.chat_template)
        return await self._loader.from_server(model, card.fingerprint, fetch, config)

    def _report(self, subject: str, error: TokenweirError) -> None:
        is_new = str(self.problems.get(subject)) != str(error)
        self.problems[subject] = error
        if is_new and self._unlogged is not None and isinstance(error, SetupError):
            self._unlogged.append((subject, error))
        elif is_new:
            _log_problem(subject, error)


def _log_problem(subject: str, error: TokenweirError) -> None:
    if subject:
        log.warning("%s: %s (tokenweir keeps trying)", subject, error)
    else:
        log.warning("%s (tokenweir keeps trying)", error)


def _cancel_examination(offer: _Offer) -> None:
    if offer.examination:
        offer.examination.cancel()
        offer.examination = None
