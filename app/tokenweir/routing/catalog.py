"""All the models that the gateway serves, and the servers that are watched for them."""

import asyncio
import logging
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import partial

from tokenweir.codec import Codec
from tokenweir.config import Config, ModelConfig, ServerConfig, UpstreamConfig
from tokenweir.errors import RequestError, SetupError, TokenweirError, UpstreamError
from tokenweir.model.source import HubUnreachableError
from tokenweir.model.template import NoTemplateError
from tokenweir.routing.loading import Loader, embedded_engine, log_codec
from tokenweir.routing.replicas import Replica, ServedModel, State, Watch
from tokenweir.routing.watcher import Watcher
from tokenweir.upstream.endpoint import Endpoint
from tokenweir.upstream.transport import Transport
from tokenweir.waiting import in_background

log = logging.getLogger(__name__)

START_SECONDS = 30  # a first download can take minutes, and then a client is better off told


class ModelEntry:
    """One entry of the config's `models`. If it has no `name`, it serves every model that its upstreams list."""

    def __init__(
        self, config: ModelConfig, settings: Callable[[], ServerConfig], transport: Transport, loader: Loader
    ) -> None:
        self.config = config
        self.models: dict[str, ServedModel] = {}
        self.started = asyncio.Event()  # every server has had its first check
        self.mistake: TokenweirError | None = None  # that has left it with nothing to serve, at its start
        self._settings = settings
        self._transport = transport
        self._loader = loader
        self._watchers: dict[tuple[UpstreamConfig, Endpoint], Watcher] = {}
        self._watches: list[Watch] = []  # the same, in a list that its models share
        self._unresolved: dict[str, str] = {}  # the label of each URL whose name gives no address
        self._kept_codecs: list[Codec] = []  # so that they are not loaded again while no replica has them
        if config.name:
            self._model_named(config.name)
        elif config.tokenizer and not config.upstreams:
            self._model_named(config.tokenizer)

    async def run(self) -> None:
        """Load its models and keep them up to date, until cancelled."""
        try:
            try:
                await self._start()
            except Exception as error:  # the other entries go on
                log.error("%s", error, exc_info=not isinstance(error, TokenweirError))
                self.mistake = SetupError(str(error))
            self.started.set()
            for watcher in self._watchers.values():
                watcher.start_logging(but_for=self.mistake)
            while True:
                await asyncio.sleep(self._settings().health_interval)
                await self.watch_addresses()
        finally:
            for watcher in self._watchers.values():
                watcher.stop()

    def likeness(self, config: ModelConfig) -> int:
        """Zero unless it can go on under these settings with nothing loaded again. Shared servers add to it."""
        own, other = (
            (each.name, each.tokenizer, each.codec_settings, not each.upstreams) for each in (self.config, config)
        )
        if own != other:
            return 0
        urls = {upstream.url for upstream in self.config.upstreams}
        return 1 + sum(upstream.url in urls for upstream in config.upstreams)

    async def change_to(self, config: ModelConfig) -> None:
        self._kept_codecs = [model.codec for model in self.models.values() if model.codec] or self._kept_codecs
        self.config = config
        for model in self.models.values():
            model.config = config
        await self.watch_addresses()

    async def watch_addresses(self) -> None:
        """Have a watcher for each address of each upstream, and for no other."""
        upstreams = self.config.upstreams
        found = await asyncio.gather(*map(self._endpoints_of, upstreams))
        if upstreams is not self.config.upstreams:  # they have been changed meanwhile
            return
        wanted = [(upstream, endpoint) for upstream, each in zip(upstreams, found, strict=True) for endpoint in each]
        for key in self._watchers.keys() - wanted:
            self._watchers.pop(key).stop()
        for upstream, endpoint in wanted:
            if (upstream, endpoint) not in self._watchers:
                self._watchers[upstream, endpoint] = self._watch(upstream, endpoint)
                if self.started.is_set():
                    self._watchers[upstream, endpoint].start_logging()
        self._watches[:] = self._watchers.values()

    def silent_servers(self) -> Iterator[tuple[str, State]]:
        """The label and state of each server that has never told its models, and so has no replica."""
        for watcher in self._watchers.values():
            if watcher.has_listed:
                continue
            if watcher.is_on_demand and not watcher.problems:
                yield watcher.label, "dormant"
            else:
                yield watcher.label, "down"
        watched = {upstream for upstream, _ in self._watchers}
        for upstream in self.config.upstreams:
            if upstream.url in self._unresolved and upstream not in watched:
                yield self._unresolved[upstream.url], "down"

    def _watch(self, upstream: UpstreamConfig, endpoint: Endpoint) -> Watcher:
        shares_url = sum(other.url == upstream.url for other in self.config.upstreams) > 1
        label = endpoint.label
        if shares_url and self.config.name and upstream.model:
            label += f"#{upstream.model}"
        return Watcher(
            endpoint,
            label,
            upstream,
            self.config.name,
            self._model_named,
            self._loader,
            self._settings,
        )

    async def _endpoints_of(self, upstream: UpstreamConfig) -> list[Endpoint]:
        timeout = self._settings().connect_timeout
        named = Endpoint(self._transport, upstream.url, upstream.api_key, timeout, upstream.headers)
        if not upstream.resolve:
            return [named]
        try:
            endpoints = await named.each_address()
        except UpstreamError as error:
            if upstream.url not in self._unresolved:
                log.warning("%s (tokenweir keeps trying)", error)
            self._unresolved[upstream.url] = named.label
            return [endpoint for known, endpoint in self._watchers if known == upstream]
        self._unresolved.pop(upstream.url, None)
        return endpoints

    async def _start(self) -> None:
        config = self.config
        if not config.upstreams:
            return await self._start_embedded(next(iter(self.models.values())), config.tokenizer or "")
        await self.watch_addresses()
        checks = asyncio.gather(*(watcher.check() for watcher in self._watchers.values()))
        mistakes = []
        if config.tokenizer:  # a mistake in it should not wait for the server to come up
            try:
                self._kept_codecs = [await self._loader.from_source(config.tokenizer, config)]
            except (HubUnreachableError, NoTemplateError):  # the server may yet tell a template
                pass
            except SetupError as error:  # it is none if the server names another revision, and that one loads
                mistakes.append(error)
        await checks
        mistakes += [watcher.mistake for watcher in self._watchers.values() if watcher.mistake]
        if mistakes and not any(model.can_be_served for model in self.models.values()):
            raise mistakes[0]
        return None

    async def _start_embedded(self, model: ServedModel, source: str) -> None:
        codec = await self._loader.from_source(source, self.config)
        engine = await in_background(partial(embedded_engine, source, codec, self.config))
        log_codec(model.name, codec)
        model.replicas.append(Replica(engine.kind, None, "healthy", engine, codec))

    def _model_named(self, name: str) -> ServedModel:
        if name not in self.models:
            self.models[name] = ServedModel(name, self.config, self._watches)
        return self.models[name]


