"""The requests that each kind of server gets, to the last field.

They are no promise to users, but a fake accepts what a real server may not. So change them only on purpose, try the
change on the real server, and then write `upstream_bodies.json` anew:

    python -m tests.release.test_upstream_bodies
"""

import json
import tempfile
from pathlib import Path

import pytest

from tests.support.chat_model import HELLO, WEATHER, call, write_chat_folder
from tests.support.fake_server import FakeServer
from tests.support.gateway import entry, running_gateway

BODIES = Path(__file__).with_name("upstream_bodies.json")
KINDS = ("vllm", "sglang", "llamacpp")
SAMPLING = {"temperature": 0.5, "top_p": 0.9, "top_k": 40, "min_p": 0.05, "seed": 7, "max_tokens": 20}
PENALTIES = {"presence_penalty": 0.1, "frequency_penalty": 0.2, "repetition_penalty": 1.1, "logit_bias": {"13": -5}}
SCHEMA = {"type": "json_schema", "json_schema": {"name": "a", "schema": WEATHER["function"]["parameters"]}}
CASES = {  # the request's fields, and what the model writes
    "plain": ({}, "Hi."),
    "sampling": (SAMPLING | PENALTIES, "Hi."),
    "stops": ({"stop": ["never"], "stop_token_ids": [99], "ignore_eos": True, "max_tokens": 2}, "Hi."),
    "logprobs": ({"logprobs": True, "top_logprobs": 2}, "Hi."),
    "a schema": ({"response_format": SCHEMA, "reasoning_effort": "none"}, '{"city": "Oslo"}'),
    "a choice": ({"structured_outputs": {"choice": ["yes", "no"]}, "reasoning_effort": "none"}, "yes"),
    "a regex": ({"regex": "(yes|no)", "reasoning_effort": "none"}, "yes"),
    "extensions": ({"priority": 3, "cache_salt": "salt", "min_tokens": 1}, "Hi."),
    "a named tool": ({"tools": [WEATHER], "tool_choice": WEATHER}, call("get_weather", city="Oslo")),
}
TRACE = {"traceparent": f"00-{'1' * 32}-{'2' * 16}-01", "tracestate": "a=b"}


def bodies_sent(server, client):
    """For each case, the body of each request that reaches the server. A prompt is shown as its text."""
    sent = {}
    for name, (fields, reply) in CASES.items():
        server.reset()
        server.says(reply)
        client.post("/v1/chat/completions", json={"messages": HELLO, **fields})
        sent[name] = [_legible(asked, server.vocabulary) for asked in server.asked]
    return sent


def _legible(asked, vocabulary):
    prompt = b"".join(vocabulary.token_bytes[token] for token in asked.prompt).decode()
    body = {key: f"the ids of {prompt}" if value == asked.prompt else value for key, value in asked.body.items()}
    return body | {key: "*" for key in ("rid", "request_id") if key in body}


@pytest.mark.parametrize("kind", KINDS)
def test_the_bodies_are_as_pinned(kind, fake, client):
    assert bodies_sent(fake, client) == json.loads(BODIES.read_text(encoding="utf-8"))[kind]


@pytest.mark.parametrize("kind", KINDS)
def test_a_trace_goes_upstream_and_the_clients_key_does_not(fake, client):
    client.post("/v1/chat/completions", json={"messages": HELLO}, headers=TRACE | {"authorization": "Bearer mine"})
    headers = fake.asked[0].headers
    assert {name: headers[name] for name in TRACE} == TRACE
    assert "authorization" not in headers


if __name__ == "__main__":
    found = {}
    with tempfile.TemporaryDirectory() as folder:
        write_chat_folder(Path(folder))
        for kind in KINDS:
            with FakeServer(kind, folder) as server, running_gateway(entry(server)) as client:
                found[kind] = bodies_sent(server, client)
    BODIES.write_text(json.dumps(found, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
