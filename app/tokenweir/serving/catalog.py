"""All the models that the gateway serves."""

import asyncio
import logging
from collections.abc import Iterator
from fnmatch import fnmatchcase

import httpx

from tokenweir.config import Config
from tokenweir.errors import RequestError
from tokenweir.serving.deployment import Deployment
from tokenweir.serving.replicas import ServedModel

log = logging.getLogger(__name__)


class Catalog:
    def __init__(self, config: Config, client: httpx.AsyncClient) -> None:
        self._deployments = [Deployment(model, client) for model in config.models]
        self._interval = config.server.health_interval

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
        return all(deployment.is_started for deployment in self._deployments)

    @property
    def is_ready(self) -> bool:
        return self.is_started and any(model.can_be_served for model in self.models.values())

    async def run(self) -> None:
        """Load the models and watch their upstreams, until cancelled. Raises `SetupError` if it cannot start."""
        tasks = [asyncio.create_task(self._keep(deployment)) for deployment in self._deployments]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    def look_up(self, name: str | None) -> ServedModel:
        models = self.models
        if name in models:
            return models[name]
        if withdrawn := next((model for model in self._all() if model.name == name), None):
            return withdrawn  # it may come back, and must not be taken for an alias
        for model in models.values():  # of an entry's several models, aliases mean the first
            if any(fnmatchcase(name or "", alias) for alias in model.config.aliases):
                return model
        if not name and len(models) == 1:
            return next(iter(models.values()))
        if not models or not self.is_started:
            message = "the gateway is still starting, or cannot reach its model server; its log says which"
            raise RequestError(message, status=503, code="model_unavailable")
        if not name:
            raise RequestError(f"`model` is needed, since there are several: {', '.join(models)}", param="model")
        message = f"the model {name[:200]!r} does not exist; served here: {', '.join(models)}"
        raise RequestError(message, status=404, param="model", code="model_not_found")

    async def find(self, name: str | None) -> ServedModel:
        """The model, with its files loaded and a replica to ask."""
        model = self.look_up(name)
        if not model.pool.replicas or (model.dormant_on and not model.pool.is_healthy):
            await next(deployment for deployment in self._deployments if deployment.config is model.config).wake(model)
        if not model.pool.replicas:
            raise model.unavailable()
        return model

    async def _keep(self, deployment: Deployment) -> None:
        await deployment.start()
        while True:
            await asyncio.sleep(self._interval)
            try:
                await deployment.survey()
            except Exception:  # open streams matter more than one round of checks
                log.exception("a health check failed unexpectedly")

    def _all(self) -> Iterator[ServedModel]:
        return (model for deployment in self._deployments for model in deployment.models.values())
