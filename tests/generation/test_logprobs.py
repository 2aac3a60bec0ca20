import pytest

from tests.support.chat import ask, refusal
from tests.support.chat_model import CLOCK, call, thought
from tests.support.fake_server import on_every_kind
from tests.support.fake_wires import logprob_of


def chunks_with_text(answer):
    choices = [chunk["choices"][0] for chunk in answer.chunks if chunk["choices"][0]["delta"].get("content")]
    return [(c["delta"]["content"], [t["token"] for t in c.get("logprobs", {}).get("content", ())]) for c in choices]


@on_every_kind
@pytest.mark.parametrize("stream", [True, False])
def test_only_content_tokens_have_logprobs(fake, client, stream):
    fake.says(thought("Hm.") + "Yes indeed\n" + call("get_time"))
    answer = ask(client, stream=stream, tools=[CLOCK], logprobs=True, top_logprobs=2)
    assert [(entry["token"], bytes(entry["bytes"]), entry["logprob"]) for entry in answer.logprobs] == [
        (word, word.encode(), logprob_of(*fake.encode(word))) for word in ("Yes", " indeed")
    ]
    (yes,) = fake.encode("Yes")
    assert [top["logprob"] for top in answer.logprobs[0]["top_logprobs"]] == [logprob_of(yes), logprob_of(yes + 1)]


@on_every_kind
def test_the_tokens_of_a_character_go_out_with_it(fake, client, kind):
    fake.says("🦜")
    answer = ask(client, logprobs=True)
    assert b"".join(bytes(entry["bytes"]) for entry in answer.logprobs) == "🦜".encode()
    known = [logprob_of(token) for token in fake.encode("🦜")]
    assert [entry["logprob"] for entry in answer.logprobs] == (
        [-9999.0] * 2 + known[2:] if kind == "llamacpp" else known
    )
    assert answer.logprobs[0]["top_logprobs"] == []


def test_a_logprob_goes_with_its_tokens_last_visible_byte(fake, client):
    fake.says("one two three four")
    fake.pause = 0.002
    assert chunks_with_text(ask(client, logprobs=True, stop="wo!")) == [
        ("one", ["one"]),
        (" t", []),
        ("wo three", [" two", " three"]),
        (" four", [" four"]),
    ]
    assert chunks_with_text(ask(client, logprobs=True, stop="wo three")) == [("one", ["one"]), (" t", [" two"])]


def test_top_logprobs_need_logprobs(client):
    assert refusal(client, top_logprobs=1)["param"] == "top_logprobs"
