"""A small engine inside the gateway's own process, for a first run and for tests."""

from tokenweir.model.files import ModelFiles
from tokenweir.upstream.embedded.checkpoint import load_network
from tokenweir.upstream.embedded.engine import Engine
from tokenweir.upstream.interface import Upstream


def load_engine(source: str, files: ModelFiles, *, revision: str | None = None) -> Upstream:
    """`source` is a folder or a hub id. Blocks until the weights are downloaded and read."""
    return Engine(load_network(source, revision), files)
