"""What keeps one client from hurting the others, and the app under a user's own server."""

import gzip
import json
import signal
import socket
import threading
import time
from contextlib import ExitStack

import httpx
import pytest

from tests.support.chat import CHAT, ask, fold_stream, refusal
from tests.support.chat_model import HELLO, chat_vocabulary
from tests.support.fake_server import FakeServer, Fault
from tests.support.gateway import entry, gateway_command, running_gateway, wait_until
from tests.support.nginx import is_listening
from tokenweir.config_source import ConfigSource
from tokenweir.errors import ContextOverflowError
from tokenweir.prompt.renderer import check_length
from tokenweir.server import uploads
from tokenweir.server.process import Process
from tokenweir.waiting import stop_if_abandoned

BODY = json.dumps({"messages": HELLO}).encode()
on_the_command = pytest.mark.parametrize("kind", ["sglang"])  # see the fixture `_pairs`


def connect(client):
    url = httpx.URL(client.url)
    return socket.create_connection((url.host, url.port), timeout=30)


def head(length=None, more=""):
    return f"POST {CHAT} HTTP/1.1\r\nhost: a\r\n{more}content-length: {length or len(BODY)}\r\n\r\n".encode()


@on_the_command
def test_an_offer_to_upgrade_is_served_as_plain_http(client):
    with connect(client) as connection:
        connection.sendall(
            head(more="connection: Upgrade, HTTP2-Settings\r\nupgrade: h2c\r\nhttp2-settings: AA\r\n") + BODY
        )
        assert connection.recv(12) == b"HTTP/1.1 200"


@on_the_command
def test_a_head_has_a_limit(client):
    statuses = [client.get("/health", headers={"x-long": "a" * size}).status_code for size in (60_000, 66_000)]
    assert statuses == [200, 431]


def test_a_body_that_trickles_times_out(client, monkeypatch):
    monkeypatch.setattr(uploads, "BODY_SECONDS", 0.1)
    with connect(client) as connection:
        connection.sendall(head() + BODY[:5])
        assert connection.recv(12) == b"HTTP/1.1 408"


def test_head_is_served_and_a_405_says_what_is_allowed(client):
    assert client.head("/health").status_code == 200
    assert (client.get(CHAT).status_code, client.get(CHAT).headers["allow"]) == (405, "POST")


def test_a_prompt_that_cannot_fit_is_refused_before_it_is_all_encoded():
    with pytest.raises(ContextOverflowError, match=r"\b1\d{4} tokens"):  # of its million
        check_length("word " * 1_000_000, chat_vocabulary(), 4096)


def test_a_long_history_is_rendered_off_the_loop_and_only_while_its_client_waits(client, monkeypatch):
    started, stopped = threading.Event(), threading.Event()

    def endless_render(*_):
        started.set()
        try:
            for _ in range(3000):
                stop_if_abandoned()
                time.sleep(0.01)
        finally:
            stopped.set()

    monkeypatch.setattr("tokenweir.prompt.renderer.render_text", endless_render)
    body = json.dumps({"messages": HELLO * 100}).encode()
    with connect(client) as connection:
        connection.sendall(head(len(body)) + body)
        assert started.wait(10)
        assert (client.get("/health").status_code, stopped.is_set()) == (200, False)
    assert stopped.wait(10)


def test_sigterm_waits_for_a_whole_reply_that_is_being_sent(chat_folder):
    with FakeServer("vllm", chat_folder, context=10**6) as fake, gateway_command(entry(fake)) as client:
        fake.says(fake.encode("-" * 64)[:1] * 200_000)
        fake.per_event = 1000
        with client.stream("POST", CHAT, json={"messages": HELLO}) as response:
            client.process.send_signal(signal.SIGTERM)
            time.sleep(1)
            assert len(json.loads(response.read())["choices"][0]["message"]["content"]) == 64 * 200_000
        assert client.process.wait(20) == 0


def test_sigterm_waits_for_an_upload(fake):
    with gateway_command(entry(fake)) as client, connect(client) as connection:
        connection.sendall(head(more="expect: 100-continue\r\n"))
        assert connection.recv(100).startswith(b"HTTP/1.1 100")
        client.process.send_signal(signal.SIGTERM)
        wait_until(lambda: not is_listening(client.base_url.port))
        connection.sendall(BODY)
        assert connection.recv(12) == b"HTTP/1.1 200"


