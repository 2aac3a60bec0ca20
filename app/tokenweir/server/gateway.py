"""What the routes of one app share, and its life: start-up, reading its settings again, and shutdown."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from tokenweir.api.defaults import check_defaults
from tokenweir.config import Config
from tokenweir.config_source import ConfigSource
from tokenweir.errors import SetupError, TokenweirError
from tokenweir.inspector.recent import RecentReplies
from tokenweir.memory.opening import open_store
from tokenweir.memory.read_ahead import ReadAhead
from tokenweir.memory.turns import Memory
from tokenweir.records import Records
from tokenweir.routing.catalog import Catalog
from tokenweir.server.access import Keys, check_lending
from tokenweir.server.connection import Connection
from tokenweir.server.limits import Traffic
from tokenweir.server.quotas import Quotas
from tokenweir.server.telemetry import Telemetry
from tokenweir.server.uploads import Uploads
from tokenweir.server.workers import Workers, Workload

log = logging.getLogger(__name__)

NEED_RESTART = (
    *("host", "port", "cors_origins", "inspector", "log_format"),
    *("store", "store_max_bytes", "store_expiry", "store_timeout"),
)
LOOK_SECONDS = 1.0  # a file has stopped changing when two looks find it the same


class Gateway:
    """The state of one running gateway."""

    def __init__(self, source: ConfigSource) -> None:
        self._source = source
        self._config = config = source.load()
        check_defaults(config)
        self.settings = config.server
        self.keys = Keys(config.server)
        self.catalog = Catalog(config)
        self.uploads = Uploads()
        self._workers = Workers()
        self.store = open_store(config.server)
        self.memory: Memory | None = None
        if self.store:
            self.memory = Memory(self.store)
        self.traffic = Traffic(Quotas(self.store))
        self.records = Records()
        self.recent = RecentReplies()
        self.read_ahead = ReadAhead()
        self.telemetry = Telemetry(self.catalog, self.traffic, self.store, self.records, self.read_ahead)
        self._is_beyond_loopback = False
        self._key_settings = config.server  # the last that could be read, even if the rest is not in force
        self._pending: asyncio.Queue[Config] = asyncio.Queue()  # read, and with their keys in force
        self._is_reload_due = asyncio.Event()
        self._contents = self._look_at_files()

    @property
    def is_ready(self) -> bool:
        return self.catalog.is_ready and not self.traffic.is_draining

    @property
    def has_private_caches(self) -> bool:
        """Whether one key must not find another's prompts in a cache."""
        return self.keys.has_several_owners and not self.settings.share_prefix_cache

    def workload(self, connection: Connection, is_heavy: bool = False) -> Workload:
        return Workload(self._workers, connection.caller.owner, is_heavy)

    def open_to_network(self) -> None:
        """Note that it listens beyond loopback, or refuse to."""
        check_lending(self._config)
        self._is_beyond_loopback = True

    def reload_soon(self) -> None:
        self._is_reload_due.set()

    @asynccontextmanager
    async def lifespan(self, _: object) -> AsyncIterator[None]:
        self.catalog.start()
        chores = self._follow_files(), self._apply_pending(), self.traffic.quotas.renew_leases()
        tasks = [asyncio.create_task(chore) for chore in chores]
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()
            self.read_ahead.stop()
            await self.traffic.quotas.close()
            await self.catalog.stop()
            await asyncio.gather(asyncio.to_thread(self.records.close), asyncio.to_thread(self.telemetry.close))
            if self.store:
                await self.store.close()

    async def _follow_files(self) -> None:
        """Contents are compared, not times: Kubernetes changes a mounted file by swapping a link above it."""
        seen = self._contents
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(LOOK_SECONDS):
                    await self._is_reload_due.wait()
            earlier = seen
            seen = self._look_at_files()
            if self._is_reload_due.is_set() or earlier == seen != self._contents:
                self._is_reload_due.clear()
                await self._read_again()
                # The settings may name other files now. A change made during the reload is still to be taken.
                self._contents = {file: seen.get(file, content) for file, content in self._look_at_files().items()}

    def _files(self) -> list[Path]:
        return [*filter(None, [self._source.file]), *self._key_settings.key_files]

    def _look_at_files(self) -> dict[Path, bytes | None]:
        contents: dict[Path, bytes | None] = dict.fromkeys(self._files())
        for file in contents:
            with suppress(OSError):
                contents[file] = file.read_bytes() if file.is_file() else None
        return contents

    async def _read_again(self) -> None:
        """The keys change at once. To take one away must not wait for a model to load, or a mistake to be put right."""
        try:
            config = await asyncio.to_thread(self._source.load)
        except Exception as error:
            self.keys.change_to(self._source.without_removed_keys(self._key_settings))
            self._report_failure(error)
            return
        self._key_settings = config.server
        if mistakes := self.keys.change_to(config.server):
            self._report_failure(mistakes[0])
        else:
            self._pending.put_nowait(config)

    async def _apply_pending(self) -> None:
        while True:
            config = await self._pending.get()
            try:
                await self._apply(config)
            except Exception as error:
                self._report_failure(error)
            else:
                log.info("the settings were read again")
                self.telemetry.reloads.labels("applied").inc()

    def _report_failure(self, error: Exception) -> None:
        is_bug = not isinstance(error, TokenweirError)
        log.error("the settings stay as they were, but for the API keys: %s", error, exc_info=is_bug)
        self.telemetry.reloads.labels("failed").inc()

    async def _apply(self, config: Config) -> None:
        """Nothing changes unless all of it can."""
        check_defaults(config)
        if self._is_beyond_loopback:
            check_lending(config)
        if "models" in self._config.model_fields_set - config.model_fields_set:
            raise SetupError(f"{self._source.file} has no `models` any more")
        running = {name: getattr(self.settings, name) for name in NEED_RESTART}
        settings = config.server.model_copy(update=running)
        await self.catalog.change_to(config.models, settings)
        self._config = config
        self.settings = settings
        if waiting := [name for name in NEED_RESTART if getattr(config.server, name) != running[name]]:
            log.warning("these settings change only with a restart: %s", ", ".join(waiting))
