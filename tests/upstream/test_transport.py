import asyncio
import random
import re
import ssl
from contextlib import asynccontextmanager

import httpx
import pytest
import trustme
import uvloop

from tests.support.chat import ask
from tests.support.fake_server import FakeServer
from tests.support.gateway import running_gateway
from tokenweir.upstream.transport import Transport

SIZED = b"HTTP/1.1 200 OK\r\ncontent-length: 5\r\n\r\nhello"
CHUNKED = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n2\r\nhe\r\n3;note\r\nllo\r\n0\r\n\r\n"
CLOSE, HANG = object(), object()


def make_client(connect_timeout):
    return httpx.AsyncClient(transport=Transport(), timeout=httpx.Timeout(None, connect=connect_timeout))


@asynccontextmanager
async def client_of(*answers):
    """The server answers each request with the next list of writes. The client has its `connections` count."""
    pending = list(answers)

    async def serve(reader, writer):
        client.connections += 1
        while await reader.read(4096):
            for write in pending.pop(0):
                if write is CLOSE or (write is HANG and not await reader.read()):
                    return writer.close()
                writer.write(write)
                await asyncio.sleep(0.001)
        return writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1") as server, make_client(5) as client:
        client.base_url, client.connections = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", 0
        client.headers["host"] = "test"
        yield client


def get(*answers, times=1, **options):
    async def run():
        async with client_of(*answers) as client:
            return [(await client.get("/", **options)).text for _ in range(times)], client.connections

    return asyncio.run(run())


@pytest.mark.parametrize(
    "writes",
    [
        [SIZED],
        [CHUNKED],
        [bytes([byte]) for byte in CHUNKED],
        [b"HTTP/1.1 100 Continue\r\n\r\n", SIZED],
        [b"HTTP/1.0 200 OK\r\n\r\nhel", b"lo", CLOSE],
    ],
)
def test_every_framing_of_a_body_is_read(writes):
    assert get(writes)[0] == ["hello"]


@pytest.mark.parametrize("seed", range(30))
def test_chunks_are_read_wherever_they_are_cut_and_whatever_they_hold(seed):
    dice = random.Random(seed)
    event = b"data: {}\n\n"
    like_chunks = [event + b"\r\n", b"a\r\n" + event + b"\r\n", b"0\r\n\r\n"]
    chunks = [b"".join(dice.choices([event, *like_chunks], [3, 1, 1, 1], k=dice.choice([1, 1, 3]))) for _ in range(20)]
    writes = [b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n"]
    for chunk in chunks:
        framed = dice.choice([b"%x", b"%X", b"0%x"]) % len(chunk) + b"\r\n" + chunk + b"\r\n"
        writes += dice.choice([[framed], [framed], re.split(rb"(?<=\n\n\r\n)", framed), [framed[:1], framed[1:]]])
    assert get([*writes, b"0\r\n\r\n"]) == ([b"".join(chunks).decode()], 1)


def test_a_body_larger_than_the_buffer_arrives_whole():
    assert get([b"HTTP/1.1 200 OK\r\ncontent-length: 3000000\r\n\r\n" + b"x" * 3_000_000])[0] == ["x" * 3_000_000]


def test_a_connection_is_used_again_unless_asked_not_to():
    assert get([SIZED], [CHUNKED], times=2) == (["hello"] * 2, 1)
    assert get([SIZED], [SIZED], times=2, headers={"Connection": "close"}) == (["hello"] * 2, 2)


def test_a_connection_that_has_been_idle_for_long_is_not_used_again(monkeypatch):
    monkeypatch.setattr("tokenweir.upstream.transport.IDLE_SECONDS", 0.01)

    async def run():
        async with client_of([SIZED], [SIZED], [SIZED]) as client:
            for _ in range(3):
                await client.get("/")
                await asyncio.sleep(0.05)
            return client.connections

    assert asyncio.run(run()) == 3


def test_a_connection_that_the_server_closes_when_it_is_reused_is_replaced():
    assert get([SIZED], [CLOSE], [SIZED], times=2) == (["hello"] * 2, 2)


def test_a_dropped_request_is_resent_only_once_however_many_connections_are_idle():
    async def run():
        async with client_of(*[[SIZED]] * 3, [CLOSE], [CLOSE], [SIZED]) as client:
            unread = [await client.send(client.build_request("GET", "/"), stream=True) for _ in range(3)]
            for response in unread:
                await response.aread()
            assert client.connections == 3
            with pytest.raises(httpx.ReadError):
                await client.get("/")
            assert client.connections == 4

    asyncio.run(run())


@pytest.mark.parametrize("writes", [[SIZED[:-1], CLOSE], [CHUNKED[:-5], CLOSE], [CLOSE], [b"SSH-2.0\r\n", HANG]])
def test_a_cut_or_foreign_answer_is_an_error(writes):
    with pytest.raises(httpx.ReadError):
        get(writes)


def test_a_server_that_closes_every_connection_at_once_is_only_unreachable():
    async def run():
        async with await asyncio.start_server(lambda _, writer: writer.close(), "127.0.0.1") as server:
            for _ in range(20):
                with pytest.raises(httpx.TransportError):
                    await make_client(5).get(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}")

    uvloop.run(run())


def test_a_cancellation_is_never_lost_whenever_it_comes():
    async def run():
        async def answer(reader, writer):
            while await reader.read(4096):
                writer.write(SIZED)
            writer.close()

        async with await asyncio.start_server(answer, "127.0.0.1") as server, make_client(5) as client:
            url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
            for turns in range(30):
                asking = asyncio.create_task(client.get(url, timeout=5))
                for _ in range(turns):
                    await asyncio.sleep(0)
                was_running = asking.cancel()
                await asyncio.wait([asking])
                assert asking.cancelled() == was_running

    asyncio.run(run())


@pytest.mark.parametrize("writes", [[HANG], [SIZED[:-1], HANG]])
def test_a_silent_server_times_out(writes):
    with pytest.raises(httpx.ReadTimeout):
        get(writes, timeout=httpx.Timeout(5, read=0.05))


@pytest.mark.parametrize(("certified", "is_trusted"), [("127.0.0.1", True), ("other.test", False)])
def test_an_https_upstream_needs_a_certificate_for_its_name(chat_folder, tmp_path, monkeypatch, certified, is_trusted):
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert(certified).configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    with (
        FakeServer("vllm", chat_folder, tls=tls) as fake,
        running_gateway({"upstreams": [{"url": fake.url}]}) as client,
    ):
        assert client.get("/ready").is_success == is_trusted
        if is_trusted:
            assert ask(client).text == "Hi there."