def test_a_slow_reader_is_not_taken_for_one_that_has_stopped(chat_folder):
    with FakeServer("vllm", chat_folder, context=10**7) as fake, gateway_command(entry(fake), send_timeout=1) as client:
        fake.says(fake.encode("-" * 64)[:1] * 2_000_000)
        fake.per_event = 1000
        body = json.dumps({"messages": HELLO, "stream": True}).encode()
        with connect(client) as connection:
            connection.sendall(head(len(body)) + body)
            for _ in range(40):
                assert connection.recv(65_536)
                time.sleep(0.1)
            assert not fake.asked[0].was_abandoned.is_set()


def test_a_users_middleware_sees_every_frame(fake):
    seen = []

    def spy(app):
        async def middleware(scope, receive, send):
            async def note(message):
                seen.append(message.get("body", b""))
                await send(message)

            await app(scope, receive, note)

        return middleware

    fake.pause = 0.01
    with running_gateway(entry(fake), prepare=lambda app: app.add_middleware(spy)) as client:
        seen.clear()
        assert client.post(CHAT, json={"messages": HELLO, "stream": True}).content == b"".join(seen)


def test_under_a_root_path_probes_stay_open_and_errors_keep_their_envelope(fake):
    with running_gateway(entry(fake), uvicorn_options={"root_path": "/llm"}, api_keys=["k"]) as client:
        assert client.get("/health").status_code == 200
        assert client.post("/v1/messages", json={}).json()["type"] == "error"
        assert refusal(client, 401)["code"] == "invalid_api_key"
        client.headers["x-api-key"] = "k"
        assert ask(client).text == "Hi there."


def test_a_users_uvicorn_that_shuts_down_tells_open_streams_so(fake):
    fake.says("word " * 1000)
    fake.pause = 0.1
    with (
        running_gateway(entry(fake)) as client,
        client.stream("POST", CHAT, json={"messages": HELLO, "stream": True}) as response,
    ):
        client.uvicorn.should_exit = True
        assert b'"shutting_down"' in response.read()


@pytest.mark.parametrize("route", [CHAT, "/v1/responses", "/v1/messages"])
def test_a_very_long_whole_reply_in_few_reads_is_served(chat_folder, route):
    """Work that grew with the square of its length would outlast the client's patience many times over."""
    with FakeServer("vllm", chat_folder, context=10**6) as fake, running_gateway(entry(fake)) as client:
        fake.says(fake.encode(" word") * 300_000)
        fake.per_event = 100_000
        assert " word" * 300_000 in client.post(route, json={"messages": HELLO, "input": "Hello"}).text


def test_a_connection_that_never_finishes_its_head_is_closed(fake, monkeypatch):
    monkeypatch.setattr("tokenweir.server.protocol.HEAD_SECONDS", 0.1)
    process = Process(ConfigSource(server={"port": 0}, model=entry(fake)))
    thread = threading.Thread(target=process.run)
    thread.start()
    try:
        with connect(process) as silent, connect(process) as slow:
            slow.sendall(b"GET /health HTTP/1.1\r\n")
            assert (silent.recv(12), slow.recv(12)) == (b"", b"HTTP/1.1 408")
    finally:
        process.server.should_exit = True
        thread.join()


def padded(size):
    return BODY.ljust(size)


def stall_uploads(stack, client, count, size, sent):
    """Uploads of the key `b`, each of which has been taken up and has then sent only its start."""
    connections = [stack.enter_context(connect(client)) for _ in range(count)]
    for connection in connections:
        connection.sendall(head(size, "x-api-key: b\r\nexpect: 100-continue\r\n"))
        assert connection.recv(100).startswith(b"HTTP/1.1 100")
        connection.sendall(padded(size)[:sent])
    for _ in range(3):  # a few turns of the gateway's loop
        client.get("/health")
    return connections


@pytest.mark.parametrize("size", [2**20, 2**21])
def test_one_keys_stalled_uploads_hold_up_its_own_large_bodies_and_no_other_request(fake, size):
    with running_gateway(entry(fake), api_keys=["a", "b"], max_body_bytes=2**21) as client, ExitStack() as stack:
        stalled = stall_uploads(stack, client, 5, size, sent=70_000)
        assert client.post(CHAT, content=padded(size), headers={"x-api-key": "a"}, timeout=10).status_code == 200
        assert client.post(CHAT, content=BODY, headers={"x-api-key": "b"}, timeout=10).status_code == 200
        with pytest.raises(httpx.TimeoutException):
            client.post(CHAT, content=padded(size), headers={"x-api-key": "b"}, timeout=0.5)
        for connection in stalled:
            connection.close()
        assert client.post(CHAT, content=padded(size), headers={"x-api-key": "b"}, timeout=10).status_code == 200


