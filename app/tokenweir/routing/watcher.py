"""Watching one server: what it lists, and whether it is healthy.

Each round asks for the server's list and its health. A replica that is new, has changed, has failed a request or was
out of reach is examined (`examiner.py`), in a task of its own. One that is in service is reviewed now and then.
"""

import asyncio
import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress

from tokenweir.config import ServerConfig, UpstreamConfig
from tokenweir.errors import SetupError, TokenweirError, UpstreamError
from tokenweir.model.source import HubUnreachableError
from tokenweir.routing.examiner import Examiner, Offer
from tokenweir.routing.loading import Loader
from tokenweir.routing.replicas import Replica, ServedModel, State
from tokenweir.upstream.endpoint import Endpoint
from tokenweir.upstream.registry import Listing, list_models
from tokenweir.upstream.remote import Eviction, ModelCard, RemoteUpstream

log = logging.getLogger(__name__)

STARTING_SECONDS = 2  # between checks of a host that a request is waiting for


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
        self._settings = settings
        self._offers: dict[ServedModel, Offer] = {}
        self._wanted: defaultdict[ServedModel, set[Eviction]] = defaultdict(set)
        self._health: State = "unhealthy"
        self._examiner = Examiner(endpoint, label, loader, lambda: self._health, self._report, self._clear)
        self._is_hurried = asyncio.Event()
        self._next_round = asyncio.Event()
        self._task = asyncio.create_task(self._watch())

    @property
    def mistake(self) -> SetupError | None:
        """A problem that will not pass by itself, if there is one."""
        for error in self.problems.values():
            if isinstance(error, SetupError) and not isinstance(error, HubUnreachableError):
                return error
        return None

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
            await self._check_once(wanted, eviction)
            return
        with suppress(TimeoutError):
            async with asyncio.timeout(self._settings().first_token_timeout):
                while wanted and not self._task.done():
                    await self._check_once(wanted, eviction)
                    if self.mistake or wanted.has_usable_replica():
                        break
                    await asyncio.sleep(min(self._settings().health_interval, STARTING_SECONDS))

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
                self._clear("")
        except SetupError as error:
            self._report("", error)
            listed = {}
        for model in self._offers.keys() - listed.keys():
            self._withdraw(model)
        for model, card in listed.items():
            may_load = await self._may_load(listing.kind, card, wanted[model])
            self._update(model, card, listing, may_load)

    async def _check_health(self, kind: type[RemoteUpstream]) -> None:
        """A server may answer its health check and yet generate nothing. Where that may be so, it is tested too."""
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
        if not card.is_dormant:
            return False
        for eviction in evictions:
            with suppress(UpstreamError):
                if await kind.may_load(self._endpoint, card, eviction):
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
                offer.cancel_examination()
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
            offer = self._offers[model] = Offer(model, Replica(self.label, self), card)
            model.replicas.append(offer.replica)
        replica = offer.replica
        if card != offer.card:
            replica.state = "loading"
            offer.cancel_examination()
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
                offer.examination = asyncio.create_task(self._examiner.review(offer, listing))
        elif card.is_dormant and not may_load:
            replica.state = "dormant"
        else:
            offer.examination = asyncio.create_task(self._examiner.examine(offer, listing))

    def _withdraw(self, model: ServedModel) -> None:
        offer = self._offers.pop(model)
        offer.cancel_examination()
        model.replicas.remove(offer.replica)
        self._clear(model.name)

    def _clear(self, subject: str) -> None:
        self.problems.pop(subject, None)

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
