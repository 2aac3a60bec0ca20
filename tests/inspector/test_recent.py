"""What the data routes say of replies to real clients."""

import json

import anthropic
import pytest

from tests.support.chat import CHAT
from tests.support.chat_model import END, HELLO, TEMPLATE, WEATHER, call, thought, tool
from tests.support.fake_server import FakeServer
from tests.support.gateway import entry, running_gateway, wait_until

BOOK = tool("book", seats="integer")


@pytest.fixture(scope="module")
def pair(chat_folder, tmp_path_factory):
    """The model `forgetful` has a template that drops earlier reasoning, and `naming` one that writes names."""
    template = tmp_path_factory.mktemp("template") / "forgetful.jinja"
    template.write_text(TEMPLATE.replace("if message.reasoning_content", "if message.reasoning_content and loop.last"))
    naming = template.with_name("naming.jinja")
    naming.write_text("{% for message in messages %}{{ message.name or '' }}{% endfor %}" + TEMPLATE)
    with FakeServer("vllm", chat_folder) as fake:
        models = [
            entry(fake, name="fake"),
            entry(fake, name="forgetful", chat_template=template),
            entry(fake, name="naming", chat_template=naming),
        ]
        with running_gateway(*models, recent_replies=50) as client:
            yield fake, client


def rows(client, **query):
    return client.get("/inspector/recent", params=query).json()["replies"]


def opened(client, wanted):
    (row,) = wait_until(lambda: rows(client, id=wanted))
    return client.get("/inspector/reply", params={"name": row["name"]}).json()


def answered(client, messages=HELLO, model="fake", **fields):
    response = client.post(CHAT, json={"model": model, "messages": messages, **fields})
    assert response.status_code == 200, response.text
    return opened(client, response.json()["id"])


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def test_a_broken_call_on_which_anthropics_sdk_hangs_up_is_found_by_either_id(fake, client):
    fake.says('<tool_call>\n{"name": "book", "arguments": {"seats": two}}\n</tool_call>' + " more" * 50)
    fake.pause = 0.02
    tools = [{"name": "book", "input_schema": BOOK["function"]["parameters"]}]
    with (
        anthropic.Anthropic(base_url=client.url, api_key="none", timeout=10) as sdk,
        sdk.messages.stream(model="fake", max_tokens=999, messages=HELLO, tools=tools) as stream,
        pytest.raises(ValueError, match=r"(?i)json|expected"),
    ):
        stream.until_done()
    reply = opened(client, stream.request_id)
    assert reply["client_left"]
    assert reply["has_fault"]
    assert reply["calls"][0]["fault"].startswith("Malformed")
    assert opened(client, stream.current_message_snapshot.id)["name"] == reply["name"]


@pytest.mark.parametrize(
    ("output", "words"),
    [
        (call("cancel"), "no tool of this name"),
        (call("book"), '"seats" is a required property'),
        (call("book", seats="many"), "in `seats`"),
    ],
)
def test_a_call_that_cannot_be_run_is_a_fault(fake, client, output, words):
    fake.says(output)
    reply = answered(client, tools=[BOOK])
    assert words in reply["calls"][0]["fault"]
    assert rows(client, faults="true")[0]["name"] == reply["name"]
    assert opened(client, reply["message"]["tool_calls"][0]["id"])["name"] == reply["name"]


@pytest.mark.parametrize("is_strict", [False, True])
def test_a_plain_reading_is_told_once_and_is_no_fault(fake, client, is_strict):
    fake.says(call("book", seats="2"))
    reply = answered(client, tools=[{**BOOK, "function": BOOK["function"] | {"strict": is_strict}}])
    assert [remark["kind"] for remark in reply["remarks"]] == ["reading"]
    assert not reply["has_fault"]


def test_only_the_json_answer_is_drawn_as_content(fake, client):
    free, answer = fake.encode(thought("Hm.") + "Well" + END), fake.encode('{"a": "b"}, and' + END)
    fake.model = lambda asked: answer if asked.schema else free
    tokens = answered(client, response_format={"type": "json_object"})["tokens"]
    assert tokens[-1]["spans"][-1] == ["dropped", ","]


def two_turns(fake, client, topic, model="fake"):
    """The history for a third."""
    history = [user(f"Tell me of {topic}")]
    for number in ("One", "Two"):
        fake.says(thought("Hm.") + f"{number} of {topic}.")
        reply = answered(client, history, model)
        history += [assistant(f"{number} of {topic}."), user(f"After {number}?")]
    return history, reply


