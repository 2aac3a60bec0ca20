import pytest
from openai.types import Completion

from tests.support.chat import data_of, refusal
from tests.support.chat_model import HELLO, WEATHER
from tests.support.fake_server import on_every_kind
from tests.support.fake_wires import logprob_of

ROUTE = "/v1/completions"


def complete(client, **fields):
    response = client.post(ROUTE, json=fields)
    assert response.status_code == 200, response.text
    return Completion.model_validate(response.json())


@on_every_kind
def test_the_prompt_has_no_template_and_the_text_no_parser(fake, client):
    fake.says(" <think>é</think> stop here")
    completion = complete(client, prompt="Once", stop=" stop")
    assert (completion.choices[0].text, completion.choices[0].finish_reason) == (" <think>é</think>", "stop")
    assert (fake.asked[0].prompt, fake.asked[0].max_tokens) == (fake.encode("Once"), 16)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the SDK's, for this whole route
def test_the_sdk_streams_an_echo_and_the_text(client):
    chunks = list(client.openai.completions.create(model="fake", prompt="Say: ", echo=True, stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == "Say: Hi there."
    assert (chunks[-1].choices[0].finish_reason, chunks[-1].usage.completion_tokens) == ("stop", 4)


@pytest.mark.parametrize("prompt", [["a", "b"], [[64], [65]]])
def test_several_prompts_each_get_n_choices(client, prompt):
    completion = complete(client, prompt=prompt, n=2, echo=True, max_tokens=1)
    assert [(choice.index, choice.text) for choice in completion.choices] == list(
        enumerate(["aHi", "aHi", "bHi", "bHi"])
    )
    assert (completion.usage.prompt_tokens, completion.usage.completion_tokens) == (2, 4)


def test_logprobs_come_as_columns(fake, client):
    logprobs = complete(client, prompt=[64], logprobs=1).choices[0].logprobs
    assert (logprobs.tokens, logprobs.text_offset) == (["Hi", " there", "."], [0, 2, 8])
    assert logprobs.token_logprobs == list(map(logprob_of, fake.encode("Hi there.")))
    assert logprobs.top_logprobs[0] == {"Hi": logprobs.token_logprobs[0]}
    chunks = data_of(client.post(ROUTE, json={"prompt": "a", "logprobs": 0, "stream": True}).content)
    assert [at for chunk in chunks[:-1] for at in chunk["choices"][0]["logprobs"]["text_offset"]] == [0, 2, 8]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"suffix": "x"}, "suffix"),
        ({"best_of": 2}, "best_of"),
        ({"prompt": ""}, "prompt"),
        ({"prompt": []}, "prompt"),
        ({"prompt": [10**7]}, "prompt"),
        ({"prompt": ["a"] * 100, "n": 2}, "prompt"),
    ],
)
def test_what_is_not_served_is_refused_by_name(client, fields, param):
    assert refusal(client, route=ROUTE, **{"prompt": "a", **fields})["param"] == param


def test_tokenize_gives_the_ids_that_the_upstream_would_get(fake, client):
    client.post("/v1/chat/completions", json={"messages": HELLO, "tools": [WEATHER]})
    ids = fake.asked[0].prompt
    answer = client.post("/tokenize", json={"messages": HELLO, "tools": [WEATHER]}).json()
    assert answer == {"tokens": ids, "count": len(ids), "max_model_len": 4096}
    assert "either" in refusal(client, route="/tokenize", prompt="and messages")["message"]


def test_detokenize_undoes_tokenize(client):
    ids = client.post("/tokenize", json={"prompt": "a🦜<|end|>b"}).json()["tokens"]
    assert client.post("/detokenize", json={"tokens": ids}).json() == {"prompt": "a🦜<|end|>b"}
    assert client.post("/detokenize", json={"tokens": ids[:2]}).json() == {"prompt": "a\ufffd"}
    assert refusal(client, route="/detokenize", tokens=[-1])["param"] == "tokens"
