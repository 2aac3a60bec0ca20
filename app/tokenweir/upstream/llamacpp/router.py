"""llama-server's router mode, in which a server loads models on demand, and unloads others to make room."""

from urllib.parse import urlencode

import msgspec

from tokenweir.upstream.endpoint import Endpoint
from tokenweir.upstream.remote import Eviction, ListedModel, ModelList

_RUNNING = ("loaded", "loading", "sleeping")


class _RouterProps(msgspec.Struct):
    max_instances: int = 1  # 0 is no limit


class _Slot(msgspec.Struct):
    is_processing: bool


def load_state(entry: ListedModel) -> str | None:
    if isinstance(entry.status, dict):
        return entry.status.get("value")
    return None


async def has_room(endpoint: Endpoint, model: str, eviction: Eviction) -> bool:
    """Whether to load the model would unload no other, or only one that may go."""
    if eviction == "any":
        return True
    models = await endpoint.ask("/v1/models", ModelList) or ModelList([])
    running = {entry.id: load_state(entry) for entry in models.data if load_state(entry) in _RUNNING}
    props = await endpoint.try_asking("/props", _RouterProps) or _RouterProps()
    if model in running or not 0 < props.max_instances <= len(running):
        return True
    if eviction == "none":
        return False
    # The router chooses which one goes, so all have to be idle.
    return all([state == "sleeping" or await _is_idle(endpoint, name) for name, state in running.items()])


async def _is_idle(endpoint: Endpoint, model: str) -> bool:
    slots = await endpoint.try_asking(f"/slots?{urlencode({'model': model, 'autoload': 'false'})}", list[_Slot])
    return slots is not None and not any(slot.is_processing for slot in slots)
