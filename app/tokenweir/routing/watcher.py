"""Watching one server: what it lists, whether it is healthy, and which model each of its replicas really is.

Each round asks for the server's list and its health. A replica that is new, has changed, has failed a request or was
out of reach is examined, in a task of its own: its files are loaded, and the server's tokenizer is compared with them.
So are its prompts (`prompts.py`). A replica in service is reviewed now and then, and examined if its settings differ.
"""

import asyncio
import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from tokenweir.codec import Codec
from tokenweir.config import ModelConfig, ServerConfig, UpstreamConfig
from tokenweir.errors import SetupError, TokenweirError, UpstreamError
from tokenweir.model.source import HubUnreachableError, commit_in
from tokenweir.routing.loading import Loader, log_codec
from tokenweir.routing.prompts import Agreement, agree_with
from tokenweir.routing.replicas import Replica, ServedModel, State
from tokenweir.upstream.endpoint import Endpoint
from tokenweir.upstream.registry import Listing, check_takes_ids, check_tokenizer, list_models
from tokenweir.upstream.remote import Eviction, ModelCard, RemoteUpstream

log = logging.getLogger(__name__)

STARTING_SECONDS = 2  # between checks of a host that a request is waiting for
_TUNED_APART = "%s: %s has another template or other switches than %s. Both get the prompts that most servers make"


