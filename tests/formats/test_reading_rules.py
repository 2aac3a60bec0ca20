"""The reading rules of docs/formats.md, by example."""

import pytest

from tests.formats.reading import Read, Reader, reader
from tests.formats.vocabularies import plain
from tokenweir.decoding.arguments.tags import MAX_DEPTH, MAX_UNTYPED
from tokenweir.decoding.calls import MAX_BEFORE_NAME
from tokenweir.decoding.decoder import DecoderSettings
from tokenweir.decoding.events import CallStart, fold
from tokenweir.decoding.format import Calls, Delimiters, Format, Start
from tokenweir.decoding.transcript import MAX_DRAFT

hermes, coder, dsml = reader("hermes"), reader("qwen3-coder"), reader("deepseek-v4")
PING = '<tool_call>\n{"name": "ping", "arguments": {}}\n</tool_call>'
PINGED, SAVED = [("ping", {})], [("save", {"text": "hi"})]


def coder_call(key, value):
    return f"<tool_call>\n<function=save>\n<parameter={key}>\n{value}\n</parameter>\n</function>\n</tool_call>"


class TestWhitespace:
    def test_line_breaks_beside_a_marker_are_dropped_and_all_else_is_kept(self):
        assert hermes.read(f"<think>\n\n a \n\n</think>\n\n\n  b \n\n{PING}\n") == Read(" a ", "  b ", PINGED)

    def test_an_answer_keeps_its_own_edges(self):
        assert hermes.read("\n a\n\n") == Read(text="\n a\n\n")

    def test_blank_text_beside_calls_is_no_text(self):
        assert hermes.read(f" \n{PING} \t{PING}  ") == Read(calls=PINGED * 2)

    def test_a_raw_value_loses_only_the_formats_own_padding(self):
        assert coder.read(coder_call("text", "\n a \n")).calls == [("save", {"text": "\n a \n"})]


class TestUnfinishedCalls:
    @pytest.mark.parametrize("finish", ["stop", "length"])
    def test_cut_off_arguments_stay_cut_off(self, finish):
        read = hermes.read(PING, '<tool_call>{"name": "save", "arguments": {"text": "h', finish=finish)
        assert read == Read(calls=[*PINGED, ("save", '{"text": "h')], finish=finish)

    def test_tags_are_closed_for_the_model_only_if_it_ended_the_turn_itself(self):
        output = "<tool_call>\n<function=save>\n<parameter=text>\nhi\n</parameter>\n"
        assert coder.read(output) == Read(calls=SAVED)
        assert coder.read(output, finish="length") == Read(calls=[("save", '{"text": "hi"')], finish="length")


@pytest.mark.parametrize(
    ("format", "output"),
    [
        ("hermes", '<tool_call>\n{"name": "save", "arguments": {"text": "hi"}}'),
        ("hermes", '<tool_call>\n{"name": "save", "arguments": {"text": "hi"}\n</tool_call>'),
        ("hermes", '<tool_call>\n{"name": "save", "arguments": {"text": "hi"}}}]\n</tool_call>'),
        ("hermes", '<tool_call>{"arguments": {"text": "hi"}, "name": "save"}</tool_call>'),
        ("hermes", '<tool_call>{"name": "save", "parameters": {"text": "hi"}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "save", "arguments": "{\\"text\\": \\"hi\\"}"}</tool_call>'),
        ("hermes", '<tool_call>{"name": "save", "text": "hi"}</tool_call>'),
        ("hermes", '<tool_call>{"id": 1, "name": " save", "x": [], "arguments": {"text": "hi"}, "y": 2}</tool_call>'),
        ("hermes", '<tool_call>{"text": "hi", "name": "save"}</tool_call>'),
        ("hermes", '<tool_call>{"name": "save", "input": {"text": "hi"}}</tool_call>'),
        ("mistral", '[TOOL_CALLS]save[ARGS]"{\\"text\\": \\"hi\\"}"'),
        ("harmony", '<|channel|>commentary to=save <|constrain|>json<|message|>{"text": "hi"}'),
        ("kimi", '<|tool_call_begin|>functions.save<|tool_call_argument_begin|>{"text": "hi"}<|tool_call_end|>'),
        ("qwen3-coder", "<function=save>\n<parameter=text>\nhi\n</parameter>\n</function>\n</tool_call>"),
        ("qwen3-coder", "<tool_call><function=save><parameter=text>hi</parameter></function></tool_call>"),
        ("qwen3-coder", "<tool_call>\n<function=save>\n<parameter=text>\nhi</function>\n</tool_call>"),
        ("qwen3-coder", '<tool_call>\n<function=save>\n{"text": "hi"}\n</function>\n</tool_call>'),
        ("minimax-m2", '<invoke name="save">\n<parameter name="text">hi</parameter>\n</invoke>'),
        ("nemotron-v2", '<TOOLCALL>[{"name": "save", "arguments": {"text": "hi"}},]</TOOLCALL>'),
        ("lfm2", '<|tool_call_start|>[save(text="""hi""",)]<|tool_call_end|>'),
        ("gemma4", '<|tool_call>call:save{"text": "hi"}<tool_call|>'),
        ("llama3", '<|python_tag|>{"type": "function", "name": "save", "parameters": {"text": "hi"}}'),
        ("harmony", ' to=functions.save<|channel|>analysis code<|message|>{"text": "hi"}'),
    ],
)
def test_a_slip_that_leaves_no_doubt_is_forgiven(format, output):
    assert reader(format).read(output) == Read(calls=SAVED)


