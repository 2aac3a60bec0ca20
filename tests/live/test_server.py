"""`make servers URL=...`: a live model server, through a real gateway. Without a URL, these are skipped.

`TOKENWEIR_LIVE_MODEL` is the gateway's `--model`, for a server that cannot name its own tokenizer.
"""

import json
import os
import secrets
import time

import httpx
import jsonschema
import pytest

from tests.support.chat import CHAT, ask, refusal
from tests.support.chat_model import WEATHER
from tests.support.gateway import gateway_process, wait_until

URL = os.environ.get("TOKENWEIR_LIVE_URL", "").removesuffix("/").removesuffix("/v1")
pytestmark = pytest.mark.skipif(not URL, reason="TOKENWEIR_LIVE_URL names no server")

GREEDY = {"temperature": 0, "max_tokens": 120, "reasoning_effort": "none"}
BOOKING = {
    "type": "object",
    "properties": {"guests": {"type": "integer", "maximum": 12}, "colour": {"enum": ["red", "green", "blue"]}},
    "required": ["guests", "colour"],
    "additionalProperties": False,
}
BOOK = {
    "type": "function",
    "function": {"name": "book_table", "description": "Book a table.", "parameters": BOOKING, "strict": True},
}


def saying(text):
    return [{"role": "user", "content": text}]


@pytest.fixture(scope="module")
def gateway():
    tokenizer = ["--model", model] if (model := os.environ.get("TOKENWEIR_LIVE_MODEL")) else []
    with gateway_process("--upstream", URL, *tokenizer) as client:
        client.timeout = 600
        client.card = client.get("/v1/models").json()["data"][0]
        yield client


@pytest.fixture(scope="module")
def live(gateway):
    return lambda text, **fields: ask(gateway, saying(text), **{"model": gateway.card["id"], **GREEDY, **fields})


def servers_own(gateway, text, **fields):
    """The server's own completion of the gateway's prompt."""
    asked = {"model": gateway.card["id"], **GREEDY}
    prompt = gateway.post("/tokenize", json=asked | {"messages": saying(text)}).json()["tokens"]
    key = os.environ.get("TOKENWEIR_UPSTREAM_KEY")
    headers = {"authorization": f"Bearer {key}"} if key else {}
    body = {"model": asked["model"], "prompt": prompt, "temperature": 0, **fields}
    return httpx.post(f"{URL}/v1/completions", json=body, headers=headers, timeout=600, trust_env=False).json()[
        "choices"
    ][0]


@pytest.mark.parametrize("text", ["What is the capital of France?", "Repeat exactly: 🦜🎉 你好"])
def test_text_equals_the_servers_own(gateway, live, text):
    live(text, max_tokens=1)  # so that both find the prompt in the server's cache, which can change a close choice
    assert live(text, max_tokens=16).text.strip() == servers_own(gateway, text, max_tokens=16)["text"].strip()


def test_emoji_arrive_whole(live):
    assert live("Say something.", structured_outputs={"choice": ["a🦜🎉 你好!"]}).text == "a🦜🎉 你好!"


def test_a_stop_is_trimmed_at_the_character(live):
    whole = live("What is the capital of France?", max_tokens=16).text
    stop = whole[6:11]
    answer = live("What is the capital of France?", stop=stop)
    assert (answer.text, answer.stop_reason) == (whole.partition(stop)[0], stop)


def test_a_call_is_read(live):
    answer = live("What is the weather in Oslo?", tools=[WEATHER])
    assert (answer.calls, answer.finish) == ([("get_weather", {"city": "Oslo"})], "tool_calls")


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize(
    "text",
    [
        "Book a table for 40 guests, in red.",
        "Book a turquoise table for 2 guests.",
        "Book a table for two dozen guests, in pink.",
    ],
)
def test_a_strict_call_is_valid(live, choice, text):
    answer = live(text, tools=[BOOK], tool_choice=choice, parallel_tool_calls=False)
    assert answer.finish == "tool_calls" or (choice, answer.calls) == ("auto", [])  # a model may decline
    for _, arguments in answer.calls:
        jsonschema.validate(arguments, BOOKING)


def test_an_answer_meets_its_schema(live):
    shape = {"type": "json_schema", "json_schema": {"name": "booking", "schema": BOOKING}}
    jsonschema.validate(json.loads(live("Book a table for 40, as JSON.", response_format=shape).text), BOOKING)


def test_logprobs_spell_the_text_and_the_greedy_token_leads(live):
    answer = live("What is the capital of France?", logprobs=True, top_logprobs=2, max_tokens=6)
    assert "".join(entry["token"] for entry in answer.logprobs) == answer.text != ""
    assert all(-20 < entry["logprob"] == entry["top_logprobs"][0]["logprob"] <= 0 for entry in answer.logprobs)


def test_a_warm_prompt_has_cached_tokens(live):
    """vLLM tells them only with --enable-prompt-tokens-details."""
    text = f"{secrets.token_hex()} {'The river runs. ' * 70}"
    cold, warm = (live(text, max_tokens=1).usage["prompt_tokens_details"]["cached_tokens"] for _ in range(2))
    assert cold < 128 <= warm


def test_overflow_has_the_code_that_agents_compact_on(gateway):
    context = gateway.card["max_model_len"]
    error = refusal(gateway, messages=saying("river " * context), model=gateway.card["id"])
    assert error["code"] == "context_length_exceeded"
    if context <= 4096:  # or to read the prompt may take minutes
        body = {"model": gateway.card["id"], "prompt": [1000] * (context - 3), "max_tokens": 100}
        answer = gateway.post("/v1/completions", json=body).json()
        assert "choices" in answer or answer["error"]["code"] == "context_length_exceeded"


def test_a_client_that_leaves_frees_its_stream(gateway, live):
    body = {"model": gateway.card["id"], "messages": saying("Count."), "ignore_eos": True, "stream": True}
    for _ in range(5):  # more than llama-server has slots
        with gateway.stream("POST", CHAT, json=body) as response:
            next(response.iter_raw())
            time.sleep(0.1)
    wait_until(lambda: gateway.metric("open_streams") == 0)
    assert gateway.metric("finish_reasons_total", reason="left") == 5
    assert live("Hello", max_tokens=2).finish