def test_a_prompt_that_extends_its_conversations_last_has_lost_nothing(fake, client):
    history, second = two_turns(fake, client, "oaks")
    two_turns(fake, client, "elms")
    assert second["parting"] is None
    assert answered(client, history)["parting"] is None
    assert answered(client, [*history[:-1], user("Another branch")])["parting"] is None
    assert answered(client, [user("Tell me of oaks"), user("and more")])["parting"] is None


@pytest.mark.parametrize("position", range(4))
def test_an_edit_is_named_by_its_message(fake, client, position):
    history, _ = two_turns(fake, client, f"tree {position}")
    history[position]["content"] = "Edited"
    reply = answered(client, history)
    assert reply["parting"]["cause"] == "edit"
    assert f"message {position + 1} " in reply["parting"]["reason"]
    assert reply["parting"]["now"].startswith("Edited")
    assert reply["prompt"][reply["parting"]["position"]]["id"] == fake.encode("Edited")[0]


def test_a_changed_name_is_an_edit(fake, client):
    history, _ = two_turns(fake, client, "limes", model="naming")
    history[2]["name"] = "ann"
    parting = answered(client, history, "naming")["parting"]
    assert parting["cause"] == "edit"
    assert "message 3 " in parting["reason"]


def test_a_client_that_names_the_assistant_is_not_blamed_for_the_template(fake, client):
    fake.says(thought("Hm.") + "Elder.")
    answered(client, [user("Name a shrub")], "forgetful")
    history = [
        user("Name a shrub"),
        assistant("Elder.") | {"name": "gardener", "reasoning_content": "Hm."},
        user("Go on"),
    ]
    assert answered(client, history, "forgetful")["parting"]["cause"] == "template"


def test_changed_tools_are_named(fake, client):
    history, second = two_turns(fake, client, "firs")
    parting = answered(client, history, tools=[WEATHER])["parting"]
    assert parting["cause"] == "tools"
    assert parting["position"] == 1
    assert parting["lost"] == len(second["prompt"]) + len(second["tokens"]) - 2  # nor is the end token expected


def test_a_template_that_drops_reasoning_is_named(fake, client):
    _, second = two_turns(fake, client, "yews", model="forgetful")
    assert second["parting"]["cause"] == "template"
    assert second["parting"]["was"].startswith("<think>")
    assert second["parting"]["now"].startswith("One of yews")


def test_a_key_cannot_open_anothers_reply_nor_be_compared_with_it(fake):
    with running_gateway(entry(fake), api_keys=["ann", "bob"], recent_replies=5) as client:
        client.headers["x-api-key"] = "ann"
        name = answered(client, [user("A secret")])["name"]
        client.headers["x-api-key"] = "bob"
        assert client.get("/inspector/reply", params={"name": name}).status_code == 404
        assert answered(client, [user("A guess"), assistant("Hi there."), user("Well?")])["parting"] is None


@pytest.mark.parametrize(
    "parameters",
    [
        None,
        {"$ref": "#/nowhere"},
        {"type": "dict", "properties": {"a": {"type": "str", "required": True}}},
        {"properties": {"a": {"pattern": "("}}},
        {"properties": {"a": {"type": "integer"}}},
        {"type": "string"},
    ],
)
@pytest.mark.parametrize("value", ['"\\ud800"', "1e999", "9" * 500], ids=["surrogate", "infinite", "long"])
def test_no_odd_schema_or_value_keeps_a_reply_from_being_shown(fake, client, parameters, value):
    fake.says(f'<tool_call>\n{{"name": "f", "arguments": {{"a": {value}}}}}\n</tool_call>')
    reply = answered(client, tools=[{"type": "function", "function": {"name": "f", "parameters": parameters}}])
    assert len(reply["calls"]) == 1


def test_the_records_of_faults_are_the_replies_that_are_listed_as_faults(fake, tmp_path):
    file = tmp_path / "records.jsonl"
    strict = {**BOOK, "function": BOOK["function"] | {"strict": True}}
    cases = {
        "sound": (call("book", seats=2), BOOK),
        "plain-reading": (call("book", seats="2"), strict),
        "unknown-tool": (call("cancel"), BOOK),
        "invalid": (call("book", seats="many"), BOOK),
        "slip": (call("Book", seats=2), BOOK),
    }
    with running_gateway(entry(fake), recent_replies=9, records_file=file, records="faults") as client:
        for name, (output, offered) in cases.items():
            fake.says(output)
            client.headers["x-request-id"] = name
            answered(client, tools=[offered])
        assert [row["id"] for row in rows(client, faults="true")] == ["slip", "invalid", "unknown-tool"]
        wait_until(lambda: file.exists() and '"id":"slip"' in file.read_text())
    assert [json.loads(line)["id"] for line in file.read_text().splitlines()] == ["unknown-tool", "invalid", "slip"]
