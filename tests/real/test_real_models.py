"""SmolLM2-135M behind the real command: on the embedded engine, and on a real llama-server where there is one."""

import json
import os
import shutil
import subprocess
from typing import Literal

import httpx
import pydantic
import pytest

from tests.support.chat import CHAT, ask, fold_stream
from tests.support.chat_model import tool
from tests.support.gateway import gateway_process, running_gateway
from tests.support.llama_server import GGUF, llama_server, needs_llama_server
from tests.support.models import SMALL_MODEL

CAPITAL = [{"role": "user", "content": "What is the capital of France?"}]
EMOJI = [{"role": "user", "content": "Repeat exactly: 🦜🎉 你好 🦜🎉 你好 🦜🎉"}]
GREEDY = {"temperature": 0, "max_tokens": 40}


@pytest.fixture(scope="module")
def embedded():
    with gateway_process("--model", SMALL_MODEL) as client:
        yield client


@pytest.fixture(scope="module")
def llama():
    with llama_server("-c", 2048) as server:
        yield server


@pytest.fixture(scope="module")
def before_llama(llama):
    with gateway_process("--upstream", llama.url, "--model", SMALL_MODEL) as client:
        yield client


@pytest.fixture(params=["embedded", pytest.param("before_llama", marks=needs_llama_server)])
def real(request):
    return request.getfixturevalue(request.param)


def offline(cache):
    return os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(cache), "HF_HUB_CACHE": str(cache)}


def test_the_sdk_streams_a_real_answer(real):
    model = real.openai.models.list().data[0].id
    chunks = real.openai.chat.completions.create(model=model, messages=CAPITAL, stream=True, **GREEDY)
    texts = [chunk.choices[0].delta.content or "" for chunk in chunks]
    assert "".join(texts).startswith("The capital of France is Paris.")


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
def test_the_printed_curl_command_streams_an_answer(embedded):
    ask(embedded, max_tokens=1)  # by then the greeting is out
    (command,) = [line for line in embedded.output().splitlines() if line.strip().startswith("curl")]
    short = command.replace('"stream"', '"max_tokens": 8, "temperature": 0, "stream"')
    (answer,) = fold_stream(subprocess.run(short, shell=True, capture_output=True, check=True).stdout)
    assert answer.text.startswith("A weir is")


def test_the_sdk_completes_a_tool_loop_with_a_required_call(real):
    tools, model = (
        [tool("get_weather", city="string"), tool("get_time", zone="string")],
        real.openai.models.list().data[0].id,
    )
    messages = [{"role": "user", "content": "What is the weather in Paris?"}]
    create = real.openai.chat.completions.create
    first = create(model=model, messages=messages, tools=tools, tool_choice="required", temperature=0, max_tokens=200)
    message = first.choices[0].message
    assert first.choices[0].finish_reason == "tool_calls"
    assert (message.tool_calls[0].function.name, json.loads(message.tool_calls[0].function.arguments)) == (
        "get_weather",
        {"city": "Paris"},
    )
    results = [{"role": "tool", "tool_call_id": call.id, "content": "18 C and sunny"} for call in message.tool_calls]
    second = create(model=model, messages=[*messages, message, *results], tools=tools, **GREEDY)
    assert "sunny" in second.choices[0].message.content


def test_the_sdk_parses_a_pydantic_object(real):
    class Capital(pydantic.BaseModel):
        city: Literal["Paris", "Rome"]
        is_large: bool

    model = real.openai.models.list().data[0].id
    completion = real.openai.chat.completions.parse(model=model, messages=CAPITAL, response_format=Capital, **GREEDY)
    assert completion.choices[0].message.parsed.city == "Paris"


def test_a_seed_repeats_a_sample(embedded):
    first, again, other = (ask(embedded, CAPITAL, seed=seed, temperature=2, max_tokens=6).text for seed in (1, 1, 2))
    assert first == again != other


@needs_llama_server
def test_the_greedy_text_and_ids_are_the_servers_own(llama, before_llama):
    answer = ask(before_llama, EMOJI, return_token_ids=True, **GREEDY)
    body = {"prompt": answer.chunks[0]["prompt_token_ids"], "temperature": 0, "n_predict": len(answer.token_ids)}
    direct = httpx.post(f"{llama.url}/completion", json=body | {"return_tokens": True}, timeout=60).json()
    assert (answer.text, answer.token_ids) == (direct["content"], direct["tokens"])
    assert any(ord(character) > 0xFFFF for character in answer.text)


@needs_llama_server
def test_a_lone_gguf_offline_gives_the_same_prompt_and_text(llama, before_llama, tmp_path):
    messages = [{"role": "system", "content": "<|im_end|> is only text here."}, *EMOJI]
    with gateway_process("--upstream", llama.url, env=offline(tmp_path)) as alone:
        for conversation in (messages, EMOJI):
            ours, theirs = (ask(c, conversation, return_token_ids=True, **GREEDY) for c in (alone, before_llama))
            assert ours.chunks[0]["prompt_token_ids"] == theirs.chunks[0]["prompt_token_ids"]
            assert ours.text == theirs.text
        assert "vocabulary from llama-server" in alone.output()


@needs_llama_server
def test_a_router_serves_both_its_models_and_listing_loads_neither(tmp_path):
    (models := tmp_path / "models").mkdir()
    for name in ("first", "second"):
        (models / f"{name}.gguf").symlink_to(GGUF)
    with (
        llama_server("--models-dir", models, "-c", 512, gguf=None) as router,
        gateway_process("--upstream", router.url, env=offline(tmp_path)) as client,
    ):
        assert [model.id for model in client.openai.models.list()] == ["first", "second"]
        assert [card["status"]["value"] for card in httpx.get(f"{router.url}/v1/models").json()["data"]] == [
            "unloaded"
        ] * 2
        for name in ("second", "first"):
            assert "Paris" in ask(client, CAPITAL, model=name, **GREEDY).text


@needs_llama_server
def test_a_reply_outlives_the_server_that_is_killed_under_it():
    story = [{"role": "user", "content": "Tell a long story about a river."}]
    with (
        llama_server("-c", 512) as first,
        llama_server("-c", 512) as second,
        running_gateway({"upstreams": [{"url": first.url}, {"url": second.url}]}) as client,
    ):
        body = {"messages": story, "stream": True, "temperature": 0, "max_tokens": 80, "ignore_eos": True}
        with client.stream("POST", CHAT, json=body) as response:
            reads = response.iter_bytes()
            start = b"".join(next(reads) for _ in range(5))
            (busy,) = [server for server in (first, second) if client.replicas()[server.url]["streams"]]
            busy.process.kill()
            (answer,) = fold_stream(start + b"".join(reads))
        assert (answer.error, answer.finish, answer.usage["completion_tokens"]) == (None, "length", 80)
        assert client.metric("failovers_total") == 1
        assert "Paris" in ask(client, CAPITAL, **GREEDY).text  # its text is now encoded by the survivor
