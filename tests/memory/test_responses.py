"""Responses with state, and the store that keeps them."""

import asyncio
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import openai
import pytest

from tests.support.chat_model import WEATHER, call, thought
from tests.support.gateway import entry, running_gateway
from tokenweir.config import ServerConfig
from tokenweir.memory.opening import open_store
from tokenweir.memory.stores import Store, StoreError

TOOLS = [{"type": "function", **WEATHER["function"]}]


@pytest.mark.parametrize("stream", [True, False])
def test_a_chain_has_its_items_but_only_the_newest_instructions(fake, client, stream):
    create = client.openai.responses.create
    fake.says(thought("Hm.") + call("get_weather", city="Oslo"))
    first = create(model="fake", input="Weather?", instructions="Be old.", tools=TOOLS, stream=stream)
    first = list(first)[-1].response if stream else first
    fake.says("Cold.")
    result = {"type": "function_call_output", "call_id": first.output[1].call_id, "output": "3 C"}
    second = create(model="fake", input=[result], previous_response_id=first.id)
    third = create(model="fake", input="Thanks", instructions="Be new.", previous_response_id=second.id)
    assert fake.last_prompt == (
        "<|turn|>system\nBe new.<|end|>\n<|turn|>user\nWeather?<|end|>\n"
        f"<|turn|>assistant\n{thought('Hm.')}{call('get_weather', city='Oslo')}<|end|>\n<|turn|>tool\n3 C<|end|>\n"
        "<|turn|>assistant\nCold.<|end|>\n<|turn|>user\nThanks<|end|>\n<|turn|>assistant\n"
    )
    assert third.previous_response_id == second.id
    listed = client.openai.responses.input_items.list(third.id, order="asc", limit=2)
    assert [item.type for item in listed] == [
        "message",
        "reasoning",
        "function_call",
        "function_call_output",
        "message",
        "message",
    ]


def test_an_item_can_be_referred_to(fake, client):
    said = client.openai.responses.create(model="fake", input="Hello").output[0]
    items = [
        {"role": "user", "content": "Hello"},
        {"type": "item_reference", "id": said.id},
        {"role": "user", "content": "More"},
    ]
    client.openai.responses.create(model="fake", input=items)
    assert "assistant\nHi there.<|end|>" in fake.last_prompt
    with pytest.raises(openai.NotFoundError, match="msg_0"):
        client.openai.responses.create(model="fake", input=[{"type": "item_reference", "id": "msg_0"}])


def test_a_missing_link_is_an_error_and_never_a_shorter_history(client):
    responses = client.openai.responses
    first = responses.create(model="fake", input="One")
    second = responses.create(model="fake", input="Two", previous_response_id=first.id)
    unstored = responses.create(model="fake", input="Three", store=False)
    assert responses.retrieve(first.id) == first
    responses.delete(first.id)
    for response in (first, second, unstored):
        with pytest.raises(openai.BadRequestError, match=r"(previous|earlier) response .* was not found"):
            responses.create(model="fake", input="More", previous_response_id=response.id)
    with pytest.raises(openai.NotFoundError):
        responses.retrieve(first.id)


def test_a_response_belongs_to_its_keys_name(fake):
    keys = [{"name": "ci", "key": "old"}, {"name": "ci", "key": "new"}, "other"]
    with running_gateway(entry(fake), api_keys=keys) as client:
        made = client.post("/v1/responses", json={"input": "Hi"}, headers={"x-api-key": "old"}).json()
        route = f"/v1/responses/{made['id']}"
        assert client.delete(route, headers={"x-api-key": "other"}).status_code == 404
        assert [client.get(route, headers={"x-api-key": key}).status_code for key in ("new", "other")] == [200, 404]


