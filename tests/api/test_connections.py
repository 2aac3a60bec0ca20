"""Clients that leave, wait or read slowly, and a gateway that shuts down."""

import gc
import json
import logging
import signal
import socket
import threading
from contextlib import contextmanager

import httpx
import pytest

from tests.support.chat import CHAT, ask, fold_stream
from tests.support.chat_model import HELLO
from tests.support.fake_server import FakeServer, Fault
from tests.support.gateway import entry, gateway_command, gateway_process, running_gateway, wait_until
from tests.support.nginx import is_listening
from tokenweir.generation.choices import Generation
from tokenweir.prompt.renderer import RenderedPrompt
from tokenweir.upstream.interface import Leg

STREAMED = {"messages": HELLO, "stream": True}


@contextmanager
def unread_request(client, **fields):
    body, url = json.dumps({"messages": HELLO, **fields}).encode(), httpx.URL(client.url)
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.connect((url.host, url.port))
        connection.sendall(
            b"POST %b HTTP/1.1\r\nhost: a\r\ncontent-length: %d\r\n\r\n%b" % (CHAT.encode(), len(body), body)
        )
        yield connection


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("after", [0, 2])
@pytest.mark.parametrize("n", [1, 2])
def test_a_client_that_leaves_cancels_the_upstream(fake, client, stream, after, n):
    fake.faults = [Fault("stall", after)] * n
    with unread_request(client, stream=stream, n=n):
        wait_until(lambda: len(fake.asked) == n and fake.asked[0].events_sent >= after)
    assert all(asked.was_abandoned.wait(10) for asked in fake.asked)
    wait_until(lambda: client.metric("open_streams") == 0)
    assert len(fake.asked) == n


def test_a_client_that_leaves_while_a_thread_prepares_its_replies_is_no_failure(client, monkeypatch, caplog):
    has_begun, may_end = threading.Event(), threading.Event()
    monkeypatch.setattr(Generation, "prepare", lambda _: has_begun.set() or may_end.wait(10))
    with caplog.at_level(logging.INFO, "tokenweir"):
        with unread_request(client, stream=True, n=2):
            assert has_begun.wait(10)
        (line,) = wait_until(lambda: [record for record in caplog.records if record.msg == "request"])
    may_end.set()
    assert line.fields["status"] == 499


@contextmanager
def freeing_its_prompt():
    def prompts():
        return sum(type(thing) in (RenderedPrompt, Leg) for thing in gc.get_objects())

    gc.collect()
    gc.disable()
    try:
        before = prompts()
        yield
        wait_until(lambda: prompts() <= before, seconds=5)
    finally:
        gc.enable()


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("faults", [[], [Fault("cut", 1)], [Fault(400)]])
@pytest.mark.parametrize("n", [1, 2])
def test_a_request_that_is_over_frees_its_prompt_without_a_garbage_collection(fake, client, stream, faults, n):
    fake.faults = list(faults)
    with freeing_its_prompt():
        client.post(CHAT, json={"messages": HELLO, "stream": stream, "n": n})
        assert fake.asked


@pytest.mark.parametrize("n", [1, 2])
def test_a_request_whose_client_leaves_frees_its_prompt_too(fake, client, n):
    fake.faults = [Fault("stall", 1)] * n
    with freeing_its_prompt(), unread_request(client, stream=True, n=n):
        wait_until(lambda: len(fake.asked) == n)


def test_a_silent_upstream_gets_headers_out_with_the_first_ping(fake):
    fake.faults = [Fault("stall"), Fault(400, message="too late for a status")]
    with running_gateway(entry(fake), ping_interval=0.05, first_token_timeout=0.5) as client:
        response = client.post(CHAT, json=STREAMED)
    assert (response.status_code, b"\n: ping\n\n" in response.content) == (200, True)
    assert fold_stream(response.content)[0].error["message"].endswith("too late for a status")


def test_a_reader_that_stops_holds_its_upstream_back_and_is_dropped(chat_folder):
    with (
        FakeServer("vllm", chat_folder, context=10**7) as fake,
        gateway_command(entry(fake), send_timeout=0.5) as client,
    ):
        fake.says(fake.encode("-" * 64)[:1] * 9_000_000)
        fake.per_event = 1000
        with unread_request(client, stream=True):
            assert wait_until(lambda: fake.asked)[0].was_abandoned.wait(30)
        assert fake.asked[0].events_sent < 9000


def test_streams_over_the_limit_get_a_429(fake):
    fake.faults = [Fault("stall", 1)]
    with running_gateway(entry(fake), max_streams=2) as client, unread_request(client, stream=True):
        wait_until(lambda: fake.asked)
        response = client.post(CHAT, json={"messages": HELLO, "n": 2})
        assert (response.status_code, response.headers["retry-after"], "max_streams" in response.text) == (
            429,
            "1",
            True,
        )
        assert ask(client).finish == "stop"


def test_sigterm_stops_listening_lets_streams_finish_and_tells_those_that_cannot(fake, monkeypatch):
    monkeypatch.setenv("TOKENWEIR_SHUTDOWN_GRACE", "3")
    fake.faults, fake.pause = [Fault("stall", 1)], 0.1
    with (
        gateway_process("--upstream", fake.url) as client,
        client.stream("POST", CHAT, json=STREAMED) as stuck,
        client.stream("POST", CHAT, json=STREAMED) as flowing,
    ):
        client.process.send_signal(signal.SIGTERM)
        wait_until(lambda: not is_listening(client.base_url.port))
        (finished,), (cut,) = fold_stream(flowing.read()), fold_stream(stuck.read())
        assert (finished.text, finished.finish) == ("Hi there.", "stop")
        assert (cut.text, cut.finish, cut.error["code"]) == ("Hi", None, "shutting_down")
        assert client.process.wait(20) == 0
        assert "Traceback" not in client.output()
