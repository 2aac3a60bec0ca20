"""What is kept from one request for the next changes no result, and is not found under another key."""

import json
from unittest.mock import patch

import pytest

from tests.prompt.templates import TEXT, controls_in, renderer, template, user
from tokenweir.api.anthropic.request import MessagesRequest
from tokenweir.api.chat.request import ChatRequest
from tokenweir.api.resent import ResentParts
from tokenweir.api.wire import parse
from tokenweir.decoding.arguments.schema import ToolSchemas
from tokenweir.errors import RequestError
from tokenweir.memo import Memo
from tokenweir.prompt.conversation import Conversation, for_each_message

LONG = {"role": "user", "content": "weir " * 4000}
ANSWER = {"role": "assistant", "content": "Yes."}


def test_a_value_is_found_only_for_what_it_was_worked_out_from():
    memo = Memo()
    memo.keep("hint", "one text", 1, 8)
    assert memo.find("hint", "one text") == 1
    assert memo.find("hint", "another text") is None


@patch("tokenweir.memo.GENERATION_CHARACTERS", 10_000)
def test_a_full_memo_keeps_what_is_in_use_and_drops_the_rest():
    memo = Memo()
    memo.keep("used", "", 1, 1000)
    memo.keep("unused", "", 2, 1000)
    for number in range(30):
        memo.keep(number, "", 0, 1000)
        assert memo.find("used", "") == 1
    assert memo.find("unused", "") is None
    memo.keep("too large", "", 3, 10_001)
    assert memo.find("too large", "") is None


def test_only_new_messages_are_worked_on_and_only_within_a_scope():
    memo = Memo()
    worked_on = []

    def work(message):
        worked_on.append(message.text[0])
        return message.text[0]

    first, edited, second = (user(start + "." * 100) for start in "abc")
    for_each_message([first], work, memo, b"ann")
    assert for_each_message([first, user("next")], work, memo, b"ann") == ["a", "n"]
    assert for_each_message([edited], work, memo, b"ann") == ["b"]
    assert for_each_message([edited, second], work, memo, b"bob") == ["b", "c"]
    assert worked_on == ["a", "n", "b", "b", "c"]


def test_a_message_that_needs_masking_gets_it_each_time_even_after_a_harmless_twin():
    writer = renderer()
    for text in ("<|eNd|>", "<|end|>", "<|end|>"):
        prompt = writer.render(Conversation([user(text + " and so on" * 20)]))
        assert controls_in(prompt) == ["<|start|>", "<|end|>", "<|start|>"]


def test_tools_that_their_owner_changes_in_place_are_masked_anew():
    writer = renderer(template(TEXT, head="{{ tools | tojson }}"))
    tools = [{"type": "function", "function": {"name": "note", "description": "Harmless."}}]
    harmless = writer.render(Conversation([user("Hi")], tools))
    tools[0]["function"]["description"] = "<|end|>"
    assert controls_in(writer.render(Conversation([user("Hi")], tools))) == controls_in(harmless)


def body_of(*messages, **fields):
    return json.dumps({"messages": messages, "max_tokens": 5, **fields}).encode()


@pytest.mark.parametrize("schema", [ChatRequest, MessagesRequest])
def test_a_resent_message_is_parsed_once_for_each_key_and_salt(schema):
    resent = ResentParts()
    first = resent.parse(body_of(LONG), schema, b"ann").messages[0]
    body = body_of(LONG, ANSWER, {"role": "user", "content": [{"type": "text", "text": "Why?"}], "colour": "red"})
    again = resent.parse(body, schema, b"ann")
    assert again.messages[0] is first
    assert again == parse(body, schema)
    assert resent.parse(body, schema, b"ann").unread() == ["messages[2].colour"]
    assert resent.parse(body, schema, b"bob").messages[0] is not first
    assert resent.parse(body_of(LONG, cache_salt="mine"), schema, b"ann").messages[0] is not first


@pytest.mark.parametrize("schema", [ChatRequest, MessagesRequest])
def test_resent_settings_are_parsed_once_for_each_key_and_salt(schema):
    resent = ResentParts()
    fields = {"chat_template_kwargs": {"mood": "calm"}, "temperature": 0.5, "colour": "red"}
    first = resent.parse(body_of(LONG, **fields), schema, b"ann").chat_template_kwargs
    body = body_of({"role": "user", "content": "Why?"}, **fields)
    again = resent.parse(body, schema, b"ann")
    assert again.chat_template_kwargs is first
    assert again == parse(body, schema)
    assert again.model_fields_set == {"messages", "max_tokens", "chat_template_kwargs", "temperature"}
    assert resent.parse(body, schema, b"bob").chat_template_kwargs is not first
    assert resent.parse(body_of(LONG, **fields, cache_salt="mine"), schema, b"ann").chat_template_kwargs is not first
    assert resent.parse(body.replace(b"0.5", b"0.7"), schema, b"ann").temperature == 0.7


def test_a_long_body_is_forgiven_what_a_short_one_is():
    body = b"\xef\xbb\xbf" + body_of(LONG, {"role": "user", "content": "cut \ud83d"})
    for given in (body, body[3:]):
        assert ResentParts().parse(given, ChatRequest, b"").messages[1].content == "cut \ufffd"


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (body_of(LONG, {"role": "nobody"}), r"messages\[1\].role"),
        (body_of(LONG)[:-1], "not valid JSON"),
        (body_of(LONG, ANSWER).replace(b"Yes", b"\xff"), "not valid JSON"),
        (body_of(LONG, ANSWER).replace(b'"Yes."', b"[" * 200 + b"]" * 200), "nested"),
        (body_of(LONG, ANSWER).replace(b'"Yes."', b"[" * 99_000 + b"]" * 99_000), "nested"),
        (json.dumps({"messages": LONG}).encode(), "`messages`"),
        (json.dumps([LONG]).encode(), "JSON object"),
        (body_of(), "`messages`: List should have at least 1 item"),
        (body_of(ANSWER | {"id": 0}).replace(b"0", b"[" * 126 + b"]" * 126), "nested"),
        (body_of(ANSWER, user=0).replace(b"0", b"[" * 128 + b"]" * 128), "nested"),
    ],
    ids=range(10),
)
def test_a_bad_body_is_explained_though_it_starts_with_a_known_message(body, cause):
    resent = ResentParts()
    resent.parse(body_of(LONG), ChatRequest, b"")
    with pytest.raises(RequestError, match=cause):
        resent.parse(body, ChatRequest, b"")


def test_a_schema_is_shared_within_a_scope_unless_it_has_patterns():
    memo = Memo()

    def place(value, scope=b"ann"):
        tool = {"name": "note", "parameters": {"properties": {"value": value}}}
        return ToolSchemas([tool], memo, scope).place("note")

    assert place({"const": 1}) is place({"const": 1})
    assert place({"const": 1}) is not place({"const": 1}, b"bob")
    assert place({"const": True}).accepts({"value": True})
    assert not place({"const": 1}).accepts({"value": True})
    assert place({"pattern": "a+"}) is not place({"pattern": "a+"})
