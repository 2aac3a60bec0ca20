"""All that a request holds is read, refused by name, or reported."""

import json
from base64 import b64encode

import pytest

from tests.api import test_messages as messages
from tests.api.test_responses import ROUTE, TOOLS, kinds, stream
from tests.support.chat import refusal
from tests.support.chat_model import HELLO, WEATHER, call, thought
from tokenweir.api.anthropic.request import MessagesRequest
from tokenweir.api.chat.request import ChatRequest
from tokenweir.api.responses.request import ResponsesRequest
from tokenweir.api.wire import validate

PNG = "iVBORw0KGgoAAAANSUhEUgAAACAAAAAgAQAAAABbAUdZAAAAD0lEQVR42mP4DwQMg5cAANrpf4Em8vpjAAAAAElFTkSuQmCC"
NOTES = b64encode("Tide at nöön.".encode()).decode()
PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "JVBERi0xLjQ="}}
USE = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "get_weather", "input": {}}]}
RESULT = {"type": "tool_result", "tool_use_id": "a", "content": "sun"}
SEARCH = {"type": "web_search_20250305", "name": "web_search"}
TIDES = {"name": "tides", "input_schema": {"type": "object"}}
REMINDER = "<system-reminder>\nNo tasks.\n</system-reminder>"


def user(*content):
    return {"role": "user", "content": list(content)}


def text(words, **others):
    return {"type": "text", "text": words, **others}


def read(schema, **body):
    return validate(body, schema).generation().conversation


def messages_refusal(client, **fields):
    response = client.post(messages.ROUTE, json={"messages": HELLO, **fields})
    assert response.status_code == 400
    return response.json()["error"]


def names(tools):
    return [tool["function"]["name"] for tool in tools]


def roles(conversation):
    return [message.role for message in conversation.messages]


@pytest.mark.parametrize(
    ("schema", "body", "places"),
    [
        (ChatRequest, {"messages": HELLO, "user": "u", "store": True, "echo": False, "tools": [WEATHER]}, []),
        (
            ChatRequest,
            {"messages": HELLO, "temprature": 0, "reasoning": {"efort": "low"}},
            ["temprature", "reasoning.efort"],
        ),
        (ChatRequest, {"messages": [*HELLO, *[user(text("a", foo=1))] * 3]}, ["messages[1].content[0].foo"]),
        (ChatRequest, {"messages": HELLO, "tools": [WEATHER | {"defer_loading": True}]}, ["tools[0].defer_loading"]),
        (ChatRequest, {"messages": [user({"type": "input_audio"}), *HELLO]}, ["messages[0].content[0]"]),
        (
            MessagesRequest,
            {"messages": [user(text("a", cache_control={"type": "ephemeral"}))], "metadata": {"a": 1}},
            [],
        ),
        (MessagesRequest, {"messages": [user(text("a", title="b"))]}, ["messages[0].content[0].title"]),
        (MessagesRequest, {"messages": [*HELLO, USE, user(RESULT, PDF)]}, ["messages[2].content[1]"]),
        (MessagesRequest, {"messages": HELLO, "tools": [TIDES, SEARCH]}, ["tools[1]"]),
        (
            MessagesRequest,
            {"messages": HELLO, "context_management": {"edits": [{"type": "x"}]}},
            ["context_management.edits[0]"],
        ),
        (ResponsesRequest, {"input": "a", "include": ["reasoning.encrypted_content"], "truncation": "disabled"}, []),
        (
            ResponsesRequest,
            {"input": "a", "truncation": "auto", "text": {"verbosity": "low"}},
            ["truncation", "text.verbosity"],
        ),
        (
            ResponsesRequest,
            {"input": "a", "tools": [*TOOLS, {"type": "mcp"}, {"type": "mcp"}]},
            ["tools[1]", "tools[2]"],
        ),
        (
            ResponsesRequest,
            {"input": [*HELLO, {"type": "program"}, {"type": "reasoning_deadline"}]},
            ["input[1]", "input[2]"],
        ),
        (ResponsesRequest, {"input": [{"type": "compaction", "encrypted_content": "gAAA"}]}, ["input[0]"]),
    ],
)
def test_what_is_not_read_is_named_by_its_place(schema, body, places):
    request = validate(body, schema)
    request.generation()
    assert request.unread() == places


