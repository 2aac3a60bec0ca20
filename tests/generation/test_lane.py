"""Whether plain tokens take the short way or the long way, a client gets the same bytes, and a record says the same."""

import json
import random
import re
from collections import deque
from functools import partial

import pytest
from msgspec.structs import replace

from tests.support.chat import CHAT, fold_stream
from tests.support.chat_model import HELLO, call, thought, tool
from tests.support.fake_server import FakeServer, Fault
from tests.support.gateway import entry, running_gateway, wait_until
from tokenweir.config import ServerConfig
from tokenweir.errors import UpstreamError
from tokenweir.generation.lane import Lane
from tokenweir.server.protocol import Outbox, Protocol, Response
from tokenweir.upstream.interface import Batch
from tokenweir.upstream.stream import EventStream

WORDS = [" the", " weir", " holds", " water", ",", ".", " 100%", " Stop"]
ODD = ["\n", "\n\n", ' "a"', " <", "</th", " \\", " 河川", " 🌊", "\nObs", "\t", "<|turn|>", "é\n", "川<"]
NOTE = tool("note", text="string")
OWN_TO_A_REQUEST = re.compile(rb'(chatcmpl-|call_)\w+|"created":\d+')
OWN_TO_A_RECORD = ("id", "time", "response_id", "name", "episode")


@pytest.fixture(scope="module")
def gateway(chat_folder, tmp_path_factory):
    file = tmp_path_factory.mktemp("lane") / "records.jsonl"
    file.touch()
    own_server = {"http": partial(Protocol, ServerConfig, Outbox()), "ws": "none"}  # the only one with a short way
    with (
        FakeServer("vllm", chat_folder) as fake,
        running_gateway(entry(fake), uvicorn_options=own_server, records_file=file) as client,
    ):
        client.fake = fake
        client.records_file = file
        yield client


@pytest.fixture(autouse=True)
def lone_tokens(monkeypatch):
    """Each token comes by itself, however the socket has gathered them. The client is behind now and then."""
    read = EventStream.read
    write = Response.write
    dice = random.Random(0)
    waiting = {}

    async def read_one_by_one(stream, take, lane=None):
        if stream not in waiting:
            waiting[stream] = await all_batches(stream)
        while waiting[stream]:
            batch = waiting[stream].popleft()
            if isinstance(batch, UpstreamError):
                raise batch
            if lane and batch.ids and lane.send(batch.ids[0]):
                continue
            if (result := take(batch)) is not None:
                return result
        return None

    async def all_batches(stream):
        batches = deque()

        def keep(batch):
            batches.extend(Batch([token]) for token in batch.ids)
            if batch.finish:
                batches.append(replace(batch, ids=[]))

        try:
            await read(stream, keep)
        except UpstreamError as error:
            batches.append(error)
        return batches

    monkeypatch.setattr(EventStream, "read", read_one_by_one)
    monkeypatch.setattr(Response, "write", lambda *given: dice.random() < 0.95 and write(*given))


@pytest.fixture
def sent_short(monkeypatch):
    """The ids that have taken the short way."""
    send = Lane.send
    ids = []

    def send_and_note(lane, token):
        is_sent = send(lane, token)
        if is_sent:
            ids.append(token)
        return is_sent

    monkeypatch.setattr(Lane, "send", send_and_note)
    return ids


def prose(dice):
    pieces = dice.choices(WORDS + ODD, [8] * len(WORDS) + [1] * len(ODD), k=dice.choice([6, 30, 150]))
    return "Now the weir holds" + "".join(pieces)


def exchange(client, reply, fields, faults):
    """The stream's bytes and its record."""
    client.fake.reset()
    client.fake.says(reply)
    client.fake.faults = list(faults)
    known = client.records_file.read_text().count("\n")
    body = {"messages": HELLO, "stream": True, "stream_options": {"include_usage": True}, **fields}
    stream = client.post(CHAT, json=body).content
    wait_until(lambda: client.records_file.read_text().count("\n") > known)
    record = json.loads(without_own(client.records_file.read_bytes().splitlines()[-1]))
    return without_own(stream), {name: record[name] for name in record if name not in OWN_TO_A_RECORD}


def without_own(data):
    return OWN_TO_A_REQUEST.sub(lambda found: found[1] or b'"created":0', data)


@pytest.mark.parametrize("seed", range(40))
def test_both_ways_give_the_same(gateway, sent_short, monkeypatch, seed):
    dice = random.Random(seed)
    reply = thought(prose(dice)) + prose(dice) + call("note", text=prose(dice)) + call("note", text=prose(dice))
    strict = NOTE | {"function": NOTE["function"] | {"strict": True}}
    fields = {"tools": [dice.choice([NOTE, strict])]}
    fields |= dice.choice([{}, {"stop": ["\nObs", "Stop the"]}, {"stop_token_ids": gateway.fake.encode(" Stop")}])
    fields |= dice.choice([{}, {}, {"max_tokens": dice.randint(8, 120)}])
    faults = dice.choice([[], [], [Fault("cut", dice.randint(8, 60))]])
    if dice.random() < 0.5:  # a character that is never finished
        reply = gateway.fake.encode(reply)
        reply.insert(dice.randrange(4, len(reply) // 2), gateway.fake.encode("🌊")[0])

    short, short_record = exchange(gateway, reply, fields, faults)
    assert sent_short or "stop_token_ids" in fields
    monkeypatch.setattr(Lane, "open", lambda lane: None)
    long, long_record = exchange(gateway, reply, fields, faults)

    assert short == long
    assert short_record == long_record


def test_most_of_a_plain_text_takes_the_short_way(gateway, sent_short):
    stream, _ = exchange(gateway, " water" * 200, {}, [])
    assert fold_stream(stream)[0].text.strip() == ("water " * 200).strip()
    assert len(sent_short) > 150


def test_parts_of_characters_take_the_short_way(gateway, sent_short):
    stream, _ = exchange(gateway, "Go" + " 🌊" * 50, {}, [])
    assert fold_stream(stream)[0].text == "Go" + " 🌊" * 50
    assert len(sent_short) > len(gateway.fake.encode(" 🌊" * 40))


def test_whole_escapes_in_a_calls_string_take_the_short_way(gateway, sent_short):
    (backslash,) = gateway.fake.encode("\\\\")
    before, after = call("note", text="Go @").split("@")
    reply = [*gateway.fake.encode(before), *[backslash] * 50, *gateway.fake.encode(after)]
    stream, _ = exchange(gateway, reply, {"tools": [NOTE]}, [])
    assert fold_stream(stream)[0].calls[0][-1] == {"text": "Go " + "\\" * 50}
    assert sent_short.count(backslash) > 40


def test_a_server_that_ignores_the_limit_is_cut_at_it(gateway, monkeypatch):
    events = FakeServer.events
    monkeypatch.setattr(FakeServer, "events", lambda fake, asked, fault: events(fake, unlimited(asked), fault))
    stream, _ = exchange(gateway, "Go" + " water" * 50, {"max_tokens": 10}, [])
    (answer,) = fold_stream(stream)
    assert answer.text == "Go" + " water" * 9
    assert answer.finish == "length"


def unlimited(asked):
    asked.max_tokens = None
    return asked
