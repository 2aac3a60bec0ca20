"""What the routes of one app share, and its life from start-up to shutdown."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from tokenweir.config import Config
from tokenweir.server.access import Keys
from tokenweir.server.limits import Intake, Traffic
from tokenweir.server.telemetry import Telemetry
from tokenweir.serving.catalog import Catalog


class Gateway:
    """The state of one running gateway."""

    def __init__(self, config: Config) -> None:
        self.settings = config.server
        self.keys = Keys(config.server)
        self.catalog = Catalog(config)
        self.traffic = Traffic()
        self.intake = Intake()
        self.telemetry = Telemetry(self.catalog, self.traffic)

    @property
    def is_ready(self) -> bool:
        return self.catalog.is_ready and not self.traffic.is_draining

    @asynccontextmanager
    async def lifespan(self, _: object) -> AsyncIterator[None]:
        self.catalog.start()
        try:
            yield
        finally:
            await self.catalog.stop()