def test_an_unknown_key_does_not_count_as_a_field_that_is_set():
    assert validate({"messages": HELLO, "seed": 1}, MessagesRequest).model_fields_set == {"messages"}


def test_hosted_tools_alone_or_forced_are_refused(client):
    hosted = {"type": "web_search"}
    assert "web_search" in refusal(client, route=ROUTE, input="a", tools=[hosted])["message"]
    assert refusal(client, route=ROUTE, input="a", tools=[*TOOLS, hosted], tool_choice=hosted)["param"] == "tool_choice"
    forced = {"tools": [TIDES, SEARCH], "tool_choice": {"type": "tool", "name": "web_search"}}
    for fields in ({"tools": [SEARCH]}, forced):
        assert "web_search_20250305" in messages_refusal(client, **fields)["message"]


def test_a_continued_thread_is_refused_with_the_code_on_which_clients_send_it_all(client):
    error = messages_refusal(client, thread={"type": "continue", "previous_message_id": "m"})
    assert error["details"] == {"error_code": "thread_unsupported_request"}


@pytest.mark.parametrize(
    ("tool", "arguments", "field", "output", "shown"),
    [
        (
            "shell",
            {"commands": ["ls"]},
            "action",
            [{"stdout": "a\nb", "outcome": {"exit_code": 2}}],
            "a\nb\n[exit code 2]",
        ),
        ("local_shell", {"command": ["ls"]}, "action", "a.txt", "a.txt"),
        ("apply_patch", {"type": "create_file", "path": "a", "diff": "+b"}, "operation", "Made.", "Completed.\nMade."),
    ],
)
def test_openais_client_tools_are_called_and_answered_in_their_own_items(
    fake, client, tool, arguments, field, output, shown
):
    written = f"<tool_call>\n{json.dumps({'name': tool, 'arguments': arguments})}\n</tool_call>"
    fake.says(written)
    (item,) = stream(client, tools=[{"type": tool}])[-1]["response"]["output"]
    assert item["type"] == f"{tool}_call"
    assert item[field].items() >= arguments.items()
    result = {"type": f"{tool}_call_output", "call_id": item["call_id"], "output": output}
    stream(client, tools=[{"type": tool}], input=[*HELLO, item, result])
    assert f"{written}<|end|>\n<|turn|>tool\n{shown}<|end|>" in fake.last_prompt


def test_anthropics_client_tools_get_their_schemas(fake, client):
    fake.says(call("bash", command="ls"))
    editor = {"type": "text_editor_20250728", "name": "str_replace_based_edit_tool"}
    (use,) = messages.whole(client, tools=[{"type": "bash_20250124", "name": "bash"}, editor]).content
    assert use.input == {"command": "ls"}
    assert "old_str" in fake.last_prompt


def test_a_deferred_tool_comes_with_the_result_that_finds_it():
    tools = [*messages.TOOLS, TIDES | {"defer_loading": True}]
    assert names(read(MessagesRequest, messages=HELLO, tools=tools).all_tools) == ["get_weather"]
    found = RESULT | {"content": [{"type": "tool_reference", "tool_name": "tides"}]}
    conversation = read(MessagesRequest, messages=[*HELLO, USE, user(found), USE, user(found)], tools=tools)
    assert names(conversation.tools) == ["get_weather"]
    assert [names(message.added_tools) for message in conversation.messages] == [[], [], ["tides"], [], []]


