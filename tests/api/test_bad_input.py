"""Sloppy requests work, and bad ones are told why."""

import json
import tracemalloc

import pytest

from tests.support.chat import CHAT, ask, refusal
from tests.support.chat_model import HELLO, tool
from tests.support.fake_server import FakeServer, on_every_kind
from tests.support.gateway import entry, running_gateway
from tokenweir.api.chat.request import ChatRequest
from tokenweir.api.completions import CompletionRequest
from tokenweir.api.embeddings import EmbeddingRequest
from tokenweir.api.wire import validate
from tokenweir.errors import RequestError

BODY = json.dumps({"messages": HELLO}).encode()


@pytest.mark.parametrize("body", [BODY, b"\xef\xbb\xbf" + BODY + b"\r\n"])
def test_no_content_type_and_a_byte_order_mark_are_fine(client, body):
    response = client.post(CHAT, content=body, headers={"content-type": "application/x-www-form-urlencoded"})
    assert response.json()["choices"][0]["message"]["content"] == "Hi there."


def test_null_is_absent_and_unknown_keys_are_ignored_at_every_depth(fake, client):
    message = {"role": "user", "content": "Hello", "name": None, "tool_calls": None, "audio": None, "new": 1}
    nulls = dict.fromkeys(["model", "stop", "tools", "n", "max_tokens", "stream_options", "tool_choice", "audio"])
    assert ask(client, [message], **nulls, user="u", store=True, modalities=["text"], use_beam_search=False) == ask(
        client
    )
    assert fake.asked[0].prompt == fake.asked[1].prompt


def test_a_lone_surrogate_is_replaced(fake, client):
    body = rb'{"messages": [{"role": "user", "content": "\ud83e\udd9c \ud83e \\ud83e"}], "stop": "\udc00"}'
    assert client.post(CHAT, content=body).status_code == 200
    assert "🦜 \ufffd \\ud83e" in fake.vocabulary.spell(fake.asked[0].prompt)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not valid JSON"),
        (b"{'messages': []}", "not valid JSON"),
        (b"[]", "must be a JSON object"),
        (b'{"messages": "\xe9"}', "Invalid UTF-8"),
        (b'{"a":' * 200 + b"1" + b"}" * 200, "128 levels"),
        (b"[" * 200_000, "128 levels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unreadable_body_is_told_why(client, body, cause):
    response = client.post(CHAT, content=body)
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "robot"}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": 7}]}, "messages[0].content"),
        ({"messages": [{"role": "user", "content": [{"text": 7}]}]}, "messages[0].content[0].text"),
        ({"messages": [{"role": "user", "content": {"type": "text", "text": 7}}]}, "messages[0].content[0].text"),
        ({"temperature": -1}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"n": 129}, "n"),
        ({"stop": ["a"] * 65}, "stop"),
        ({"stop": "a" * 1001}, "stop[0]"),
        ({"logit_bias": {"999999": 1}}, "logit_bias"),
        ({"tools": [{"type": "web_search"}]}, "tools[0]"),
        ({"tool_choice": "sometimes"}, "tool_choice"),
        ({"modalities": ["audio"]}, "modalities[0]"),
        ({"web_search_options": {}}, "web_search_options"),
        ({"documents": [{"text": "a"}]}, "documents"),
        ({"guided_json": "[" * 100_000}, None),
        ({"guided_json": "{oops"}, "guided_json"),
        ({"chat_template": "{{ 1 }}"}, "chat_template"),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs.messages"),
    ],
)
def test_a_bad_field_is_named(client, fields, param):
    assert refusal(client, **fields)["param"] == param


@on_every_kind
@pytest.mark.parametrize(
    ("field", "value", "honoured_by"),
    [
        ("cache_salt", "tenant", {"vllm", "sglang"}),
        ("priority", 7, {"vllm", "sglang"}),
        ("min_tokens", 2, {"vllm", "sglang"}),
        ("bad_words", ["word"], {"vllm"}),
        ("regex", "(Hi there.)", {"vllm", "sglang"}),
        ("ebnf", "root ::= x", {"sglang"}),
    ],
)
def test_a_field_is_forwarded_or_refused_and_never_ignored(fake, client, field, value, honoured_by):
    if fake.owner in honoured_by:
        ask(client, **{field: value})
        assert f'{field.removeprefix("min")}": {json.dumps(value)}' in json.dumps(fake.asked[-1].body)
    else:
        assert refusal(client, **{field: value})["param"] == field


def test_an_unknown_route_says_what_is_served(client):
    for response, status in ((client.post("/v1/v1/chat/completions"), 404), (client.get(CHAT), 405)):
        assert response.status_code == status
        assert "POST /v1/chat/completions" in response.json()["error"]["message"]


def test_a_body_over_the_limit_is_refused_also_when_chunked(fake):
    with running_gateway(entry(fake), max_body_bytes=1000) as client:
        for content in (b" " * 1001, iter([b" " * 600] * 2)):
            response = client.post(CHAT, content=content)
            assert (response.status_code, "max_body_bytes" in response.text) == (413, True)


def test_what_agents_really_send_is_within_the_limits(chat_folder):
    cyclic = tool("tree")
    cyclic["function"]["parameters"]["properties"] = {"node": {"anyOf": [{"$ref": "#"}, {"$ref": "#/properties/node"}]}}
    tools = [cyclic, *(tool(f"tool_{number}", path="string") for number in range(500))]
    messages = [{"role": role, "content": " word" * 1000} for role in ("user", "assistant") * 500] + HELLO
    with FakeServer("vllm", chat_folder, context=2**21) as roomy, running_gateway(entry(roomy)) as client:
        assert ask(client, messages, tools=tools).usage["prompt_tokens"] > 1_000_000


def test_tools_are_refused_by_a_model_whose_calls_cannot_be_read(fake):
    with running_gateway(entry(fake, format="think")) as client:
        assert ask(client).text == "Hi there."
        error = refusal(client, tools=[tool("a")])
    assert (error["param"], "tokenweir check" in error["message"]) == ("tools", True)


@pytest.mark.parametrize(
    ("schema", "body"),
    [
        (EmbeddingRequest, {"input": [0.5] * 20_000}),
        (ChatRequest, {"messages": [0.5] * 20_000}),
        (ChatRequest, {"messages": [{"role": "user", "content": [[]] * 20_000}]}),
        (ChatRequest, {"messages": HELLO, "logit_bias": {f"x{number}": "y" for number in range(20_000)}}),
        (CompletionRequest, {"prompt": [[0.5]] * 20_000}),
    ],
)
def test_a_long_list_of_the_wrong_type_is_refused_with_little_memory(schema, body):
    tracemalloc.start()
    try:
        with pytest.raises(RequestError):
            validate(body, schema)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 1_000_000


@pytest.mark.parametrize("index", [2, -1])
def test_a_ranked_document_that_was_never_sent_is_the_servers_fault(fake, client, index):
    fake.answers["/v1/rerank"] = lambda body: {"results": [{"index": index, "relevance_score": 0.5}]}
    response = client.post("/v1/rerank", json={"query": "Tide?", "documents": ["High.", "Low."]})
    assert response.status_code == 502
    assert "a document that it was not sent" in response.json()["error"]["message"]