@dataclass(eq=False)
class _Offer:
    """A model that the server lists, and its replica."""

    model: ServedModel
    replica: Replica
    card: ModelCard  # as it is listed
    identity: tuple[str | None, str] | None = None  # of its files, when it was first examined
    examination: asyncio.Task[None] | None = None
    described: ModelCard | None = None  # when it was last examined, if that left nothing open
    rounds_unreviewed: int = 0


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
        settings: Callable[[], ServerConfig],
    ) -> None:
        self.problems: dict[str, TokenweirError] = {}  # by the model's name, and under "" the server's own
        self._unlogged: list[tuple[str, TokenweirError]] | None = []  # None from `start_logging` on
        self.is_on_demand = upstream.on_demand
        self.has_listed = False  # whether the server has ever told its models
        self._endpoint = endpoint
        self.label = label
        self._upstream = upstream
        self._name = name
        self._model_named = model_named
        self._loader = loader
        self._settings = settings
        self._offers: dict[ServedModel, _Offer] = {}
        self._wanted: defaultdict[ServedModel, set[Eviction]] = defaultdict(set)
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

    async def check(self, wanted: ServedModel | None = None, eviction: Eviction = "none") -> None:
        """Wait for a round that starts now, and for the examinations that it begins: all, or the wanted model's.

        A server that is checked only on demand may have been scaled to zero, so it is asked until it has started.
        """
        if not self.is_on_demand:
            return await self._check_once(wanted, eviction)
        with suppress(TimeoutError):
            async with asyncio.timeout(self._settings().first_token_timeout):
                while wanted and not self._task.done():
                    await self._check_once(wanted, eviction)
                    if self.mistake or wanted.has_usable_replica():
                        break
                    await asyncio.sleep(min(self._settings().health_interval, STARTING_SECONDS))
        return None

    async def _check_once(self, wanted: ServedModel | None, eviction: Eviction) -> None:
        if wanted:
            self._wanted[wanted].add(eviction)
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
            if self.is_on_demand:  # its host would count each check as use, and keep a GPU running
                await self._is_hurried.wait()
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
                async with asyncio.timeout(self._settings().health_interval):
                    await self._is_hurried.wait()

    async def _round(self) -> None:
        started_at = time.monotonic()
        wanted = self._wanted
        self._wanted = defaultdict(set)
        try:
            listing = await list_models(self._endpoint, self._upstream.kind)
        except TokenweirError as error:
            self._note_outage(error, started_at, is_reachable=False)
            return
        self.has_listed = True
        try:
            await self._check_health(listing.kind)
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
            may_load = await self._may_load(listing.kind, card, wanted[model])
            self._update(model, card, listing, may_load)

    async def _check_health(self, kind: type[RemoteUpstream]) -> None:
        await kind.check_health(self._endpoint)
        replicas = [offer.replica for offer in self._offers.values()]
        last_heard = max((leg.heard_at for replica in replicas for leg in replica.open_legs), default=math.inf)
        is_silent = last_heard < time.monotonic() - self._settings().health_interval
        if is_silent or self._health != "healthy" or any(replica.is_doubted for replica in replicas):
            for replica in replicas:
                replica.is_doubted = False
            await kind.check_generates(self._endpoint)

    async def _may_load(self, kind: type[RemoteUpstream], card: ModelCard, evictions: set[Eviction]) -> bool:
        """Whether a request wants a dormant model, and the server has room for it."""
        for eviction in evictions:
            with suppress(UpstreamError):
                if card.is_dormant and await kind.may_load(self._endpoint, card, eviction):
                    return True
        return False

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
            others = (other for other in offer.model.replicas if other.serves(offer.replica.codec))
            if any(other.state == "healthy" for other in others):
                for leg in list(offer.replica.open_legs):
                    leg.interrupt(UpstreamError("the model server fails its health check, and sends no token"))

    def _update(self, model: ServedModel, card: ModelCard, listing: Listing, may_load: bool) -> None:
        offer = self._offers.get(model)
        if offer is None:
            offer = self._offers[model] = _Offer(model, Replica(self.label, self), card)
            model.replicas.append(offer.replica)
        replica = offer.replica
        if card != offer.card:
            replica.state = "loading"
            _cancel_examination(offer)
        offer.card = card
        replica.aliases = card.aliases
        is_in_service = replica.state in ("healthy", "unhealthy") and not card.is_dormant
        if is_in_service:
            replica.state = self._health
        if offer.examination:
            return
        if is_in_service:
            offer.rounds_unreviewed += 1
            if offer.rounds_unreviewed >= listing.kind.rounds_between_reviews:
                offer.examination = asyncio.create_task(self._review(offer, listing))
        elif card.is_dormant and not may_load:
            replica.state = "dormant"
        else:
            offer.examination = asyncio.create_task(self._examine(offer, listing))

    def _withdraw(self, model: ServedModel) -> None:
        offer = self._offers.pop(model)
        _cancel_examination(offer)
        model.replicas.remove(offer.replica)
        self.problems.pop(model.name, None)

    async def _review(self, offer: _Offer, listing: Listing) -> None:
        """Examine a replica if its server has other settings by now. It stays in service meanwhile."""
        offer.rounds_unreviewed = 0
        try:
            has_changed = await listing.kind.describe(self._endpoint, offer.card) != offer.described
        except UpstreamError:  # it is for the health check to judge that
            has_changed = False
        except Exception:  # the examination will report it
            has_changed = True
        if has_changed or offer.replica.state == "suspect":
            await self._examine(offer, listing)
        offer.examination = None

    async def _examine(self, offer: _Offer, listing: Listing) -> None:
        model = offer.model
        replica = offer.replica
        kind = listing.kind
        relay = kind.relay(self._endpoint, offer.card)
        codec = None
        try:
            card = offer.described = await kind.describe(self._endpoint, offer.card)
            relay = kind.relay(self._endpoint, card)
            codec = await self._codec_for(offer, kind, card)
            await self._try_out(offer, listing, card, codec)
        except TokenweirError as error:
            lacks_files = codec is None and isinstance(error, SetupError) and not model.config.tokenizer
            if lacks_files and await relay.only_embeds():
                log.info("%s at %s serves only embeddings or reranking: %s", model.name, self.label, error)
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
        replica.relay = relay
        offer.examination = None

    async def _try_out(self, offer: _Offer, listing: Listing, card: ModelCard, own: Codec) -> None:
        """Hold the model's files against the server, and put its replica in service if they suit it."""
        kind = listing.kind
        is_new = offer.replica.upstream is None
        upstream = kind(self._endpoint, await kind.probe(self._endpoint, card), own.files)
        if not await check_tokenizer(upstream, own.files) and is_new:
            log.info("%s: %s offers no /tokenize, so the tokenizer is unchecked", offer.model.name, self.label)
        if not listing.says_its_kind and is_new:
            await check_takes_ids(upstream)
        agreement = await agree_with(upstream, own, offer.model.config, self._loader)
        if agreement.codec.image_placeholder:
            upstream = kind(self._endpoint, await kind.try_images(self._endpoint, upstream.card), own.files)
        if upstream.card.is_unsettled:
            offer.described = None
        self._put_in_service(offer, upstream, agreement)

    def _put_in_service(self, offer: _Offer, upstream: RemoteUpstream, agreement: Agreement) -> None:
        model = offer.model
        replica = offer.replica
        codec = agreement.codec
        if all(other.codec is not codec for other in model.replicas):
            log_codec(model.name, codec)
            for other in model.replicas:
                if other is replica or other.codec is None:
                    continue
                if other.serves(codec):
                    log.warning(_TUNED_APART, model.name, self.label, other.label)
                if other.codec.vocabulary.tokenizer.is_remote and upstream.card.source:
                    other.examine_again()  # a lone GGUF's replica may now do without its own files
        if replica.state in ("loading", "dormant", "down", "failed"):
            context = upstream.context_length
            log.info("%s: %s at %s, with a context of %s tokens", model.name, upstream.kind, self.label, context)
        if agreement.difference not in (None, replica.prompt_difference):
            log.warning("%s at %s: %s", model.name, self.label, agreement.difference)
        self.problems.pop(model.name, None)
        model.is_adapter = upstream.card.is_adapter
        replica.upstream = upstream
        replica.codec = codec
        replica.prompt_difference = agreement.difference
        replica.state = self._health

    async def _codec_for(self, offer: _Offer, kind: type[RemoteUpstream], card: ModelCard) -> Codec:
        """The codec of the files that the server has loaded.

        Where those cannot be had from a folder or the hub, the config's word is taken that the replica serves what
        the others do. That holds until the server is seen to change its model.
        """
        config = offer.model.config
        if config.tokenizer:
            return await self._from_source(config.tokenizer, kind, card, config)
        identity = card.source, card.fingerprint
        offer.identity = offer.identity or identity
        others = [other.codec.untuned for other in offer.model.replicas if other.codec and other is not offer.replica]
        local = [codec for codec in others if not codec.vocabulary.tokenizer.is_remote and identity == offer.identity]
        if card.source is None and local:
            return local[0]
        if card.source is None:
            return await self._codec_from_server(offer, kind, card, config)
        try:
            return await self._from_source(card.source, kind, card, config)
        except SetupError:
            if not local:
                raise
            return local[0]

    async def _from_source(
        self, source: str, kind: type[RemoteUpstream], card: ModelCard, config: ModelConfig
    ) -> Codec:
        """At the revision that the server has loaded, unless the config names one."""
        revision = commit_in(card.source or "", source)
        if source == card.source:
            revision = card.tuning.revision
        if revision and not config.revision:
            config = config.model_copy(update={"revision": revision})
        return await self._loader.from_source(source, config, kind.spare_template(card))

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
