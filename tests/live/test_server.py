"""`make servers URL=...`: a live model server, through a real gateway. Without a URL, these are skipped.

`TOKENWEIR_LIVE_MODEL` is the gateway's `--model`, for a server that cannot name its own tokenizer.
`TOKENWEIR_LIVE_LIMIT` is the limit on output that the server was started with, if any.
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
LIMIT = os.environ.get("TOKENWEIR_LIVE_LIMIT")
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


def ask_server(route, body=None):
    key = os.environ.get("TOKENWEIR_UPSTREAM_KEY")
    headers = {"authorization": f"Bearer {key}"} if key else {}
    method = "POST" if body else "GET"
    return httpx.request(method, URL + route, json=body, headers=headers, timeout=600, trust_env=False)


def servers_own(gateway, text, **fields):
    """The server's own completion of the gateway's prompt."""
    asked = {"model": gateway.card["id"], **GREEDY}
    prompt = gateway.post("/tokenize", json=asked | {"messages": saying(text)}).json()["tokens"]
    body = {"model": asked["model"], "prompt": prompt, "temperature": 0, **fields}
    return ask_server("/v1/completions", body).json()["choices"][0]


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


def test_a_request_right_after_a_halted_one_finds_its_prompt_cached(live):
    """As the legs of a mend do. The gateway halts a server at a stop string."""
    for _ in range(3):
        text = f"{secrets.token_hex()} {'The river runs. ' * 70} Count from 1 to 50."
        halted = live(text, stop=[" ", "\n", ","], ignore_eos=True)
        following = live(text, max_tokens=1)
        assert halted.stop_reason
        assert following.usage["prompt_tokens_details"]["cached_tokens"] >= 128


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


@pytest.mark.parametrize("fields", [{}, {"tools": [WEATHER]}, {"chat_template_kwargs": {"enable_thinking": True}}])
def test_the_prompt_is_that_of_the_servers_own_chat_route(gateway, fields):
    body = {"model": gateway.card["id"], "messages": saying("What is the weather in Oslo?"), **fields}
    ours = gateway.post("/tokenize", json=body).json()["tokens"]
    if (applied := ask_server("/apply-template", body)).is_success:
        theirs = ask_server(
            "/tokenize", {"model": body["model"], "content": applied.json()["prompt"], "add_special": True}
        )
    else:
        theirs = ask_server("/tokenize", body)
    if theirs.is_success:
        assert ours == theirs.json()["tokens"]
    else:  # a router may tell no more than their number
        assert len(ours) == ask_server(CHAT, body | {"max_tokens": 1}).json()["usage"]["prompt_tokens"]


def test_a_seeded_reply_is_that_of_the_servers_own_chat_route(gateway):
    """Nothing but the seed is set, so each side samples by the defaults that it believes in."""
    # SGLang's chat route overrides its own --preferred-sampling-params, so it has to be told them.
    info = ask_server("/get_model_info")
    preferred = (info.is_success and info.json().get("preferred_sampling_params")) or {}
    for seed in (1, 2):
        body = {
            "model": gateway.card["id"],
            "messages": saying("Invent a strange poem."),
            "max_tokens": 10,
            "seed": seed,
        }
        ask_server(CHAT, body | {"max_tokens": 1})  # so that all find the prompt in the server's cache
        own, again = (ask_server(CHAT, preferred | body).json()["choices"][0]["message"] for _ in range(2))
        if own != again:
            pytest.skip("the server's own replies differ under one seed; SGLang needs --enable-deterministic-inference")
        ours = gateway.post(CHAT, json=body).json()["choices"][0]["message"]
        assert words_of(ours) == words_of(own)


def words_of(message):
    text = "".join(message.get(field) or "" for field in ("reasoning_content", "reasoning", "content"))
    return text.replace("<think>", "").split()


@pytest.mark.skipif(not LIMIT, reason="TOKENWEIR_LIVE_LIMIT names no limit on output that the server was started with")
def test_the_servers_limit_on_output_applies(gateway):
    body = {"model": gateway.card["id"], "messages": saying("Count."), "ignore_eos": True}
    answer = gateway.post(CHAT, json=body).json()
    assert answer["usage"]["completion_tokens"] == int(LIMIT)
    assert answer["choices"][0]["finish_reason"] == "length"
