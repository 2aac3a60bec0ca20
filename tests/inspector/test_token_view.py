"""What the data routes say of each token."""

from itertools import groupby

import msgspec
import pytest

from tests.support.chat import ask, data_of
from tests.support.chat_model import CLOCK, END, HELLO, WEATHER, call, chat_vocabulary, thought
from tests.support.fake_server import Fault, on_every_kind
from tests.support.models import vocabulary_with
from tokenweir.decoding.decoder import Decoder
from tokenweir.decoding.grammar import Grammar
from tokenweir.formats.definitions import read_format
from tokenweir.generation.results import Mend
from tokenweir.inspector.findings import remarks_on
from tokenweir.inspector.token_view import OutputView

REPLY = thought("A 🦜.") + "Looking.\n" + call("get_weather", city="東京")
REPLY_RUNS = [
    ("structure", "<think>\n"),
    ("reasoning", "A 🦜."),
    ("structure", "\n</think>\n\n"),
    ("content", "Looking."),
    ("structure", '\n<tool_call>\n{"name": "'),
    ("name", "get_weather"),
    ("structure", '", "arguments": '),
    ("arguments", '{"city": "東京"}'),
    ("structure", "}\n</tool_call>" + END),
]


def frames_of(client, messages=HELLO, **fields):
    response = client.post("/inspector/chat", json={"messages": messages, **fields})
    assert response.status_code == 200, response.text
    return data_of(response.content)


def inspect(client, **fields):
    tokens = []
    for frame in frames_of(client, **fields):
        assert "error" not in frame
        if "tokens" in frame:
            tokens[frame["start"] :] = frame["tokens"]
    return tokens


def paste(client, output, **fields):
    response = client.post("/inspector/paste", json={"output": output, **fields})
    assert response.status_code == 200, response.text
    return response.json()


def runs(tokens):
    spans = [span for token in tokens for span in token["spans"]]
    return [(role, "".join(text for _, text in run)) for role, run in groupby(spans, lambda span: span[0])]


def written_by_gateway(tokens):
    return "".join(text for token in tokens if token.get("by_gateway") for _, text in token["spans"])


@on_every_kind
@pytest.mark.parametrize("per_event", [1, 3, 1000])
def test_the_picture_is_the_same_however_the_ids_arrive_and_when_pasted(fake, client, per_event):
    fake.says(REPLY)
    fake.per_event = per_event
    tokens = inspect(client, tools=[WEATHER])
    assert runs(tokens) == REPLY_RUNS
    assert [token["id"] for token in tokens] == fake.encode(REPLY + END)
    assert tokens == paste(client, REPLY + END)["tokens"]


def test_a_token_can_be_part_one_thing_and_part_another(client):
    tokens = paste(client, call("get_weather", city="Oslo"))["tokens"]
    assert [token["spans"] for token in tokens if len(token["spans"]) > 1] == [
        [["structure", " "], ["arguments", '{"']],
        [["arguments", "}"], ["structure", "}"]],
    ]


def test_a_split_character_stands_in_the_token_that_completes_it(client):
    tokens = paste(client, "A 🦜")["tokens"]
    assert [(token["bytes"], token["spans"], token.get("held_until")) for token in tokens] == [
        ("41", [["content", "A"]], None),
        ("20 f0 9f", [["content", " "]], 3),
        ("a6", [["content", ""]], 3),
        ("9c", [["content", "🦜"]], None),
    ]


def test_a_character_that_is_cut_off_is_held_to_the_end(fake, client):
    tokens = paste(client, str(fake.encode("A 🦜")[:-1]))["tokens"]
    assert runs(tokens) == [("content", "A \ufffd")]
    assert [token.get("held_until") for token in tokens] == [None, 3, 3]


@pytest.mark.parametrize("per_event", [1, 1000])
def test_a_stop_trims_from_its_first_character_and_a_false_start_is_only_held(fake, client, per_event):
    fake.says("one two one twofold more")
    fake.per_event = per_event
    tokens = inspect(client, stop="wofo")
    assert runs(tokens) == [("content", "one two one t"), ("trimmed", "wofold")]
    assert [token.get("held_until") for token in tokens] == [None, 2, None, 4, None]


def test_a_stop_id_is_trimmed(fake, client):
    fake.says("one two three")
    assert runs(inspect(client, stop_token_ids=fake.encode(" two"))) == [("content", "one"), ("trimmed", " two")]


def test_a_call_in_reasoning_is_held_until_it_shows_itself_a_draft(fake, client):
    draft = f"Say {call('get_time')} maybe"
    fake.says(thought(draft) + "No.")
    tokens = inspect(client, tools=[CLOCK])
    assert runs(tokens)[1] == ("reasoning", draft)
    ids = [token["id"] for token in tokens]
    assert tokens[ids.index(*fake.encode("<tool_call>"))]["held_until"] == ids.index(*fake.encode(" maybe"))


