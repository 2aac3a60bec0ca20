"""What the routes of one app share, and its life: start-up, reading its settings again, and shutdown."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from tokenweir.config import ConfigSource
from tokenweir.errors import SetupError, TokenweirError
from tokenweir.memory.responses import StoredResponses
from tokenweir.memory.stores import open_store
from tokenweir.records import Records
from tokenweir.server.access import Caller, Keys
from tokenweir.server.limits import Intake, Traffic
from tokenweir.server.telemetry import Telemetry
from tokenweir.serving.catalog import Catalog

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
        self.settings = config.server
        self.keys = Keys(config.server)
        self.catalog = Catalog(config)
        self.traffic = Traffic()
        self.intake = Intake()
        self.store = open_store(config.server)
        self.records = Records()
        self.telemetry = Telemetry(self.catalog, self.traffic, self.store, self.records)
        self._is_reload_due = asyncio.Event()
        self._contents = self._look_at_files()

    @property
    def is_ready(self) -> bool:
        return self.catalog.is_ready and not self.traffic.is_draining

    def responses_of(self, caller: Caller) -> StoredResponses:
        return StoredResponses(self.store, caller.owner, self.settings.max_body_bytes)

    def reload_soon(self) -> None:
        self._is_reload_due.set()

    @asynccontextmanager
    async def lifespan(self, _: object) -> AsyncIterator[None]:
        self.catalog.start()
        following = asyncio.create_task(self._follow_files())
        try:
            yield
        finally:
            following.cancel()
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
                await self._try_reload()
                # The settings may name other files now. A change made during the reload is still to be taken.
                self._contents = {file: seen.get(file, content) for file, content in self._look_at_files().items()}

    def _files(self) -> list[Path]:
        return [*filter(None, [self._source.file]), *self.settings.key_files]

    def _look_at_files(self) -> dict[Path, bytes | None]:
        contents: dict[Path, bytes | None] = dict.fromkeys(self._files())
        for file in contents:
            with suppress(OSError):
                contents[file] = file.read_bytes() if file.is_file() else None
        return contents

    async def _try_reload(self) -> None:
        try:
            await self._reload()
        except Exception as error:
            log.error("the settings stay as they were: %s", error, exc_info=not isinstance(error, TokenweirError))
            self.telemetry.reloads.labels("failed").inc()
        else:
            log.info("the settings were read again")
            self.telemetry.reloads.labels("applied").inc()

    async def _reload(self) -> None:
        """Nothing changes unless all of it can."""
        config = await asyncio.to_thread(self._source.load)
        keys = Keys(config.server)
        if self.keys and not keys:
            raise SetupError("no API key would be left; to serve with none, restart")
        if "models" in self._config.model_fields_set - config.model_fields_set:
            raise SetupError(f"{self._source.file} has no `models` any more")
        running = {name: getattr(self.settings, name) for name in NEED_RESTART}
        settings = config.server.model_copy(update=running)
        await self.catalog.change_to(config.models, settings)
        self._config = config
        self.settings = settings
        self.keys = keys
        if waiting := [name for name in NEED_RESTART if getattr(config.server, name) != running[name]]:
            log.warning("these settings change only with a restart: %s", ", ".join(waiting))
