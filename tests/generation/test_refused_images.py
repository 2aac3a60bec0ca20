"""Images that a server refuses, although they look sound: each costs only itself."""

import base64

import pytest

from tests.support.chat import ask, refusal
from tests.support.chat_model import HELLO
from tests.support.fake_server import FakeServer, Fault
from tests.support.gateway import entry, running_gateway

DAMAGED = Fault(400, message="cannot identify image file")
JPEGS = [base64.b64encode(b"\xff\xd8\xff\xe0 picture number %02d" % number).decode() for number in range(16)]


@pytest.fixture(scope="module")
def pair(chat_folder):
    with (
        FakeServer("vllm", chat_folder, sees=True) as fake,
        running_gateway(entry(fake, image_placeholder="<|endoftext|>")) as client,
    ):
        yield fake, client


@pytest.fixture
def fake(pair):
    pair[0].reset()
    yield pair[0]
    vars(pair[0]).pop("fault_for", None)


@pytest.fixture
def client(pair):
    return pair[1]


def showing(jpegs):
    parts = [{"type": "image_url", "image_url": {"url": f"data:image/jpeg;base64,{jpeg}"}} for jpeg in jpegs]
    return {"role": "user", "content": parts}


def history_with(jpegs):
    return [showing(jpegs), {"role": "assistant", "content": "I see."}, *HELLO]


def numbers_in(asked):
    return [number for number, jpeg in enumerate(JPEGS) if jpeg in str(asked.images)]


def damage(fake, *numbers):
    fake.fault_for = lambda asked: DAMAGED if set(numbers) & set(numbers_in(asked)) else None


@pytest.mark.parametrize("damaged", [[0], [6], [15], [3, 4, 12]])
@pytest.mark.parametrize("stream", [True, False])
def test_the_model_sees_every_image_but_the_damaged(fake, client, damaged, stream):
    damage(fake, *damaged)
    assert ask(client, history_with(JPEGS), stream).text == "Hi there."
    assert numbers_in(fake.asked[-1]) == [number for number in range(16) if number not in damaged]


def test_one_of_sixteen_is_found_in_few_requests_which_are_all_counted(fake, client):
    damage(fake, 0)
    before = client.metric("upstream_requests_total")
    ask(client, history_with(JPEGS))
    assert len(fake.asked) <= 10
    assert client.metric("upstream_requests_total") - before == len(fake.asked)


def test_a_damaged_image_in_the_newest_message_is_named(fake, client):
    damage(fake, 2)
    assert refusal(client, messages=[showing(JPEGS[:4])])["param"] == "messages[0].content[2]"


def test_a_stated_limit_costs_the_oldest_images(fake, client):
    fake.fault_for = lambda asked: Fault(400, message="At most 3 image(s) allowed") if len(asked.images) > 3 else None
    ask(client, history_with(JPEGS))
    assert numbers_in(fake.asked[-1]) == [13, 14, 15]
    assert len(fake.asked) == 2


def test_a_limit_that_is_not_stated_costs_old_images_too(fake, client):
    fake.fault_for = lambda asked: Fault(400, message="too many images") if len(asked.images) > 4 else None
    ask(client, history_with(JPEGS))
    assert numbers_in(fake.asked[-1]) == [12, 13, 14, 15]


@pytest.mark.parametrize("key", ["media_type", "image"])
def test_an_error_that_quotes_the_grammar_is_not_blamed_on_an_image(fake, client, key):
    schema = {"type": "object", "properties": {key: {"type": "string"}}, "required": [key]}
    fake.says(f'{{"{key}": "a"}}')
    fake.faults = [Fault(400, message=f"Grammar error: unsupported keyword under '{key}'")]
    shape = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    answer = ask(client, history_with(JPEGS[:1]), response_format=shape, reasoning_effort="none")
    assert answer.text == f'{{"{key}": "a"}}'
    assert numbers_in(fake.asked[-1]) == [0]
