"""Reading the settings again: what takes effect, what is refused, and that a key can always be taken away."""

import json
import signal
import threading

import pytest

from tests.support.chat import ask, refusal
from tests.support.gateway import entry, gateway_command, running_gateway, wait_until
from tokenweir.routing import loading


@pytest.fixture(autouse=True)
def _quick_looks(monkeypatch):
    monkeypatch.setattr("tokenweir.server.gateway.LOOK_SECONDS", 0.05)


def config(*models, **settings):
    return json.dumps({"models": models, "server": settings}, default=str)


def status_with(client, key):
    return client.get("/v1/models", headers={"x-api-key": key}).status_code


def wait_for_revocation(client, key):
    wait_until(lambda: status_with(client, key) == 401, 10)


def wait_for_reload(client, outcome):
    wait_until(lambda: client.metric("reloads_total", outcome=outcome), 10)


@pytest.mark.parametrize("mistake", ["no such tokenizer", "unknown setting", "not YAML", "no config"])
def test_a_key_leaves_its_file_whatever_is_wrong_with_the_config(fake, tmp_path, mistake):
    (keys := tmp_path / "keys").write_text("stays\nleaked\n")
    texts = {
        "no such tokenizer": config(entry(fake), entry(fake, tokenizer=tmp_path / "typo"), api_key_file=keys),
        "unknown setting": config(entry(fake), api_key_file=keys, max_stream=1),
        "not YAML": config(entry(fake), api_key_file=keys)[:-1],
    }
    with running_gateway(entry(fake), api_key_file=keys) as client:
        client.headers["x-api-key"] = "stays"
        if mistake in texts:
            client.config_file.write_text(texts[mistake])
        else:
            client.config_file.unlink()
        wait_for_reload(client, "failed")
        assert status_with(client, "leaked") == 200
        keys.write_text("stays\n")
        wait_for_revocation(client, "leaked")
        assert ask(client).text == "Hi there."


@pytest.mark.parametrize(
    "text",
    [
        "server: {api_keys: [stays, '${OTHER}']}\nmodels: [{name: a}]",
        "server: {api_kyes: [stays, '${OTHER}'], port: '${NOT_SET_ANYWHERE}'}",
        "server:\n  api_keys:\n    - stays\n    # - leaked\n\t- ${OTHER}\n",
        "server: {api_keys: [stays, '${OTHER}', leaked-2]\nmodels: [{upstreams: [{url: a, api_key: leaked}]}]",
    ],
)
def test_a_key_leaves_a_config_that_does_not_load(fake, tmp_path, monkeypatch, text):
    monkeypatch.setenv("OTHER", "from-variable")
    (file := tmp_path / "team").write_text("from-file")
    keys = ["stays", "${OTHER}", "leaked", {"name": "a", "key": "named"}, {"name": "b", "key_file": file}]
    expected = {"stays": 200, "from-variable": 200, "named": 401, "from-file": 401, "": 401}
    with running_gateway(entry(fake), api_keys=keys) as client:
        client.config_file.write_text(text)
        wait_for_revocation(client, "leaked")
        assert {key: status_with(client, key) for key in expected} == expected


def test_keys_from_the_environment_outlast_a_config_that_does_not_load(fake, monkeypatch):
    monkeypatch.setenv("TOKENWEIR_API_KEYS", "stays")
    with running_gateway(entry(fake)) as client:
        client.headers["x-api-key"] = "stays"
        client.config_file.write_text("{")
        wait_for_reload(client, "failed")
        assert status_with(client, "stays") == 200


def test_keys_change_while_a_model_is_still_loading(fake, chat_folder, monkeypatch):
    started, released = threading.Event(), threading.Event()
    load_files = loading.load_files

    def load_slowly(*arguments, **options):
        started.set()
        released.wait(30)
        return load_files(*arguments, **options)

    models = entry(fake), entry(fake, name="slow", tokenizer=chat_folder, chat_template_kwargs={"a": 1})
    with running_gateway(entry(fake), api_keys=["first", "second"]) as client:
        monkeypatch.setattr(loading, "load_files", load_slowly)
        client.config_file.write_text(config(*models, api_keys=["second"]))
        assert started.wait(10)
        assert status_with(client, "first") == 401
        client.config_file.write_text(config(*models, api_keys=["third"]))
        wait_for_revocation(client, "second")
        released.set()
        client.headers["x-api-key"] = "third"
        wait_for_reload(client, "applied")
        assert status_with(client, "second") == 401


@pytest.mark.parametrize("way", ["emptied", "deleted", "left out of the config"])
def test_the_last_key_can_be_taken_away_and_that_lets_nobody_in(fake, tmp_path, way):
    (keys := tmp_path / "keys").write_text("leaked")
    with running_gateway(entry(fake), api_key_file=keys) as client:
        if way == "emptied":
            keys.write_text("")
        elif way == "deleted":
            keys.unlink()
        else:
            client.config_file.write_text(config(entry(fake)))
        wait_for_revocation(client, "leaked")
        assert client.get("/v1/models").status_code == 401
        client.config_file.write_text(config(entry(fake), api_key_file=keys))
        keys.write_text("new")
        wait_until(lambda: status_with(client, "new") == 200, 10)


def test_a_mistake_among_the_keys_does_not_keep_one_that_was_taken_away(fake, tmp_path):
    with running_gateway(entry(fake), api_keys=["leaked", {"name": "ci", "key": "ci"}]) as client:
        keys = [{"name": "ops", "key": "ci", "operator": True}, {"name": "ci", "key": "ci"}]
        client.config_file.write_text(config(entry(fake), api_keys=keys, api_key_file=tmp_path / "absent"))
        wait_for_revocation(client, "leaked")
        assert status_with(client, "ci") == 200
        assert client.get("/metrics", headers={"x-api-key": "ci"}).status_code == 403


def test_reloaded_limits_are_applied(fake):
    with running_gateway(entry(fake)) as client:
        client.config_file.write_text(config(entry(fake), max_streams=1, max_body_bytes=200))
        wait_for_reload(client, "applied")
        assert refusal(client, 400, n=2)["param"] == "n"
        assert refusal(client, 413, user="a" * 200)["code"] == "request_too_large"


def test_a_reload_with_a_model_that_cannot_load_changes_nothing(fake, tmp_path):
    with running_gateway(entry(fake, name="old")) as client:
        client.config_file.write_text(config(entry(fake, name="new", tokenizer=tmp_path / "typo"), max_body_bytes=1))
        wait_for_reload(client, "failed")
        assert [model["id"] for model in client.get("/v1/models").json()["data"]] == ["old"]
        assert ask(client).text == "Hi there."


def test_a_config_that_has_lost_its_models_is_refused(fake, caplog, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with running_gateway(entry(fake)) as client:
        client.config_file.write_text("server: {max_streams: 5}")
        wait_for_reload(client, "failed")
        assert "has no `models` any more" in caplog.text
        assert ask(client).text == "Hi there."


def test_sighup_reloads_though_no_file_has_changed(fake):
    with gateway_command(entry(fake)) as client:
        client.process.send_signal(signal.SIGHUP)
        wait_for_reload(client, "applied")


def test_a_reload_does_not_begin_to_lend_an_upstreams_key(fake, caplog):
    with running_gateway(entry(fake), prepare=lambda app: app.state.gateway.open_to_network()) as client:
        client.config_file.write_text(config({"upstreams": [{"url": fake.url, "api_key": "theirs"}]}))
        wait_for_reload(client, "failed")
        assert "`lend_upstream_keys`" in caplog.text
        ask(client)
    assert fake.asked[0].headers["authorization"] is None