@pytest.mark.parametrize(
    ("members", "arguments"),
    [
        ('"id": 5, "q": "x"', {"id": 5, "q": "x"}),
        ('"id": 5', {"id": 5}),
        ('"id": "call_1", "arguments": {"q": "x"}', {"q": "x"}),
        ('"args": ["-l"], "q": "x"', {"args": ["-l"], "q": "x"}),
        ('"args": {"args": ["-l"]}', {"args": ["-l"]}),
    ],
)
def test_an_argument_beside_the_name_may_be_called_like_a_part_of_the_envelope(members, arguments):
    tools = [{"name": "get", "parameters": {"properties": {"id": {}, "q": {}, "args": {}}}}]
    assert hermes.read(f'<tool_call>{{"name": "get", {members}}}</tool_call>', tools=tools).calls == [
        ("get", arguments)
    ]


def test_a_python_expression_stays_whole_as_a_string():
    read = reader("lfm2").read("<|tool_call_start|>[save(options=dict(a=1, b=(2)), text='x')]<|tool_call_end|>")
    assert read == Read(calls=[("save", {"options": "dict(a=1, b=(2))", "text": "x"})])


def test_an_analysis_channel_with_more_in_its_header_is_still_reasoning():
    output = "<|channel|>analysis <|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Hi"
    assert reader("harmony").read(output) == Read("Hm.", "Hi")


@pytest.mark.parametrize("rest", ["", ', "arguments": null', ', "arguments": ""'])
def test_missing_arguments_are_an_empty_object(rest):
    assert hermes.read(f'<tool_call>{{"name": "ping"{rest}}}</tool_call>') == Read(calls=PINGED)


def test_two_objects_may_share_one_pair_of_tags():
    assert hermes.read('<tool_call>{"name": "ping"}\n{"name": "ping"}</tool_call>') == Read(calls=PINGED * 2)


@pytest.mark.parametrize(
    ("format", "output"),
    [
        ("hermes", "Write <tool_call> and then the object."),
        ("hermes", '<tool_call>\n{"city": "Oban"}\n</tool_call>'),
        ("hermes", 'So:\n<tool_call>\n{"na'),
        ("qwen3-coder", "<function=unknown>\n</function>"),
        ("glm", "<tool_call>is how a call starts"),
        ("llama3", '{"name": "Ada", "parameters": {}}'),
        ("llama3", '{"name": "save", "meaning": "to keep"}'),
        ("functionary-3.2", ">>>print\n{}"),
    ],
)
def test_what_only_looks_like_a_call_is_text(format, output):
    assert reader(format).read(output) == Read(text=output)