def test_uploads_that_send_nothing_hold_up_nobody(fake):
    with running_gateway(entry(fake), api_keys=["b"], max_body_bytes=2**20) as client, ExitStack() as stack:
        stall_uploads(stack, client, 5, 2**20, sent=0)
        assert client.post(CHAT, content=padded(2**20), headers={"x-api-key": "b"}, timeout=10).status_code == 200


def test_a_body_gives_its_room_back_and_one_in_chunks_has_the_same_limit(fake):
    with running_gateway(entry(fake), max_body_bytes=2**20) as client:
        for _ in range(4):
            assert client.post(CHAT, content=padded(2**20), timeout=10).status_code == 200
            assert client.post(CHAT, content=iter([padded(2**20)]), timeout=10).status_code == 200
        assert client.post(CHAT, content=iter([padded(2**20 + 1)])).status_code == 413


def test_a_key_gets_its_stream_back_when_the_reply_ends(fake):
    with running_gateway(entry(fake), api_keys=[{"name": "ci", "key": "k", "max_streams": 1}]) as client:
        client.headers["x-api-key"] = "k"
        assert [ask(client).text for _ in range(2)] == ["Hi there."] * 2


def test_an_embedding_in_progress_counts_as_a_stream(fake):
    started, released = threading.Event(), threading.Event()

    def embed_slowly(_):
        started.set()
        released.wait(10)
        return {}

    fake.answers["/v1/embeddings"] = embed_slowly
    with running_gateway(entry(fake), max_streams=1) as client, connect(client) as connection:
        connection.sendall(b'POST /v1/embeddings HTTP/1.1\r\nhost: a\r\ncontent-length: 14\r\n\r\n{"input": "a"}')
        assert started.wait(10)
        assert refusal(client, 429)["code"] == "too_many_streams"
        released.set()


def test_a_compressed_body_is_refused_by_its_encoding(client):
    response = client.post(CHAT, content=gzip.compress(BODY), headers={"content-encoding": "gzip"})
    assert response.status_code == 415
    assert response.headers["accept-encoding"] == "identity"
    assert "Content-Encoding: gzip" in response.json()["error"]["message"]
    assert client.post(CHAT, content=BODY, headers={"content-encoding": "identity"}).status_code == 200


@on_the_command
@pytest.mark.parametrize("hosts", [b"", b"host: a\r\nhost: b\r\n"])
def test_http_1_1_needs_one_host(client, hosts):
    with connect(client) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\n%b\r\n" % hosts)
        answer = connection.makefile("rb").read()
    assert answer.startswith(b"HTTP/1.1 400")
    assert b"one Host header" in answer


@on_the_command
@pytest.mark.parametrize("stream", [True, False])
def test_an_http_1_0_client_gets_no_chunks(fake, client, stream):
    fake.pause = 0.01
    body = json.dumps({"messages": HELLO, "stream": stream}).encode()
    with connect(client) as connection:
        connection.sendall(b"POST %b HTTP/1.0\r\ncontent-length: %d\r\n\r\n%b" % (CHAT.encode(), len(body), body))
        headers, _, content = connection.makefile("rb").read().partition(b"\r\n\r\n")
    assert b"transfer-encoding" not in headers
    if stream:
        assert b"\r\n" not in content
        assert fold_stream(content)[0].text == "Hi there."
    else:
        assert json.loads(content)["choices"][0]["message"]["content"] == "Hi there."


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_with_a_request_queued_puts_no_error_in_the_log(fake, stream):
    fake.faults = [Fault("stall", 1)]
    body = json.dumps({"messages": HELLO, "stream": stream}).encode()
    with gateway_command(entry(fake)) as client:
        with connect(client) as connection:
            connection.sendall((head(len(body)) + body) * 2)
            wait_until(lambda: fake.asked)
        assert fake.asked[0].was_abandoned.wait(10)
        wait_until(lambda: client.metric("requests_total"))
        assert "ERROR" not in client.output()
    assert len(fake.asked) == 1
