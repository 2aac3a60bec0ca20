"""A model under the name that clients ask for."""

from dataclasses import dataclass, field

from tokenweir.config import ModelConfig
from tokenweir.errors import RequestError
from tokenweir.generation.codec import Codec
from tokenweir.upstream.pool import Pool


@dataclass(eq=False)
class ServedModel:
    name: str
    config: ModelConfig
    pool: Pool = field(default_factory=Pool)
    loaded_codec: Codec | None = None
    is_adapter: bool = False
    dormant_on: set[str] = field(default_factory=set)  # the servers that would load it if asked

    @property
    def codec(self) -> Codec:
        if self.loaded_codec is None:
            raise self.unavailable()
        return self.loaded_codec

    @property
    def can_be_served(self) -> bool:
        return self.pool.is_healthy or bool(self.dormant_on)

    @property
    def is_withdrawn(self) -> bool:
        """Only a server's list ever named it, and none does now."""
        return bool(self.config.upstreams) and not (self.config.name or self.pool.replicas or self.dormant_on)

    @property
    def context_length(self) -> int | None:
        return self.pool.context_length or (self.loaded_codec.files.context_length if self.loaded_codec else None)

    def unavailable(self) -> RequestError:
        message = f"{self.name} is still loading, or its model server is not ready; the gateway's log says which"
        return RequestError(message, status=503, code="model_unavailable")