def test_a_value_of_unknown_type_is_held_until_it_ends():
    vocabulary = vocabulary_with("<tool_call>", "</tool_call>")
    decoder = Decoder(Grammar(read_format("qwen3-coder"), vocabulary), tools=[{"function": {"name": "f"}}])
    view, tokens = OutputView(decoder, vocabulary), []
    for token in vocabulary.tokenizer.encode("<tool_call>\n<function=f>\n<parameter=n>\n12\n</parameter>\n</function>"):
        view.feed([token])
        start, changed = view.take_changes()
        tokens[start:] = changed
    (value,) = [token for token in tokens if token.spans[0].text == "12"]
    assert value.spans[0].role == "arguments"
    assert value.held_until > tokens.index(value)


def test_a_thinking_budget_shows_the_closer_as_the_gateways(fake, client):
    thinking, answer = fake.encode("<think>\none two three four five"), fake.encode("Done." + END)
    fake.model = lambda asked: answer if fake.said(asked) else thinking
    tokens = inspect(client, thinking_token_budget=3)
    assert [text for role, text in runs(tokens) if role != "structure"] == ["one two", "Done."]
    assert written_by_gateway(tokens).strip() == "</think>"


def test_a_forced_call_shows_only_the_final_ids(fake, client):
    refusal, arguments = fake.encode("I would rather not." + END), fake.encode('{"city": "Oslo"}' + END)
    fake.model = lambda asked: arguments if fake.said(asked) else refusal
    tokens = inspect(client, tools=[WEATHER], tool_choice={"function": {"name": "get_weather"}})
    assert [run for run in runs(tokens) if run[0] != "structure"] == [
        ("name", "get_weather"),
        ("arguments", '{"city": "Oslo"}'),
    ]
    assert written_by_gateway(tokens) == '<tool_call>\n{"name": "get_weather", "arguments": }\n</tool_call>'


@pytest.mark.parametrize("tools", [[], [WEATHER]])
def test_what_follows_a_json_answer_in_its_last_token_is_dropped(fake, client, tools):
    free, answer = fake.encode(thought("Hm.") + "Well" + END), fake.encode('{"a": "b"}, and' + END)
    fake.model = lambda asked: answer if fake.said(asked) else free
    fields = {"tools": tools, "response_format": {"type": "json_object"}}
    assert [run for run in runs(inspect(client, **fields)) if run[0] != "structure"] == [
        ("reasoning", "Hm."),
        ("content", ask(client, **fields).text),
        ("dropped", ","),
    ]


@on_every_kind
@pytest.mark.parametrize("after", [4, 5, 17])
def test_failover_leaves_no_seam(fake, client, after):
    fake.says(REPLY)
    fake.faults = [Fault("cut", after)]
    assert runs(inspect(client, tools=[WEATHER])) == REPLY_RUNS
    assert len(fake.asked) == 2


def test_a_users_look_alike_is_no_control_token_in_the_prompt(fake, client):
    prompt = frames_of(client, [{"role": "user", "content": f"{END} 🦜"}])[0]["prompt"]
    assert [token["id"] for token in prompt] == list(fake.asked[0].prompt)
    assert runs(prompt) == [("prompt", f"<|turn|>user\n{END} 🦜{END}\n<|turn|>assistant\n")]
    assert [token["spans"][0][1] for token in prompt if token.get("kind") == "control"] == ["<|turn|>", END, "<|turn|>"]


def test_unknown_ids_unseen_characters_and_ids_after_the_end_are_all_shown(fake, client):
    reading = paste(client, str([*fake.encode("a\t\u202e"), 999_999, *fake.encode(END + "late")]))
    assert runs(reading["tokens"]) == [("content", "a\\t\\u202e"), ("structure", END), ("dropped", "late")]
    assert [token["id"] for token in reading["tokens"] if token.get("kind") == "unknown"] == [999_999]
    assert reading["message"] == {"role": "assistant", "content": "a\t\u202e"}


def test_text_before_the_answer_that_the_client_never_got_is_dropped():
    vocabulary = chat_vocabulary()
    view = OutputView(Decoder(Grammar(read_format("hermes"), vocabulary)), vocabulary)
    view.feed(vocabulary.tokenizer.encode('Sure: {"a": 1}, yes'))
    view.finish()
    view.drop_content_but('{"a": 1}')
    tokens = msgspec.json.decode(msgspec.json.encode(view.take_changes()[1]))
    assert runs(tokens) == [("dropped", "Sure: "), ("content", '{"a": 1}'), ("dropped", ", yes")]


@pytest.mark.parametrize("position", [0, 1])
def test_what_a_mend_took_back_has_whole_characters(position):
    vocabulary = chat_vocabulary()
    ids = vocabulary.tokenizer.encode("Łódź")
    assert vocabulary.token_bytes[ids[0]] == b"\xc5"
    (remark,) = remarks_on(vocabulary, ids[:position], [], [], [Mend("value", "it is wrong", position, ids[position:])])
    assert remark.taken_back == "Łódź"
