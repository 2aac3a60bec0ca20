import os
from contextlib import ExitStack

import pytest
from hypothesis import settings

from tests.support.chat_model import write_chat_folder
from tests.support.fake_server import FakeServer
from tests.support.fake_wires import KINDS
from tests.support.gateway import entry, gateway_command, running_gateway

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("quick")

# On a busy machine numpy's threads mostly wait for each other.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


@pytest.fixture(scope="session")
def chat_folder(tmp_path_factory):
    return write_chat_folder(tmp_path_factory.mktemp("chat-model"))


@pytest.fixture(scope="session")
def _pairs(chat_folder):
    """Gives a server of some kind and a client of a gateway before it. Each pair is started once.

    The first kind's gateway runs in this process, where its log can be caught. The others' are the real command.
    """
    started = {}
    with ExitStack() as stack:

        def pair_of(kind):
            if kind not in started:
                server = stack.enter_context(FakeServer(kind, chat_folder))
                start = running_gateway if kind == KINDS[0] else gateway_command
                started[kind] = server, stack.enter_context(start(entry(server)))
            return started[kind]

        yield pair_of


@pytest.fixture
def kind():
    """The upstream behind `fake` and `client`. The mark `on_every_kind` runs a test on all of them."""
    return KINDS[0]


@pytest.fixture
def pair(_pairs, kind):
    """A server, and a client of its gateway. For others behind `fake` and `client`, a module defines its own `pair`."""
    return _pairs(kind)


@pytest.fixture
def fake(pair):
    server, _ = pair
    server.reset()
    return server


@pytest.fixture
def client(pair, fake):
    """It asks for `fake`, so that the server is reset."""
    return pair[1]
