"""Examining a replica: which model it really is, and whether it can be put in service.

Its files are loaded, and the server's tokenizer is compared with them. So are its prompts (`prompts.py`). A replica in
service is reviewed now and then, and examined again if its server's settings differ. `watcher.py` decides when.
"""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from tokenweir.codec import Codec
from tokenweir.config import ModelConfig
from tokenweir.errors import SetupError, TokenweirError, UpstreamError
from tokenweir.model.source import commit_in
from tokenweir.routing.loading import Loader, log_codec
from tokenweir.routing.prompts import Agreement, agree_with
from tokenweir.routing.replicas import Replica, ServedModel, State
from tokenweir.upstream.endpoint import Endpoint
from tokenweir.upstream.registry import Listing, check_takes_ids, check_tokenizer
from tokenweir.upstream.remote import ModelCard, RemoteUpstream

log = logging.getLogger(__name__)

_TUNED_APART = "%s: %s has another template or other switches than %s. Both get the prompts that most servers make"


@dataclass(eq=False)
class Offer:
    """A model that the server lists, and its replica."""

    model: ServedModel
    replica: Replica
    card: ModelCard  # as it is listed
    identity: tuple[str | None, str] | None = None  # of its files, when it was first examined
    examination: asyncio.Task[None] | None = None
    described: ModelCard | None = None  # when it was last examined, if that left nothing open
    rounds_unreviewed: int = 0

    def cancel_examination(self) -> None:
        if self.examination:
            self.examination.cancel()
            self.examination = None


class Examiner:
    """Examines the replicas on one server.

    `health` gives the server's state at that moment. `report` is told of a model's problem, and `clear` of its end.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        label: str,
        loader: Loader,
        health: Callable[[], State],
        report: Callable[[str, TokenweirError], None],
        clear: Callable[[str], None],
    ) -> None:
        self._endpoint = endpoint
        self._label = label
        self._loader = loader
        self._health = health
        self._report = report
        self._clear = clear

    async def review(self, offer: Offer, listing: Listing) -> None:
        """Examine a replica if its server has other settings by now. It stays in service meanwhile."""
        offer.rounds_unreviewed = 0
        try:
            has_changed = await listing.kind.describe(self._endpoint, offer.card) != offer.described
        except UpstreamError:  # it is for the health check to judge that
            has_changed = False
        except Exception:  # the examination will report it
            has_changed = True
        if has_changed or offer.replica.state == "suspect":
            await self.examine(offer, listing)
        offer.examination = None

    async def examine(self, offer: Offer, listing: Listing) -> None:
        """Put a replica in service, or report why it cannot be."""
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
                log.info("%s at %s serves only embeddings or reranking: %s", model.name, self._label, error)
                replica.upstream = replica.codec = None
                replica.state = self._health()
            elif isinstance(error, UpstreamError):
                self._report(model.name, error)
                replica.state = "down"
            else:
                self._report(model.name, error)
                replica.state = "failed"
        except Exception:
            log.exception("%s could not be loaded", model.name)
            replica.state = "failed"
        replica.relay = relay
        offer.examination = None

    async def _try_out(self, offer: Offer, listing: Listing, card: ModelCard, own: Codec) -> None:
        """Hold the model's files against the server, and put its replica in service if they suit it."""
        kind = listing.kind
        is_new = offer.replica.upstream is None
        upstream = kind(self._endpoint, await kind.probe(self._endpoint, card), own.files)
        if not await check_tokenizer(upstream, own.files) and is_new:
            log.info("%s: %s offers no /tokenize, so the tokenizer is unchecked", offer.model.name, self._label)
        if not listing.says_its_kind and is_new:
            await check_takes_ids(upstream)
        agreement = await agree_with(upstream, own, offer.model.config, self._loader)
        if agreement.codec.image_placeholder:
            upstream = kind(self._endpoint, await kind.try_images(self._endpoint, upstream.card), own.files)
        if upstream.card.is_unsettled:
            offer.described = None
        self._put_in_service(offer, upstream, agreement)

    def _put_in_service(self, offer: Offer, upstream: RemoteUpstream, agreement: Agreement) -> None:
        model = offer.model
        replica = offer.replica
        codec = agreement.codec
        if all(other.codec is not codec for other in model.replicas):
            log_codec(model.name, codec)
            for other in model.replicas:
                if other is replica or other.codec is None:
                    continue
                if other.serves(codec):
                    log.warning(_TUNED_APART, model.name, self._label, other.label)
                if other.codec.vocabulary.tokenizer.is_remote and upstream.card.source:
                    other.examine_again()  # a lone GGUF's replica may now do without its own files
        if replica.state in ("loading", "dormant", "down", "failed"):
            context = upstream.context_length
            log.info("%s: %s at %s, with a context of %s tokens", model.name, upstream.kind, self._label, context)
        if agreement.difference not in (None, replica.prompt_difference):
            log.warning("%s at %s: %s", model.name, self._label, agreement.difference)
        self._clear(model.name)
        model.is_adapter = upstream.card.is_adapter
        replica.upstream = upstream
        replica.codec = codec
        replica.prompt_difference = agreement.difference
        replica.state = self._health()

    async def _codec_for(self, offer: Offer, kind: type[RemoteUpstream], card: ModelCard) -> Codec:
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
        self, offer: Offer, kind: type[RemoteUpstream], card: ModelCard, config: ModelConfig
    ) -> Codec:
        model = offer.model

        def tokenizing_endpoints() -> list[Endpoint]:
            upstreams = [replica.upstream for replica in tuple(model.replicas) if replica.state == "healthy"]
            remote = [upstream for upstream in upstreams if isinstance(upstream, kind)]
            same = [upstream.endpoint for upstream in remote if upstream.card.fingerprint == card.fingerprint]
            return same or [self._endpoint]

        fetch = partial(kind.fetch_files, tokenizing_endpoints, card, config.chat_template)
        return await self._loader.from_server(model, card.fingerprint, fetch, config)
