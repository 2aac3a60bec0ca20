"""How each store shares its room between keys, and what a real Valkey needs of its client."""

import asyncio
import socket
from contextlib import ExitStack

import pytest
import trustme
import valkey

from tests.support.chat_model import thought
from tests.support.gateway import entry, running_gateway
from tests.support.valkey import PASSWORD, valkey_server
from tokenweir.config import ServerConfig
from tokenweir.errors import SetupError
from tokenweir.memory.opening import open_store
from tokenweir.memory.stores import StoreError

ROOM = 8_000_000


@pytest.fixture(params=["memory", "file", "valkey"])
def place(request, tmp_path):
    with ExitStack() as stack:
        if request.param == "valkey":
            options = ["--maxmemory", ROOM, "--maxmemory-policy", "allkeys-lru"]
            yield stack.enter_context(valkey_server(options=options)).url
        elif request.param == "file":
            yield str(tmp_path / "store.db")
        else:
            yield "memory"


def with_store(place, use):
    async def run():
        store = open_store(ServerConfig(store=place, store_max_bytes=ROOM, store_timeout=10))
        try:
            return await use(store)
        finally:
            await store.close()

    return asyncio.run(run())


async def fill(store, owner, count):
    for number in range(count):
        await store.put({b"%s%d" % (owner, number): bytes(100_000)}, owner=owner)


def test_whoever_holds_most_loses_what_is_longest_unused(place):
    async def use(store):
        await fill(store, b"quiet", 10)
        await store.put({b"in use": b"kept"}, owner=b"busy")
        for _ in range(2):
            await fill(store, b"busy", 30)
            await store.get([b"in use"])
        for number in range(30, 200):
            await store.put({b"busy%d" % number: bytes(100_000)}, owner=b"busy")
            assert await store.get([b"in use"]) == [b"kept"]
        assert all(await store.get([b"quiet%d" % number for number in range(10)]))
        assert await store.get([b"busy0"]) == [None]
        assert all(await store.get([b"busy180", b"busy199"]))
        await fill(store, b"late", 15)
        assert all(await store.get([b"late0", b"quiet0"]))

    with_store(place, use)


def test_an_entry_beyond_its_share_is_refused_and_costs_nobody_anything(place):
    async def use(store):
        await fill(store, b"quiet", 25)
        await fill(store, b"busy", 1)
        with pytest.raises(StoreError):
            await store.put({b"huge": bytes(5_590_000)}, owner=b"busy")
        assert all(await store.get([b"quiet0", b"busy0"]))

    with_store(place, use)


def test_what_was_deleted_no_longer_counts(place):
    async def use(store):
        await fill(store, b"tidy", 50)
        assert await store.delete(*[b"tidy%d" % number for number in range(1, 50)], owner=b"tidy")
        await fill(store, b"busy", 100)
        assert all(await store.get([b"tidy0"]))

    with_store(place, use)


def test_one_keys_traffic_leaves_anothers_responses_and_turns(fake):
    with running_gateway(entry(fake), api_keys=["a", "b"], store_max_bytes=40_000) as client:

        def create(key, said):
            return client.post("/v1/responses", json={"input": said}, headers={"x-api-key": key}).json()

        fake.says(thought("Mine.") + "Yes.")
        own = create("a", "Hello")
        fake.says(thought("long " * 300) + "No.")
        fake.per_event = 400
        for number in range(12):
            assert create("b", f"Question {number}")["store"]
        assert client.get(f"/v1/responses/{own['id']}", headers={"x-api-key": "a"}).status_code == 200
        said = [("user", "Hello"), ("assistant", "Yes."), ("user", "Why?")]
        create("a", [{"role": role, "content": text} for role, text in said])
        assert "Mine." in fake.last_prompt


@pytest.mark.parametrize("scheme", ["valkeys", "rediss"])
@pytest.mark.parametrize("name", ["127.0.0.1", "other.example"])
def test_a_certificate_has_to_be_for_the_host(tmp_path, caplog, scheme, name):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    own = tmp_path / "own.pem"
    authority.issue_cert(name).private_key_and_cert_chain_pem.write_to_path(own)
    with valkey_server(options=["--tls-cert-file", own, "--tls-key-file", own], tls=True) as server:
        url = server.url.replace("valkeys", scheme) + f"?ssl_ca_certs={tmp_path / 'ca.pem'}"
        if name == "127.0.0.1":
            assert with_store(url, lambda store: store.put({b"a": b"b"})) == [None]
            assert not caplog.text
            return
        with pytest.raises(StoreError):
            with_store(url, lambda store: store.put({b"a": b"b"}))
        assert "could not be checked" in caplog.text
        assert "mismatch" in caplog.text
        assert with_store(url + "&ssl_check_hostname=false", lambda store: store.get([b"a"])) == [None]


@pytest.mark.parametrize("options", [[], ["--maxmemory", ROOM]])
def test_after_a_failover_the_address_is_followed(options):
    """The old primary keeps its connections as a replica, and another server takes over its port."""
    with valkey_server(options=options) as old, valkey.Valkey.from_url(old.url) as admin, ExitStack() as stack:

        async def use(store):
            await asyncio.gather(*[store.put({b"%d" % number: b"old"}) for number in range(5)])
            with socket.create_server(("127.0.0.1", 0)) as placeholder:
                spare_port = placeholder.getsockname()[1]
            admin.config_set("port", spare_port)
            stack.enter_context(valkey_server(old.port, options))
            admin.replicaof("127.0.0.1", old.port)
            await asyncio.gather(*[store.put({b"%d" % number: b"new"}) for number in range(5)])
            assert await store.get([b"0", b"4"]) == [b"new", b"new"]

        with_store(old.url, use)


def test_a_cluster_stops_the_start():
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        bus_port = placeholder.getsockname()[1]
    options = ["--cluster-enabled", "yes", "--cluster-port", bus_port]
    with valkey_server(options=options) as node, pytest.raises(SetupError, match="cluster"):
        open_store(ServerConfig(store=node.url, store_timeout=10))


def test_a_mistyped_url_stops_the_start():
    mistakes = {
        "?socket_timout=1": "socket_timout",
        "?socket_timeout=soon": "not a valid URL",
        "?ssl_ca_certs=ca.pem": "valkeys://",
        "?ssl": "`ssl`",
        "o": "not a valid URL",
    }
    with valkey_server() as server:
        for ending, message in mistakes.items():
            with pytest.raises(SetupError, match=message) as raised:
                open_store(ServerConfig(store=server.url + ending))
            assert PASSWORD not in str(raised.value)


def test_a_script_runs_on_our_keys_and_fails_like_any_call():
    async def use(store):
        assert await store.run_script("return redis.call('INCRBY', KEYS[1], ARGV[1])", [b"count"], [3]) == 3
        assert await store.get([b"count"]) == [b"3"]
        with pytest.raises(StoreError):
            await store.run_script("return redis.call('NONSENSE')", [], [])

    with valkey_server() as server:
        with_store(server.url, use)
