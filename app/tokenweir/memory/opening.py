"""From the `store` setting to a store."""

from tokenweir.config import ServerConfig
from tokenweir.memory.sqlite import SqliteStore
from tokenweir.memory.stores import MemoryStore, Store


def open_store(settings: ServerConfig) -> Store | None:
    if settings.store == "off":
        return None
    if settings.store == "memory":
        return MemoryStore(settings)
    if "://" in settings.store:
        from tokenweir.memory.valkey import ValkeyStore  # its client is slow to import, and few gateways need it

        return ValkeyStore(settings)
    return SqliteStore(settings)
