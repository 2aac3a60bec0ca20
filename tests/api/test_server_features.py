"""What the servers offer directly, through the gateway: embeddings, reranking, scoring, infill and their own fields."""

import pytest

from tests.support.chat import CHAT, ask, data_of, refusal
from tests.support.chat_model import END, HELLO, TEMPLATE, WEATHER, call
from tests.support.fake_server import FakeServer
from tests.support.gateway import entry, running_gateway
from tests.support.models import vocabulary_with, write_folder

VECTOR = [0.123456789012345, -1.0]
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}


def embed(body):
    data = [{"object": "embedding", "index": 0, "embedding": VECTOR}]
    return {"object": "list", "model": body["model"], "data": data, "usage": {"prompt_tokens": 2, "total_tokens": 2}}


def test_a_model_that_only_embeds_needs_no_files_and_fails_over():
    with FakeServer("vllm", None) as one, FakeServer("vllm", None) as other:
        one.answers = other.answers = {"/v1/embeddings": embed}
        with running_gateway(entry(one, other, aliases=["text-embedding-*"])) as client:
            one.statuses["/v1/embeddings"] = 503
            for _ in range(8):
                made = client.openai.embeddings.create(model="text-embedding-3", input="Hi", encoding_format="float")
                assert (made.model, made.data[0].embedding) == ("fake", VECTOR)
            assert client.metric("prompt_tokens_total") == 16
            assert "only embeds" in refusal(client)["message"]


def test_a_model_that_cannot_embed_says_so(client):
    assert "cannot embed" in refusal(client, route="/v1/embeddings", input="Hi")["message"]


@pytest.mark.parametrize(
    "answer",
    [
        {"results": [{"index": 0, "relevance_score": -2.0}, {"index": 1, "relevance_score": 0.5}]},
        [{"index": 0, "score": -2.0}, {"index": 1, "score": 0.5}],
    ],
)
def test_a_ranking_has_one_shape(fake, client, answer):
    fake.answers["/v1/rerank"] = lambda _: answer
    ranking = client.post("/v1/rerank", json={"query": "b?", "documents": ["a", {"text": "b"}], "top_n": 1}).json()
    assert ranking["results"] == [{"index": 1, "relevance_score": 0.5, "document": {"text": "b"}}]


def test_suffix_and_infill_use_the_vocabularys_tokens(tmp_path):
    markers = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>")
    folder = write_folder(tmp_path, TEMPLATE, markers, END)
    with FakeServer("vllm", folder, vocabulary_with(END, *markers)) as fake, running_gateway(entry(fake)) as client:
        fake.says("a + b")
        assert client.openai.completions.create(model="fake", prompt="return ", suffix="\n").choices[0].text == "a + b"
        assert (
            client.post("/infill", json={"input_prefix": "return ", "input_suffix": "\n"}).json()["content"] == "a + b"
        )
    assert [asked.prompt for asked in fake.asked] == [
        fake.encode("<|fim_prefix|>return <|fim_suffix|>\n<|fim_middle|>")
    ] * 2


def test_a_suffix_needs_those_tokens(client):
    assert refusal(client, route="/v1/completions", prompt="a", suffix="b")["param"] == "suffix"


@pytest.mark.parametrize("kind", ["llamacpp"])
def test_a_server_that_cannot_score_a_prompt_says_so(client):
    assert "llamacpp" in refusal(client, route="/v1/completions", prompt="a", echo=True, logprobs=1)["message"]


@pytest.mark.parametrize("kind", ["vllm", "llamacpp"])
def test_a_servers_own_fields_reach_only_it_and_none_changes_the_wire(fake, client, kind):
    ask(client, dry_multiplier=0.8, samplers=["top_k"], return_tokens=False, lora=[{"id": 0}], seed=-1, max_tokens=-1)
    body = fake.asked[0].body
    own = {"dry_multiplier": 0.8, "samplers": ["top_k"], "return_tokens": True, "seed": 2**32 - 1}
    assert {name: body[name] for name in (*own, "lora", "logit_bias") if name in body} == (
        own if kind == "llamacpp" else {}
    )


@pytest.mark.parametrize(
    "fields",
    [{"guided_json": SCHEMA}, {"json_schema": SCHEMA}, {"response_format": {"type": "json_object", "schema": SCHEMA}}],
)
def test_each_spelling_of_a_schema_is_taken(fake, client, fields):
    fake.says('{"a": 1}')
    assert ask(client, reasoning_effort="none", **fields).text == '{"a": 1}'
    assert fake.asked[-1].schema == SCHEMA


@pytest.mark.parametrize("fields", [{"thinking": {"type": "disabled"}}, {"enable_thinking": False}])
def test_each_spelling_of_no_thinking_is_taken(fake, client, fields):
    ask(client, **fields)
    assert fake.vocabulary.spell(fake.asked[0].prompt).endswith("</think>\n\n")


def test_legacy_functions_get_a_legacy_call(fake, client):
    fake.says(call("get_weather", city="Oslo"))
    (choice,) = client.openai.chat.completions.create(
        model="fake", messages=HELLO, functions=[WEATHER["function"]]
    ).choices
    assert choice.finish_reason == "function_call"
    assert choice.message.function_call.to_dict() == {"name": "get_weather", "arguments": '{"city": "Oslo"}'}


def test_a_custom_tool_gets_its_text(fake, client):
    fake.says(call("patch", input='a\n"b"'))
    tools = [{"type": "custom", "custom": {"name": "patch"}}]
    (made,) = (
        client.openai.chat.completions.create(model="fake", messages=HELLO, tools=tools).choices[0].message.tool_calls
    )
    assert (made.type, made.custom.input) == ("custom", 'a\n"b"')


@pytest.mark.parametrize("route", [CHAT, "/v1/messages"])
def test_cache_salt_reaches_the_server(fake, client, route):
    client.post(route, json={"messages": HELLO, "cache_salt": "team"})
    assert fake.asked[0].body["cache_salt"] == "team"


def test_a_message_with_no_tokens_only_warms_the_cache(fake, client):
    message = client.post("/v1/messages", json={"messages": HELLO, "max_tokens": 0}).json()
    assert (message["content"], message["stop_reason"], len(fake.asked)) == ([], "max_tokens", 1)


@pytest.mark.parametrize("stream", [True, False])
def test_echo_has_the_prompts_logprobs_and_scoring_keeps_the_salt(fake, client, stream):
    first, second = fake.encode("Hello there")
    scores = {"choices": [{"prompt_logprobs": [None, {second: {"logprob": -1.5}}]}]}
    scorings = []
    fake.answers["/v1/completions"] = lambda body: (
        scorings.append(body) or scores if "prompt_logprobs" in body else None
    )
    body = {
        "prompt": [first, second],
        "echo": True,
        "logprobs": 0,
        "max_tokens": 0,
        "cache_salt": "team",
        "stream": stream,
    }
    response = client.post("/v1/completions", json=body)
    (choice,) = (data_of(response.content)[0] if stream else response.json())["choices"]
    assert (choice["text"], choice["logprobs"]["token_logprobs"]) == ("Hello there", [None, -1.5])
    assert scorings[0]["cache_salt"] == "team"