def test_a_deferred_tool_that_nothing_could_find_is_offered():
    tools = [*messages.TOOLS, TIDES | {"defer_loading": True}, {"type": "tool_search_tool_bm25", "name": "find"}]
    assert names(read(MessagesRequest, messages=HELLO, tools=tools).tools) == ["get_weather", "tides"]
    deferred = [TOOLS[0] | {"defer_loading": True}]
    assert names(read(ResponsesRequest, input="a", tools=deferred).tools) == ["get_weather"]
    search = {"type": "tool_search", "execution": "client"}
    assert names(read(ResponsesRequest, input="a", tools=[*deferred, search]).tools) == ["tool_search"]


def test_a_tool_that_is_added_later_is_shown_in_place_and_can_be_called(fake, client):
    fake.says(call("get_weather", city="Oslo"))
    history = [*HELLO, {"role": "assistant", "content": "Hi."}, {"role": "user", "content": "Rain?"}]
    events = stream(client, input=[*history, {"type": "additional_tools", "role": "developer", "tools": TOOLS}])
    assert events[-1]["response"]["output"][0]["name"] == "get_weather"
    assert "get_weather" in fake.last_prompt


def test_blocks_withdraw_and_add_tools_and_a_cleared_message_is_hidden():
    removal = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "get_weather"}}
    addition = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": TIDES}}
    change = {"role": "system", "content": [text("Hurry."), removal, addition], "clear_at": "next_user_message"}
    conversation = read(MessagesRequest, messages=[*HELLO, change], tools=messages.TOOLS)
    assert names(conversation.all_tools) == ["tides"]
    assert conversation.messages[-1].text == "Hurry."
    later = read(MessagesRequest, messages=[*HELLO, change, *HELLO], tools=messages.TOOLS)
    assert names(later.all_tools) == ["tides"]
    assert all("Hurry." not in message.text for message in later.messages)


def test_a_configuration_update_sets_the_effort_the_format_and_the_tools():
    schema = {"type": "object", "required": ["a"]}
    update = {"type": "configuration_update", "reasoning": {"effort": "high"}}
    update["text"] = {"format": {"type": "json_schema", "name": "a", "schema": schema}}
    reference = {"type": "function", "name": "get_weather"}
    items = [*HELLO, update | {"tools": {"remove": [reference]}}]
    request = validate({"input": items, "tools": TOOLS}, ResponsesRequest).generation()
    assert request.answer.schema == schema
    assert request.conversation.effort == "high"
    assert request.conversation.all_tools == []
    restoring = {"type": "configuration_update", "tools": {"add": [reference]}}
    assert read(ResponsesRequest, input=[*items, restoring], tools=TOOLS).all_tools == [WEATHER]


def test_a_compaction_block_replaces_the_turns_before_it():
    turn = {"role": "assistant", "content": [{"type": "compaction", "content": "We chose Oban."}, text("Next?")]}
    conversation = read(MessagesRequest, system="Be brief.", messages=[*HELLO, turn, user(text("Book."))])
    assert roles(conversation) == ["system", "user", "assistant", "user"]
    assert conversation.messages[1].text.endswith("We chose Oban.")


@pytest.mark.parametrize(
    ("schema", "part"),
    [
        (ChatRequest, {"type": "file", "file": {"filename": "log", "file_data": f"data:text/plain;base64,{NOTES}"}}),
        (ResponsesRequest, {"type": "input_file", "filename": "log", "file_data": NOTES}),
        (MessagesRequest, {"type": "document", "title": "log", "source": {"type": "base64", "data": NOTES}}),
        (
            MessagesRequest,
            {"type": "document", "context": "log", "source": {"type": "content", "content": "Tide at nöön."}},
        ),
        (MessagesRequest, {"type": "search_result", "source": "log", "content": [text("Tide at nöön.")]}),
    ],
)
def test_a_text_file_is_read_with_its_name(schema, part):
    (message,) = read(schema, messages=[user(part)], input=[user(part)]).messages
    assert message.text.endswith(": log\nTide at nöön.")