class Catalog:
    """The config's entries, and their models by name."""

    def __init__(self, config: Config) -> None:
        self._settings = config.server
        self._transport = Transport()
        self._loader = Loader()
        self._entries = [self._entry(model) for model in config.models]
        self._tasks: dict[ModelEntry, asyncio.Task[None]] = {}

    @property
    def models(self) -> dict[str, ServedModel]:
        """By name. Of two with the same name, the one from the earlier entry in the config is served."""
        models: dict[str, ServedModel] = {}
        for model in self._all():
            if not model.is_withdrawn:
                models.setdefault(model.name, model)
        return models

    @property
    def is_started(self) -> bool:
        return all(entry.started.is_set() for entry in self._entries)

    @property
    def is_ready(self) -> bool:
        return self.is_started and any(model.can_be_served for model in self.models.values())

    @property
    def has_mistake(self) -> bool:
        """Whether an entry of the config is wrong. The log says how."""
        return any(entry.mistake for entry in self._entries)

    def start(self) -> None:
        """Load the models in the background, so that the process answers its probes meanwhile."""
        self._tasks = {entry: asyncio.create_task(entry.run()) for entry in self._entries}

    async def stop(self) -> None:
        for task in self._tasks.values():
            task.cancel()
        await asyncio.wait(self._tasks.values())
        await self._transport.aclose()

    async def change_to(self, configs: list[ModelConfig], settings: ServerConfig) -> None:
        """Serve these from now on. New entries are loaded first, and a mistake in one leaves all as it was."""
        spare = list(self._entries)
        entries = []
        for config in configs:
            entry = max(spare, key=partial(ModelEntry.likeness, config=config), default=None)
            if entry and entry.likeness(config):
                spare.remove(entry)
            else:
                entry = self._entry(config)
                self._tasks[entry] = asyncio.create_task(entry.run())
            entries.append(entry)
        new = [entry for entry in entries if entry not in self._entries]
        await asyncio.gather(*(entry.started.wait() for entry in new))
        mistake = next((entry.mistake for entry in new if entry.mistake), None)
        if mistake:
            self._drop(new)
            raise mistake
        self._drop(spare)
        self._settings = settings
        self._entries = entries
        await asyncio.gather(*map(ModelEntry.change_to, entries, configs))

    def replica_health(self) -> list[tuple[str, str, State]]:
        """The model's name, the label and the state of every replica, even of one that has never answered.

        The name is empty if only that server could have told it.
        """
        rows = [(name, each.label, each.state) for name, model in self.models.items() for each in model.replicas]
        for entry in self._entries:
            names = [name for name, model in entry.models.items() if not model.is_withdrawn] or [""]
            rows += [(name, label, state) for label, state in entry.silent_servers() for name in names]
        return rows

    def models_among(self, allowed: Container[str] | None) -> dict[str, ServedModel]:
        return {name: model for name, model in self.models.items() if allowed is None or name in allowed}

    def look_up(self, name: str | None, allowed: Container[str] | None = None) -> ServedModel:
        """The model that a name or an alias means. A caller may be `allowed` only some."""
        model = self._named(name) or self._meant_by(name, self.models_among(allowed))
        if allowed is not None and model.name not in allowed:
            message = f"this key may not use the model {(name or '')[:200]!r}"
            raise RequestError(message, status=403, param="model", code="model_not_allowed")
        return model

    def _named(self, name: str | None) -> ServedModel | None:
        """The one of the `models` that has this very name."""
        for entry in self._entries:
            model = entry.models.get(name or "")
            if model and not model.is_withdrawn:
                return model
        return None

    def _meant_by(self, name: str | None, models: dict[str, ServedModel]) -> ServedModel:
        for model in self._all():
            if model.name == name:
                return model  # it is withdrawn but may come back, and must not be taken for an alias
        aliased = models
        if name:  # so that an alias of a forbidden model is refused, and not unknown
            aliased = self.models
        if sharers := _called(name or "", list(aliased.values())):
            return max(sharers, key=lambda model: (model.name in models, model.can_be_served))  # the first of the best
        if not name and len(models) == 1:
            return next(iter(models.values()))
        if not self.models or not self.is_started:
            message = "the gateway is still starting, or cannot reach its model server; its log says which"
            raise RequestError(message, status=503, code="model_unavailable")
        if not name:
            raise RequestError(f"`model` is needed, since there are several: {', '.join(models)}", param="model")
        message = f"the model {name[:200]!r} does not exist; served here: {', '.join(models)}"
        raise RequestError(message, status=404, param="model", code="model_not_found")

    async def until_known(self, name: str | None) -> None:
        """At the start, wait for the models' first load: a proxy sends requests as soon as the socket is open."""
        if self.is_started or (name in self.models and self.models[name].has_usable_replica()):
            return
        with suppress(TimeoutError):
            async with asyncio.timeout(START_SECONDS):
                for entry in self._entries:
                    await entry.started.wait()

    async def find(self, name: str | None, allowed: Container[str] | None = None) -> ServedModel:
        """The model, with a replica to ask."""
        return await self.woken(self.look_up(name, allowed))

    async def woken(self, model: ServedModel) -> ServedModel:
        if not model.has_usable_replica():
            if self.is_started or model.codec:
                await model.wake()
            if not (model.has_usable_replica() or any(replica.is_healthy for replica in model.replicas)):
                raise model.unavailable()
        return model

    def _drop(self, entries: list[ModelEntry]) -> None:
        for entry in entries:
            self._tasks.pop(entry).cancel()

    def _entry(self, config: ModelConfig) -> ModelEntry:
        return ModelEntry(config, lambda: self._settings, self._transport, self._loader)

    def _all(self) -> Iterator[ServedModel]:
        return (model for entry in self._entries for model in entry.models.values())


def _called(alias: str, models: list[ServedModel]) -> list[ServedModel]:
    """The models that have an alias. A name on a server counts for more than a pattern in the config."""
    if not any(alias in model.config.aliases for model in models):
        on_servers = [model for model in models if any(alias in replica.aliases for replica in model.replicas)]
        if on_servers:
            return on_servers
    by_entry: dict[int, ServedModel] = {}  # of an entry's several models, its aliases mean the first
    for model in models:
        if any(fnmatchcase(alias, pattern) for pattern in model.config.aliases):
            by_entry.setdefault(id(model.config), model)
    return list(by_entry.values())