def test_without_tools_a_call_is_text():
    assert hermes.read(PING, tools=()) == Read(text=PING)


@pytest.mark.parametrize("format", ["hermes", "qwen3-coder", "glm", "kimi", "mistral", "lfm2", "gemma4", "harmony"])
def test_an_undeclared_tool_in_plain_markers_is_passed_on(format):
    calls = [("unknown", {"a": "b"})]
    assert reader(format).read(reader(format).write(calls=calls)) == Read(calls=calls)


class TestCallsInReasoning:
    @pytest.mark.parametrize("rest", ["", "\n", "\n</think>\n\n"])
    def test_one_that_ends_the_turn_is_a_call(self, rest):
        assert hermes.read(f"<think>Hm.\n{PING}\n{PING}{rest}") == Read("Hm.", calls=PINGED * 2)

    def test_one_that_the_model_thinks_on_from_is_a_draft(self):
        assert hermes.read(f"<think>Hm.\n{PING}\nNo.</think>Hi") == Read(f"Hm.\n{PING}\nNo.", "Hi")

    def test_one_to_an_undeclared_tool_is_reasoning(self):
        draft = PING.replace("ping", "unknown")
        assert hermes.read(f"<think>{draft}") == Read(draft)

    def test_the_setting_makes_every_one_reasoning(self):
        assert hermes.read(f"<think>{PING}", settings=DecoderSettings(calls_in_reasoning=False)) == Read(PING)

    def test_one_that_outgrows_the_cap_is_a_call_and_streams(self):
        decoder = hermes.decoder()
        assert decoder.feed(hermes.encode('<think><tool_call>{"name": "save", "arguments": {"text": "')) == []
        assert decoder.feed(plain("x" * (MAX_DRAFT - 100))) == []
        assert isinstance(decoder.feed(plain("x" * 100))[0], CallStart)

    def test_the_reasoning_goes_on_after_one_that_outgrew_the_cap(self):
        calls = [("save", {"text": "x" * MAX_DRAFT})]
        assert hermes.read(f"<think>{hermes.write(calls=calls)}\nNo.</think>Hi") == Read("No.", "Hi", calls)


class TestLookAlikes:
    def test_a_marker_that_has_a_token_is_text_when_it_is_spelled_out(self):
        read = hermes.read("<think>", plain("a </think> b"), "</think>", plain(PING))
        assert read == Read("a </think> b", PING)

    def test_think_tags_are_text_once_the_answer_has_begun(self):
        assert hermes.read("Use <think> and </think>.") == Read(text="Use <think> and </think>.")

    def test_a_closing_tag_is_data_unless_a_tag_follows_it(self):
        text = "End it with </parameter> or </function>."
        assert coder.read(coder_call("text", text)).calls == [("save", {"text": text})]

    def test_markers_inside_a_json_string_are_data(self):
        calls = [("save", {"text": f"</think>{PING}"})]
        assert hermes.read(hermes.write(calls=calls)) == Read(calls=calls)


class TestTypes:
    @pytest.mark.parametrize(
        ("key", "raw", "value"),
        [
            ("text", "42", "42"),
            ("text", '{"a": 1}', '{"a": 1}'),
            ("count", " 42 ", 42),
            ("count", "many", "many"),
            ("urgent", "True", True),
            ("note", "None", None),
            ("note", "nullable", "nullable"),
            ("note", "7", "7"),
            ("options", "{'a': (1, None)}", {"a": [1, None]}),
            ("undeclared", "[1]", [1]),
            ("undeclared", "[1] and more", "[1] and more"),
        ],
    )
    def test_a_raw_value_takes_its_type_from_the_schema(self, key, raw, value):
        [(_, arguments)] = coder.read(coder_call(key, raw)).calls
        assert (arguments[key], type(arguments[key])) == (value, type(value))

    def test_a_type_attribute_outranks_the_schema(self):
        calls = [("save", {"text": 42, "count": "42"})]
        assert dsml.read(dsml.write(calls=calls), settings=DecoderSettings(plain_readings=False)).calls == calls

    def test_raw_control_characters_in_a_json_string_are_escaped(self):
        read = hermes.read('<tool_call>{"name": "save", "arguments": {"text": "a\n\tb"}}</tool_call>')
        assert read.calls == [("save", {"text": "a\n\tb"})]

    def test_other_malformed_arguments_are_passed_on_and_counted(self):
        events, decoder = hermes.events(hermes.encode('<tool_call>{"name": "save", "arguments": {a: 1}}</tool_call>'))
        assert (fold(events).calls[0].arguments, decoder.call_outcomes) == ("{a: 1}", ["malformed"])


