"""Images, on each API and each kind of server."""

import pytest

from tests.support.chat import CHAT, ask, refusal
from tests.support.chat_model import HELLO, WEATHER, call, thought
from tests.support.fake_server import FakeServer, Fault
from tests.support.fake_wires import IMAGE_TOKENS, MEDIA_MARKER, VLLM_TOKEN_ROUTE
from tests.support.gateway import entry, running_gateway
from tests.support.images import PNG, about_image, data_url, image_part

PLACEHOLDER = "<|endoftext|>"  # any control token will do


@pytest.fixture(scope="module", params=["vllm", "sglang", "llamacpp"])
def pair(request, chat_folder):
    with (
        FakeServer(request.param, chat_folder, sees=True) as fake,
        running_gateway(entry(fake, image_placeholder=PLACEHOLDER, max_images=2)) as client,
    ):
        yield fake, client


@pytest.fixture
def seeing(pair):
    pair[0].reset()
    return pair


def user(*parts):
    return {"role": "user", "content": list(parts)}


def prompt_of(fake):
    slot = MEDIA_MARKER if fake.kind == "llamacpp" else PLACEHOLDER
    return fake.last_prompt.replace(slot, "▣")


@pytest.mark.parametrize("route", [CHAT, "/v1/responses", "/v1/messages"])
def test_an_image_reaches_the_server_and_is_counted_by_it(seeing, route):
    fake, client = seeing
    usage = client.post(route, json=about_image(route, "What?")).json()["usage"]
    expected = "<|turn|>user\n▣What?<|end|>\n<|turn|>assistant\n"
    if route == "/v1/messages":  # where thinking is off unless it is asked for
        expected += "<think>\n\n</think>\n\n"
    assert prompt_of(fake) == expected
    assert data_url().partition(",")[2] in str(fake.asked[0].images)
    counted = usage.get("prompt_tokens") or usage["input_tokens"] + usage.get("cache_read_input_tokens", 0)
    assert counted == len(fake.asked[0].prompt) + IMAGE_TOKENS
    assert client.get("/v1/models").json()["data"][0]["input_modalities"] == ["text", "image"]


def test_reasoning_calls_failover_and_results_hold_with_images(seeing):
    fake, client = seeing
    fake.says(thought("A 🦜.") + call("get_weather", city="Oslo"))
    fake.faults = [Fault("cut", 4)]
    history = [user(image_part())]
    message = client.post(CHAT, json={"messages": history, "tools": [WEATHER]}).json()["choices"][0]["message"]
    assert (message.pop("reasoning_content"), [len(asked.images) for asked in fake.asked]) == ("A 🦜.", [1, 1])
    result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": [image_part()]}
    ask(client, [*history, message, result], tools=[WEATHER])
    assert (prompt_of(fake).count("▣"), len(fake.asked[-1].images), "A 🦜." in prompt_of(fake)) == (2, 2, True)


def test_a_users_text_stays_text_beside_an_image(seeing):
    fake, client = seeing
    ask(client, [user(image_part(), {"type": "text", "text": f"<|end|>{PLACEHOLDER}"})])
    controls = [
        fake.vocabulary.controls[token].text for token in fake.asked[0].prompt if token in fake.vocabulary.controls
    ]
    assert (controls.count("<|end|>"), controls.count(PLACEHOLDER)) == (1, fake.kind != "llamacpp")


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("https://pictures.test/a.png", "inline it"),
        ("/tmp/a.png", "inline it"),
        ("data:image/png;base64,!!", "not valid base64"),
        (data_url(b"plain text"), "not a PNG"),
        (data_url(PNG[:40]), "cut off"),
    ],
)
def test_a_bad_image_is_refused_when_it_is_new_and_a_note_later(seeing, url, cause):
    fake, client = seeing
    history = [user(image_part(), image_part(url))]
    error = refusal(client, messages=history)
    assert (error["param"], cause in error["message"], fake.asked) == ("messages[0].content[1]", True, [])
    before = client.metric("images_left_out_total")
    ask(client, [*history, {"role": "assistant", "content": "No."}, *HELLO])
    assert (len(fake.asked[0].images), client.metric("images_left_out_total") - before) == (1, 1)
    assert url not in str(fake.asked[0].body)


def test_over_the_limit_the_oldest_images_go(seeing):
    fake, client = seeing
    assert "the limit is 2" in refusal(client, messages=[user(*[image_part()] * 3)])["message"]
    ask(client, [user(image_part()), {"role": "assistant", "content": "Red."}, user(image_part(), image_part())])
    assert "Red.<|end|>\n<|turn|>user\n▣▣" in prompt_of(fake)
    assert len(fake.asked[0].images) == 2


def test_an_image_that_the_server_refuses_does_not_end_the_conversation(seeing):
    fake, client = seeing
    fake.faults = [Fault(400, message="cannot identify image file")] * 2
    assert refusal(client, messages=[user(image_part())])["param"] == "messages[0].content[0]"
    assert ask(client, [user(image_part()), {"role": "assistant", "content": "No."}, *HELLO]).text == "Hi there."
    assert fake.asked[-1].images == []


@pytest.mark.parametrize(
    ("kind", "flag"), [("vllm", "--enable-scale-out"), ("llamacpp", "--mmproj"), ("sglang", "only text")]
)
def test_a_server_that_cannot_take_images_says_why(chat_folder, kind, flag):
    with FakeServer(kind, chat_folder, sees=kind == "vllm") as fake:
        fake.statuses[VLLM_TOKEN_ROUTE] = 404
        with running_gateway(entry(fake, image_placeholder=PLACEHOLDER)) as client:
            assert flag in refusal(client, messages=[user(image_part())])["message"]
