"""What a request holds and nobody acts on is named in a header, in the log line and in a metric."""

import logging

import pytest

from tests.support.chat import CHAT
from tests.support.chat_model import HELLO

HEADER = "x-tokenweir-ignored"


def ignored(client, route=CHAT, **fields):
    response = client.post(route, json={"messages": HELLO, **fields})
    assert response.status_code == 200, response.text
    return response.headers.get(HEADER)


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("route", [CHAT, "/v1/messages"])
def test_a_misspelt_field_is_named(client, route, stream):
    assert ignored(client, route, stream=stream, temprature=0.5) == "temprature"
    assert ignored(client, route, stream=stream, temperature=0.5, metadata={"user_id": "a"}) is None


def test_it_is_logged_and_counted(client, caplog):
    before = client.metric("ignored_fields_total", model="fake")
    with caplog.at_level(logging.INFO, "tokenweir"):
        ignored(client, temprature=0.5, colour="red")
    assert caplog.records[-1].fields["ignored"] == "temprature,colour"
    assert client.metric("ignored_fields_total", model="fake") - before == 2


@pytest.mark.parametrize(("kind", "header"), [("vllm", "dry_multiplier"), ("llamacpp", None)])
def test_a_sampler_that_the_server_lacks_is_named(client, header):
    assert ignored(client, dry_multiplier=0.8) == header


def test_a_request_that_is_refused_before_it_is_sent_still_names_it(client):
    response = client.post(CHAT, json={"messages": HELLO, "tool_choice": "required", "tool": "search"})
    assert response.status_code == 400
    assert response.headers[HEADER] == "tool"


def test_a_clients_text_stays_text(client):
    assert ignored(client, **{"a\r\nset-cookie: b, é": 1}) == "a%0D%0Aset-cookie%3A%20b%2C%20%C3%A9"


def test_the_header_is_bounded(client):
    header = ignored(client, **{f"{number}{'é' * 500}": 1 for number in range(1000)})
    assert len(header) < 2000
    assert header.endswith(", +980")


def test_embeddings_and_counting_report_too(fake, client):
    fake.answers["/v1/embeddings"] = lambda body: {"data": []}
    assert client.post("/v1/embeddings", json={"input": "a", "dimension": 8}).headers[HEADER] == "dimension"
    assert ignored(client, "/tokenize", tool=[1]) == "tool"