class TestTagsWithinTags:
    CALLS = Calls(
        "tags", open="<use {name}>", parameter=Delimiters("<{key}>", "</{key}>"), item_key="item", close="</use>"
    )
    nested = Reader(Format(calls=CALLS))

    def test_the_schema_types_them_at_every_depth(self):
        row = {"properties": {"zip": {"type": "string"}, "n": {"type": "integer"}, "tags": {"type": "array"}}}
        schema = {"properties": {"rows": {"type": "array", "items": {"$ref": "#/$defs/Row"}}}, "$defs": {"Row": row}}
        calls = [("save", {"rows": [{"zip": "123", "n": 4, "tags": []}, {}, {"tags": [["a"], "a <b>x</b><i>"]}]})]
        tools = [{"name": "save", "parameters": schema}]
        assert self.nested.read(self.nested.write(calls=calls), tools=tools) == Read(calls=calls)

    def test_those_past_the_cap_are_text(self):
        [(_, arguments)] = self.nested.read("<use save>" + "<a>" * 2000).calls
        assert arguments.startswith('{"a": ' * (MAX_DEPTH + 1) + '"<a><a>')


class TestCaps:
    def test_an_object_with_no_name_in_sight_is_released_as_text(self):
        output = '<tool_call>{"arguments": {"text": "' + "x" * MAX_BEFORE_NAME
        assert fold(hermes.decoder().feed(hermes.encode(output))).text == output

    def test_a_value_whose_type_stays_open_is_released_as_a_string(self):
        digits = "1" * (MAX_UNTYPED + 1)
        events = coder.decoder().feed(coder.encode(f"<tool_call>\n<function=save>\n<parameter=undeclared>\n{digits}"))
        assert fold(events).calls[0].arguments == f'{{"undeclared": "{digits}'


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("assistant\n<think>\n", Read("a", "b")),
        ("assistant\n<think>\n\n</think>\n\n", Read(text="a</think>b")),
        ("assistant\n", Read(text="a</think>b")),
    ],
)
def test_the_prompt_says_where_the_reply_starts(prompt, expected):
    assert hermes.read("a</think>b", start=Start.after(prompt, hermes.format)) == expected


@pytest.mark.parametrize(
    ("format", "output", "expected"),
    [
        ("hermes", "Some text", False),
        ("hermes", "<tool_call>", True),
        ("hermes", '<tool_call>\n{"name": "sa', True),
        ("hermes", '<tool_call>\n{"name": "save", "arguments": {"te', True),
        ("hermes", '<tool_call>\n{"name": "save", "arguments": {"text": "h', False),
        ("hermes", '<tool_call>\n{"name": "save", "arguments": {"items": [1,', False),
        ("hermes", '<tool_call>\n{"name": "save", "arguments": {"text": "hi"', True),
        ("hermes", PING + "Then", False),
        ("deepseek-v4", "a <", False),
        ("deepseek-v4", '<｜DSML｜tool_calls>\n<｜DSML｜invoke name="sa', True),
        ("deepseek-v4", '<｜DSML｜invoke name="save">\n<｜DSML｜parameter name="te', True),
        ("deepseek-v4", '<｜DSML｜invoke name="save">\n<｜DSML｜parameter name="text" string="true">h', False),
        ("lfm2", "<|tool_call_start|>[save(te", True),
        ("lfm2", "<|tool_call_start|>[save(text='h", False),
    ],
)
def test_the_decoder_knows_a_calls_structure_from_its_values(format, output, expected):
    decoder = reader(format).decoder()
    decoder.feed(reader(format).encode(output))
    assert decoder.in_structure is expected