@pytest.mark.parametrize("is_a_file", [False, True])
def test_a_full_store_drops_what_is_longest_unused_and_reading_renews(monkeypatch, tmp_path, is_a_file):
    now = time.time()
    monkeypatch.setattr("tokenweir.memory.stores.time.time", lambda: now)

    async def run():
        nonlocal now
        place = str(tmp_path / "store.db") if is_a_file else "memory"
        store = open_store(ServerConfig(store=place, store_max_bytes=500_000, store_expiry=100, store_timeout=10))
        for number in range(200):
            now += 1
            await store.put({b"%d" % number: bytes(10_000)})
            await store.get([b"0"])
        assert list(map(bool, await store.get([b"0", b"140", b"199"]))) == [True, False, True]
        with pytest.raises(StoreError):
            await store.put({b"huge": bytes(600_000)})
        assert await store.put({b"0": b"new", b"a": b"a"}) == [bytes(10_000), None]
        assert await store.put({b"a": b"b"}, overwrite=True) == [b"a"]
        assert await store.get([b"a", b"0"]) == [b"b", bytes(10_000)]
        assert [await store.delete(b"a"), await store.delete(b"a")] == [True, False]
        now += 101
        assert not await store.delete(b"199")
        assert await store.get([b"0"]) == [None]
        await store.close()

    asyncio.run(run())


def test_a_file_of_version_1_opens(fake, tmp_path):
    """It has one response, whose reply was "Look." with "Look" letter by letter, after the reasoning "Hm."."""
    file = shutil.copy(Path(__file__).with_name("store-1.db"), tmp_path)
    with running_gateway(entry(fake), store=file, store_timeout=10) as client:
        assert client.openai.responses.retrieve("resp_38451b24614b72d9346839b8").output_text == "Look."
        history = [
            {"role": "user", "content": "Hello"},
            {"role": "assistant", "content": "Look."},
            {"role": "user", "content": "Why?"},
        ]
        client.openai.chat.completions.create(model="fake", messages=history)
    assert thought("Hm.") + "Look." in fake.last_prompt
    assert fake.encode("Look")[0] not in fake.asked[-1].prompt


@pytest.mark.parametrize("said", ["Done.", call("get_weather", city="Oslo")])
def test_a_deleted_response_leaves_neither_its_turn_nor_a_trace(fake, tmp_path, said):
    with running_gateway(entry(fake), store=tmp_path / "store.db", store_timeout=10) as client:
        responses = client.openai.responses
        fake.says(thought("SECRET thought.") + said)
        made = responses.create(model="fake", input="SECRET question", instructions="SECRET " * 2000, tools=TOOLS)
        assert any(b"SECRET" in file.read_bytes() for file in tmp_path.iterdir())
        responses.delete(made.id)
        for file in tmp_path.iterdir():
            assert b"SECRET" not in file.read_bytes(), file.name


def test_references_count_only_what_they_name(fake):
    with running_gateway(entry(fake), max_body_bytes=20_000) as client:
        history = []
        for number in range(25):
            history.append({"role": "user", "content": f"Step {number}. " + "x" * 50})
            made = client.openai.responses.create(model="fake", input=history)
            history.append({"type": "item_reference", "id": made.output[0].id})
        assert fake.last_prompt.count("Hi there.") == 24
        first = client.openai.responses.input_items.list(made.id, order="asc").data[0]
        client.openai.responses.create(model="fake", input=[{"type": "item_reference", "id": first.id}])
        assert "Step 0." in fake.last_prompt


def test_a_chain_renews_its_earlier_tools_without_reading_them(fake, monkeypatch):
    read = []
    get = Store.get

    async def watched(store, keys):
        values = await get(store, keys)
        read.extend(filter(None, values))
        return values

    monkeypatch.setattr(Store, "get", watched)
    clock = SimpleNamespace(time=lambda: now)
    now = 0
    monkeypatch.setattr("tokenweir.memory.stores.time", clock)
    with running_gateway(entry(fake), store_expiry=100) as client:
        first = client.openai.responses.create(model="fake", input="One", tools=TOOLS)
        now = 60
        client.openai.responses.create(model="fake", input="Two", previous_response_id=first.id)
        assert b"One" in b"".join(read)
        assert b"get_weather" not in b"".join(read)
        now = 120
        assert client.openai.responses.retrieve(first.id) == first


def test_a_reference_renews_the_whole_response(fake, monkeypatch):
    now = 0
    monkeypatch.setattr("tokenweir.memory.stores.time", SimpleNamespace(time=lambda: now))
    with running_gateway(entry(fake), store_expiry=100) as client:
        responses = client.openai.responses
        first = responses.create(model="fake", input="One")
        now = 60
        reference = {"type": "item_reference", "id": first.output[0].id}
        responses.create(model="fake", input=[reference, {"role": "user", "content": "Two"}])
        now = 120
        assert responses.retrieve(first.id) == first
        assert responses.input_items.list(first.id).data[0].content[0].text == "One"
