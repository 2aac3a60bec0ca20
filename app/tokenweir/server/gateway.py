"""What the routes of one app share, and its life from start-up to shutdown."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from tokenweir.config import Config
from tokenweir.errors import TokenweirError
from tokenweir.server.metrics import Metrics
from tokenweir.server.traffic import Traffic
from tokenweir.serving.catalog import Catalog
from tokenweir.upstream.endpoint import make_client

log = logging.getLogger(__name__)


class Gateway:
    def __init__(self, config: Config) -> None:
        self.settings = config.server
        self.has_failed = False
        self._client = make_client(config.server.connect_timeout)
        self.catalog = Catalog(config, self._client)
        self.traffic = Traffic(config.server.max_streams)
        self.metrics = Metrics(self.catalog, self.traffic)

    @property
    def is_ready(self) -> bool:
        return self.catalog.is_ready and not (self.traffic.is_draining or self.has_failed)

    @asynccontextmanager
    async def lifespan(self, _: object) -> AsyncIterator[None]:
        """Models load in the background, so that the process answers its probes meanwhile."""
        async with self._client:
            keeper = asyncio.create_task(self._keep_catalog())
            try:
                yield
            finally:
                keeper.cancel()
                await asyncio.wait([keeper])

    async def _keep_catalog(self) -> None:
        try:
            await self.catalog.run()
        except Exception as error:
            log.error("%s", error, exc_info=not isinstance(error, TokenweirError))
            self.has_failed = True