@pytest.mark.parametrize(
    "data", [[{"port": "Oban"}], [1, [2]], [{"type": "file", "name": "a"}], [{"text": "a", "by": "b"}], 7]
)
def test_a_result_that_is_data_is_shown_as_json(data):
    output = {"type": "function_call_output", "call_id": "a", "output": data}
    assert json.loads(read(ResponsesRequest, input=[output]).messages[0].text) == data
    assert json.loads(read(MessagesRequest, messages=[user(RESULT | {"content": data})]).messages[0].text) == data
    assert json.loads(read(ChatRequest, messages=[{"role": "tool", "content": data}]).messages[0].text) == data


def test_an_mcp_image_is_an_image_in_every_api():
    content = [{"type": "image", "data": PNG, "mimeType": "image/png"}]
    for conversation in (
        read(ChatRequest, messages=[{"role": "tool", "content": content}]),
        read(ResponsesRequest, input=[{"type": "function_call_output", "output": {"content": content}}]),
        read(MessagesRequest, messages=[user(RESULT | {"content": content})]),
    ):
        assert [image.base64 for image in conversation.images] == [PNG]


@pytest.mark.parametrize(
    ("beside", "after"),
    [
        ([text(REMINDER)], ["system"]),
        ([text(REMINDER), PDF], ["system"]),
        ([PDF], []),
        ([text(REMINDER), text("Stop that.")], ["user"]),
        ([text(f"{REMINDER}Stop that.{REMINDER}")], ["user"]),
        ([text("<system-reminder>The user sent the following message: stop</system-reminder>")], ["user"]),
    ],
)
def test_only_the_users_own_words_end_a_tool_loop(beside, after):
    assert roles(read(MessagesRequest, messages=[*HELLO, USE, user(RESULT, *beside)]))[2:] == ["tool", *after]


def test_a_relayed_reminder_is_a_note_too():
    assert roles(read(ChatRequest, messages=[{"role": "tool", "content": "a"}, user(REMINDER)])) == ["tool", "system"]


@pytest.mark.parametrize("gap", ["\n", "", " "])
def test_a_relayed_billing_line_is_dropped(gap):
    system = f"x-anthropic-billing-header: cc_version=2.1; cch=1a2b;{gap}You help."
    assert read(ChatRequest, messages=[{"role": "system", "content": system}, *HELLO]).messages[0].text == "You help."
    assert read(ResponsesRequest, instructions=system, input="a").messages[0].text == "You help."


def test_a_request_can_keep_earlier_reasoning():
    conversation = read(ChatRequest, messages=HELLO, thinking={"type": "enabled", "clear_thinking": False})
    assert conversation.template_kwargs["clear_thinking"] is False


def test_thinking_that_was_not_asked_for_has_no_block(fake, client):
    fake.model = lambda asked: fake.encode(thought("Hm.") + "Oban.<|end|>")
    assert [block.type for block in messages.whole(client).content] == ["text"]
    assert [event["index"] for event in messages.stream(client) if event["type"] == "content_block_start"] == [0]


def test_reasoning_streams_as_a_summary_for_those_who_ask(fake, client):
    fake.says(thought("Hm.") + "Oban.")
    events = stream(client, reasoning={"summary": "auto"})
    assert kinds(events)[2:8] == [
        *("output_item.added", "reasoning_summary_part.added", "reasoning_summary_text.delta"),
        *("reasoning_summary_text.done", "reasoning_summary_part.done", "output_item.done"),
    ]
    assert events[-1]["response"]["output"][0]["summary"] == [{"type": "summary_text", "text": "Hm."}]


def test_responses_take_the_chat_routes_sampling_fields_and_stops(fake, client):
    assert validate({"input": "a", "seed": 7, "min_p": 0.1}, ResponsesRequest).sampling() == {"seed": 7, "min_p": 0.1}
    fake.says("One END two")
    assert stream(client, stop="END")[-1]["response"]["output"][0]["content"][0]["text"] == "One "
