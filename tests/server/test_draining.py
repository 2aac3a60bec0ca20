"""A gateway that has been told to stop: what new and open connections get, alone and behind nginx."""

import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import httpx
import pytest

from tests.support.chat import CHAT, fold_stream
from tests.support.chat_model import HELLO
from tests.support.fake_server import Fault
from tests.support.gateway import Client, config_file, entry, gateway_command, gateway_process, wait_until
from tests.support.nginx import find_nginx, free_port, is_listening, nginx_before

STREAMED = {"messages": HELLO, "stream": True}
CLIENTS = 12


@contextmanager
def gateway_with_an_open_stream(fake):
    """So that it does not exit while the test looks at it."""
    fake.faults = [Fault("stall", 1)]
    with gateway_command(entry(fake)) as client, client.stream("POST", CHAT, json=STREAMED):
        yield client


def start_draining(client):
    client.process.terminate()
    wait_until(lambda: not is_listening(client.base_url.port))


def test_a_new_connection_is_refused_while_a_stream_goes_on(fake):
    with gateway_with_an_open_stream(fake) as client:
        start_draining(client)
        assert client.process.poll() is None


def test_an_open_connection_is_served_once_more_and_told_to_close(fake):
    with gateway_with_an_open_stream(fake) as client, Client(client.url) as proxy, Client(client.url) as probe:
        proxy.get("/health")
        probe.get("/health")
        start_draining(client)
        assert probe.get("/ready").json() == {"status": "draining"}
        answer = proxy.post(CHAT, json={"messages": HELLO})
    assert answer.status_code == 200
    assert answer.headers["connection"] == "close"


def test_an_idle_connection_does_not_keep_the_process(fake):
    with gateway_command(entry(fake), shutdown_grace=600) as client:
        client.get("/health")
        client.process.terminate()
        assert client.process.wait(20) == 0


def test_connections_that_were_waiting_to_be_accepted_are_served(fake):
    with gateway_command(entry(fake)) as client, ThreadPoolExecutor(100) as threads:
        waiting = threading.Semaphore(0)

        def note(event, _):
            if event == "http11.send_request_body.complete":
                waiting.release()

        client.process.send_signal(signal.SIGSTOP)
        answers = [threads.submit(client.get, "/v1/models", extensions={"trace": note}) for _ in range(100)]
        for _ in answers:
            assert waiting.acquire(timeout=20)
        client.process.terminate()
        client.process.send_signal(signal.SIGCONT)
        assert {answer.result().status_code for answer in answers} == {200}


@pytest.mark.parametrize("keeps_connections", [True, False])
def test_a_rolling_restart_behind_nginx_fails_no_request(fake, keeps_connections):
    find_nginx()
    fake.pause = 0.02
    ports = [free_port(), free_port()]
    outcomes = []
    is_over = threading.Event()

    def keep_asking(url):
        with httpx.Client(base_url=url, timeout=60, trust_env=False) as client:
            while not is_over.is_set():
                answer = client.post(CHAT, json=STREAMED)
                if answer.status_code == 200:
                    outcomes.append(fold_stream(answer.content)[0].text)
                else:
                    outcomes.append(answer.status_code)

    with config_file(entry(fake)) as file, ExitStack() as stack, ThreadPoolExecutor(CLIENTS) as threads:

        def start(port):
            return stack.enter_context(gateway_process("--config", file, "--port", port))

        def wait_for_load(gateway):
            wait_until(lambda: gateway.output().count("finish=stop") >= CLIENTS)

        gateways = [start(port) for port in ports]
        url = f"http://127.0.0.1:{stack.enter_context(nginx_before(ports, keeps_connections))}"
        clients = [threads.submit(keep_asking, url) for _ in range(CLIENTS)]
        try:
            for port, gateway in zip(ports, gateways, strict=True):
                wait_for_load(gateway)
                gateway.process.terminate()
                assert gateway.process.wait(30) == 0
                wait_for_load(start(port))
        finally:
            is_over.set()
    for client in clients:
        client.result()
    assert Counter(outcomes).keys() == {"Hi there."}
