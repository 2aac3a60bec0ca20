import pytest

from tests.support.chat_model import HELLO
from tests.support.fake_server import FakeServer
from tests.support.gateway import entry, running_gateway, wait_until

DATA_ROUTES = [("GET", "/inspector/status"), ("POST", "/inspector/chat"), ("POST", "/inspector/paste")]
BODY = {"messages": HELLO, "output": "Hi"}


def statuses(client, **headers):
    return [client.request(method, path, json=BODY, headers=headers).status_code for method, path in DATA_ROUTES]


def test_the_page_comes_under_a_strict_policy(client):
    page = client.get("/")
    assert page.headers["content-type"] == "text/html; charset=utf-8"
    policy = page.headers["content-security-policy"]
    assert policy.startswith("default-src 'none';") and "unsafe" not in policy


def test_the_inspector_is_no_part_of_the_openapi_document(client):
    document = client.get("/openapi.json")
    assert "/" not in document.json()["paths"] and "inspect" not in document.text.lower()


def test_with_a_key_the_page_loads_and_its_data_needs_the_key(fake):
    with running_gateway(entry(fake), api_keys=["sesame"]) as client:
        assert [client.get(path).status_code for path in ("/", "/inspector/static/main.js")] == [200, 200]
        assert statuses(client) == [401, 401, 401]
        assert statuses(client, authorization="Bearer sesame") == [200, 200, 200]


def test_a_setting_turns_it_all_off(fake):
    with running_gateway(entry(fake), inspector=False) as client:
        assert [client.get(path).status_code for path in ("/", "/inspector/static/main.js")] == [404, 404]
        assert statuses(client) == [404, 404, 404]


def test_status_tells_the_format_the_self_check_and_each_replicas_health(fake, chat_folder):
    with FakeServer("vllm", chat_folder) as other, running_gateway(entry(fake, other), health_interval=0.02) as client:

        def model():
            return client.get("/inspector/status").json()["models"][0]

        format = model()["format"]
        assert (format["name"], format["is_fully_served"]) == ("hermes", True)
        assert {probe["problem"] for probe in format["probes"]} == {None}
        other.is_healthy = False
        expected = {fake.url: "healthy", other.url: "down"}
        wait_until(lambda: {replica["label"]: replica["health"] for replica in model()["replicas"]} == expected)


def test_neither_status_nor_paste_wakes_a_dormant_model(chat_folder):
    router = FakeServer("llamacpp", chat_folder)
    router.cards[0]["status"] = {"value": "unloaded"}
    with router, running_gateway(entry(router)) as client:
        refusal = client.post("/inspector/paste", json=BODY)
        assert refusal.status_code == 503 and "is dormant" in refusal.text
        (model,) = client.get("/inspector/status").json()["models"]
        assert (model["format"], model["replicas"]) == (None, [{"label": router.url, "health": "dormant"}])


@pytest.mark.parametrize(
    ("route", "fields", "status", "words"),
    [
        ("chat", {"n": 2}, 400, "`n`"),
        ("chat", {"last_turn": {"ids": "some"}}, 400, "last_turn"),
        ("paste", {"is_ids": True}, 400, "not a list of ids"),
        ("paste", {"model": "other"}, 404, "does not exist"),
        ("paste", {"output": "a" * 500_001}, 413, "tokenweir parse"),
    ],
)
def test_a_mistake_is_explained(client, route, fields, status, words):
    response = client.post(f"/inspector/{route}", json=BODY | fields)
    assert response.status_code == status and words in response.json()["error"]["message"]
