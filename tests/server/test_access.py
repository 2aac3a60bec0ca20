"""Who gets in: web pages, named keys, and the network where an upstream has a key."""

import pytest

from tests.support.chat import CHAT, refusal
from tests.support.chat_model import HELLO
from tests.support.gateway import entry, running_gateway
from tokenweir.config_source import ConfigSource
from tokenweir.errors import SetupError
from tokenweir.server.process import Process


@pytest.mark.parametrize(
    ("origin", "host"),
    [
        ("https://page.test", "127.0.0.1:8400"),
        ("HTTPS://page.test", "127.0.0.1:8400"),
        ("http://page.test:8400", "page.test:8400"),
        ("http://localhost.page.test:8400", "localhost.page.test:8400"),
        ("http://localhost:3000", "localhost:8400"),
        ("http://192.0.2.1:8400", "127.0.0.1:8400"),
        ("http://[", "["),
        ("null", "127.0.0.1:8400"),
    ],
)
def test_with_no_keys_a_foreign_page_is_refused(fake, client, origin, host):
    response = client.post(CHAT, json={"messages": HELLO}, headers={"origin": origin, "host": host})
    assert response.status_code == 403
    assert response.json()["error"]["code"] == "origin_not_allowed"
    assert not fake.asked


@pytest.mark.parametrize(
    "headers",
    [
        {"host": "gateway.test"},
        {"origin": "http://localhost:8400", "host": "localhost:8400"},
        {"origin": "http://192.0.2.1:8400", "host": "192.0.2.1:8400"},
        {"origin": "http://[::1]:8400", "host": "[::1]:8400"},
        {"origin": "vscode-webview://abc", "host": "gateway.test"},
        {"origin": "tauri://localhost"},
    ],
)
def test_programs_desktop_apps_and_the_gateways_own_page_are_served(client, headers):
    assert client.post(CHAT, json={"messages": HELLO}, headers=headers).status_code == 200


@pytest.mark.parametrize("route", ["/", "/inspector/status"])
def test_the_inspector_needs_a_host_that_cannot_be_rebound(client, route):
    assert client.get(route, headers={"host": "localhost:8400"}).status_code == 200
    assert client.get(route, headers={"host": "page.test:8400"}).json()["error"]["code"] == "host_not_allowed"


def test_a_listed_origin_is_served_and_so_is_the_inspector_under_its_name(fake):
    with running_gateway(entry(fake), cors_origins=["https://App.test/"]) as client:
        listed = client.get("/v1/models", headers={"origin": "https://app.test"})
        assert listed.status_code == 200
        assert listed.headers["access-control-allow-origin"] == "https://app.test"
        assert client.get("/v1/models", headers={"origin": "http://app.test"}).status_code == 403
        assert client.get("/inspector/status", headers={"host": "app.test"}).status_code == 200
        assert client.get("/inspector/status", headers={"host": "other.test"}).status_code == 403


def test_a_star_lists_every_origin_but_null(fake):
    with running_gateway(entry(fake), cors_origins=["*"]) as client:
        assert client.get("/v1/models", headers={"origin": "https://page.test"}).status_code == 200
        assert client.get("/v1/models", headers={"origin": "null"}).status_code == 403


def test_a_key_is_served_from_any_page_and_under_any_name(fake):
    headers = {"x-api-key": "k", "origin": "https://gateway.test", "host": "gateway.test"}
    with running_gateway(entry(fake), api_keys=["k"]) as client:
        assert client.get("/inspector/status", headers=headers).status_code == 200


def test_a_named_key_reads_the_metrics_only_if_it_is_meant_to(fake):
    keys = [
        "plain",
        {"name": "team", "key": "team"},
        {"name": "scraper", "key": "scraper", "only_metrics": True},
        {"name": "ops", "key": "ops", "operator": True},
    ]
    expected = {"plain": 200, "team": 403, "scraper": 200, "ops": 200}
    with running_gateway(entry(fake), api_keys=keys) as client:
        assert {key: client.get("/metrics", headers={"x-api-key": key}).status_code for key in expected} == expected


@pytest.mark.parametrize("route", ["/v1/embeddings", "/v1/rerank"])
def test_a_keys_list_of_models_binds_embeddings_and_reranking(fake, route):
    keys = [{"name": "ci", "key": "k", "models": ["small"]}]
    with running_gateway(entry(fake, name="small"), entry(fake, name="large"), api_keys=keys) as client:
        client.headers["x-api-key"] = "k"
        error = refusal(client, 403, route=route, model="large", input="Hi", query="a", documents=["b"])
    assert error["code"] == "model_not_allowed"


def test_keys_with_one_name_share_what_is_stored(fake):
    keys = [{"name": "ci", "key": "old"}, {"name": "ci", "key": "new"}, {"name": "other", "key": "other"}]
    with running_gateway(entry(fake), api_keys=keys) as client:
        made = client.post("/v1/responses", json={"input": "Hello"}, headers={"x-api-key": "old"}).json()
        assert client.get(f"/v1/responses/{made['id']}", headers={"x-api-key": "new"}).status_code == 200
        assert client.get(f"/v1/responses/{made['id']}", headers={"x-api-key": "other"}).status_code == 404


def test_one_key_under_two_names_stops_the_start(fake):
    keys = [{"name": "ci", "key": "k"}, {"name": "ops", "key": "k", "operator": True}]
    with pytest.raises(SetupError, match="also given under another name"), running_gateway(entry(fake), api_keys=keys):
        pass


def test_a_key_file_with_a_variable_in_it_stops_the_start(fake, tmp_path):
    (file := tmp_path / "keys").write_text("${GATEWAY_KEY}\n")
    with pytest.raises(SetupError, match="GATEWAY_KEY"), running_gateway(entry(fake), api_key_file=file):
        pass


@pytest.fixture
def start(monkeypatch):
    """Makes a process that only believes that it listens on `host`."""

    def start(upstream, host, **settings):
        class Listener:
            getsockname = staticmethod(lambda: (host, 8400))
            close = staticmethod(lambda: None)

        monkeypatch.setattr("socket.create_server", lambda *_, **__: Listener)
        return Process(ConfigSource(server={"host": host, **settings}, model={"upstreams": [upstream]}))

    return start


@pytest.mark.parametrize("upstream", [{"url": "127.0.0.1:1", "api_key": "k"}, {"url": "http://me:k@127.0.0.1:1"}])
def test_an_upstreams_key_is_not_lent_to_the_network(start, upstream):
    with pytest.raises(SetupError, match=r"`api_keys`.*`lend_upstream_keys`"):
        start(upstream, "0.0.0.0")


@pytest.mark.parametrize(
    "settings",
    [{"host": "127.0.0.1"}, {"host": "0.0.0.0", "api_keys": ["own"]}, {"host": "0.0.0.0", "lend_upstream_keys": True}],
)
def test_an_upstreams_key_may_be_used_on_loopback_behind_a_key_or_on_purpose(start, settings):
    assert start({"url": "127.0.0.1:1", "api_key": "k"}, **settings).url == "http://127.0.0.1:8400"
