"""What a model's slips are read as. The outputs are written out, and none comes from the product's own writer."""

import random
import re

import pytest

from tests.formats.families import Family, recognised
from tests.formats.reading import Read, Reader, reader
from tests.formats.vocabularies import small_files
from tokenweir.decoding.events import fold
from tokenweir.decoding.format import Start
from tokenweir.formats.definitions import builtin_formats, read_format

PROPERTIES = {"city": {"type": "string"}, "days": {"type": "integer"}, "note": {"type": "string"}}
SCHEMA = {"properties": PROPERTIES, "required": ["city", "days"]}
TOOLS = [{"name": "get_tides", "parameters": SCHEMA}, {"name": "ping"}]
MEANT = ("get_tides", {"city": "Bergen", "days": 3})
JSON = '{"city": "Bergen", "days": 3}'
ENVELOPE = f'{{"name": "get_tides", "arguments": {JSON}}}'
QWEN = "<function=get_tides>\n<parameter=city>\nBergen\n</parameter>\n<parameter=days>\n3\n</parameter>\n</function>"
GLM = "get_tides<arg_key>city</arg_key><arg_value>Bergen</arg_value><arg_key>days</arg_key><arg_value>3</arg_value>"
DSML = (
    '<｜DSML｜invoke name="get_tides">\n<｜DSML｜parameter name="city" string="true">Bergen</｜DSML｜parameter>\n'
    '<｜DSML｜parameter name="days" string="false">3</｜DSML｜parameter>\n</｜DSML｜invoke>'
)
COMMAND_R = (
    f'<|START_ACTION|>[\n    {{"tool_call_id": "0", "tool_name": "get_tides", "parameters": {JSON}}}\n]<|END_ACTION|>'
)
DEEPSEEK = "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>"

# For each built-in format: a turn that thinks "Hm." and says "So." where it can, and then its call.
OUTPUTS = {
    "apertus": ("<|inner_prefix|>Hm.<|inner_suffix|>So.", f'<|tools_prefix|>[{{"get_tides": {JSON}}}]<|tools_suffix|>'),
    "apriel": (
        "Here are my reasoning steps:\nHm.\n[BEGIN FINAL RESPONSE]\nSo.\n",
        f"<tool_calls>[{ENVELOPE}]</tool_calls>",
    ),
    "cohere2-moe": ("<|START_THINKING|>Hm.<|END_THINKING|><|START_TEXT|>So.<|END_TEXT|>", COMMAND_R),
    "command-r": ("<|START_THINKING|>Hm.<|END_THINKING|><|START_RESPONSE|>So.<|END_RESPONSE|>", COMMAND_R),
    "deepseek-v3": (
        "<think>\nHm.\n</think>\n\nSo.",
        DEEPSEEK.format(f"function<｜tool▁sep｜>get_tides\n```json\n{JSON}\n```"),
    ),
    "deepseek-v3.1": ("<think>Hm.</think>So.", DEEPSEEK.format(f"get_tides<｜tool▁sep｜>{JSON}")),
    "deepseek-v3.2": ("<think>Hm.</think>So.\n\n", f"<｜DSML｜function_calls>\n{DSML}\n</｜DSML｜function_calls>"),
    "deepseek-v4": ("<think>Hm.</think>So.\n\n", f"<｜DSML｜tool_calls>\n{DSML}\n</｜DSML｜tool_calls>"),
    "functionary-3.1": ("So.", f"<function=get_tides>{JSON}</function>"),
    "functionary-3.2": (">>>all\nSo.", f">>>get_tides\n{JSON}"),
    "gemma4": (
        "<|channel>thought\nHm.\n<channel|>So.",
        '<|tool_call>call:get_tides{city:<|"|>Bergen<|"|>,days:3}<tool_call|>',
    ),
    "glm": ("<think>Hm.</think>So.", f"<tool_call>{GLM}</tool_call>"),
    "granite-3": ("<think>Hm.</think>So.", f"<|tool_call|>[{ENVELOPE}]"),
    "harmony": (
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary<|message|>So.<|end|><|start|>assistant",
        f"<|channel|>commentary to=functions.get_tides <|constrain|>json<|message|>{JSON}",
    ),
    "hermes": ("<think>\nHm.\n</think>\n\nSo.\n", f"<tool_call>\n{ENVELOPE}\n</tool_call>"),
    "hunyuan-a13b": ("<think>\nHm.\n</think>\n<answer>\nSo.\n</answer>", f"<tool_calls>[{ENVELOPE}]</tool_calls>"),
    "kimi": (
        "<think>Hm.</think>So.",
        f"<|tool_calls_section_begin|><|tool_call_begin|>functions.get_tides:0<|tool_call_argument_begin|>{JSON}"
        "<|tool_call_end|><|tool_calls_section_end|>",
    ),
    "lfm2": ("<think>Hm.</think>So.", "<|tool_call_start|>[get_tides(city='Bergen', days=3)]<|tool_call_end|>"),
    "llama3": ("So.", f'{{"name": "get_tides", "parameters": {JSON}}}'),
    "minimax-m2": (
        "<think>\nHm.\n</think>\n\nSo.\n",
        '<minimax:tool_call>\n<invoke name="get_tides">\n<parameter name="city">Bergen</parameter>\n'
        '<parameter name="days">3</parameter>\n</invoke>\n</minimax:tool_call>',
    ),
    "minimax-m3": ("<mm:think>\nHm.\n</mm:think>\n\nSo.", ""),
    "mistral": ("[THINK]Hm.[/THINK]So.", f"[TOOL_CALLS]get_tides[ARGS]{JSON}"),
    "mistral-nemo": ("So.", f'[TOOL_CALLS][{{"name": "get_tides", "arguments": {JSON}, "id": "a1b2c3d4e"}}]'),
    "mistral-small-3.2": ("[THINK]Hm.[/THINK]So.", f"[TOOL_CALLS]get_tides[CALL_ID]a1b2c3d4e[ARGS]{JSON}"),
    "nemotron-v2": ("<think>\nHm.\n</think>\n\nSo.", f"<TOOLCALL>[{ENVELOPE}]</TOOLCALL>"),
    "qwen3-coder": ("<think>\nHm.\n</think>\n\nSo.\n\n", f"<tool_call>\n{QWEN}\n</tool_call>"),
    "solar": (
        "<|think|>Hm.<|end|><|begin|>assistant<|content|>So.<|end|><|begin|>assistant",
        f"<|tool_calls|><|tool_call:begin|>x1<|tool_call:name|>get_tides<|tool_call:args|>{JSON}<|tool_call:end|>",
    ),
    "think": ("<think>\nHm.\n</think>\n\nSo.", ""),
}
# Slips that leave well-formed arguments, so that reading wins: a string that ends in "<", and an object with an id.
ALSO_VALID = ('Bergen<<|"|>', '"days": 3, "id"')
MARKER = re.compile(r'<[^<>]+>|\[[A-Z_]+\]|>>>|```|[\[\]{}(),\'"]')


def read(format, output, tools=TOOLS, **options):
    return reader(format).read(output, tools=tools, **options)


def call_of(format, old="", new=""):
    assert old in OUTPUTS[format][1]
    return OUTPUTS[format][1].replace(old, new, 1)


@pytest.mark.parametrize("format", builtin_formats())
def test_each_built_in_format_reads_what_its_models_write(format):
    prose, call = OUTPUTS[format]
    assert read(format, prose + call) == Read("Hm." * ("Hm." in prose), "So.", [MEANT] * bool(call))


def misspelt(marker, seeded):
    """Its name and keys stay, since another key is no slip of a marker."""
    word = re.search(r"[A-Za-z_]{2,}", marker)
    at = seeded.randrange(*word.span()) if word else 0
    return marker[:at] + seeded.choice(["", "x", marker[at] * 2]) + marker[at + 1 :]


@pytest.mark.parametrize("has_tokens", [True, False])
@pytest.mark.parametrize("format", [name for name, (_, call) in OUTPUTS.items() if call])
def test_one_slipped_marker_never_gives_a_finished_call_with_another_value(format, has_tokens):
    seeded = random.Random(format)
    call = OUTPUTS[format][1]
    wrong = []
    for marker in MARKER.finditer(call):
        for slip in {"", marker[0] * 2, *(misspelt(marker[0], seeded) for _ in range(3 * (len(marker[0]) > 1)))}:
            output = call[: marker.start()] + slip + call[marker.end() :]
            calls = reader(format, has_tokens).read(output, tools=TOOLS).calls
            # Arguments that are not JSON stay a string, and a name that is no tool's cannot be run.
            runnable = [call for call in calls if isinstance(call[1], dict) and call[0] == "get_tides"]
            if runnable not in ([], [MEANT]) and not any(valid in output for valid in ALSO_VALID):
                wrong.append((output, runnable))
    assert wrong == []


@pytest.mark.parametrize(
    ("format", "old", "new"),
    [
        ("qwen3-coder", "</parameter>\n", ""),
        ("qwen3-coder", "3\n</parameter>\n", "3\n"),
        ("qwen3-coder", "</parameter>", "</param>"),
        ("qwen3-coder", "</parameter>", "</parameter>\n</parameter>"),
        ("qwen3-coder", "<parameter=city>", "<parameter=city>\n<parameter=city>"),
        ("qwen3-coder", "3", "3.00"),
        ("qwen3-coder", QWEN, ENVELOPE),
        ("qwen3-coder", "get_tides", "functions.GetTides"),
        ("minimax-m2", "</parameter>", ""),
        ("deepseek-v4", ' string="true"', ""),
        ("deepseek-v4", "</｜DSML｜parameter>", ""),
        ("glm", "<arg_value>", ""),
        ("glm", "</arg_key>", ""),
        ("glm", "</arg_value>", ""),
        ("glm", "<arg_value>", "<arg_value><arg_value>"),
        ("glm", GLM, ENVELOPE),
        ("hermes", ENVELOPE, QWEN),
        ("hermes", ENVELOPE, GLM),
        ("hermes", ENVELOPE, "get_tides(city='Bergen', days=3)"),
        ("hermes", ENVELOPE, ENVELOPE.replace('"', "'")),
        ("hermes", "<tool_call>", "<tool_call><tool_call>"),
        ("hermes", "</tool_call>", "</tool_call>\n</tool_call>"),
        ("hermes", "get_tides", "get-tides"),
        ("mistral", f"get_tides[ARGS]{JSON}", f"[{ENVELOPE}]"),
        ("harmony", " <|constrain|>json", "<|channel|>commentary"),
        ("gemma4", "call:", ""),
        ("gemma4", '<|"|>', ""),
        ("gemma4", ",", ""),
        ("gemma4", '{city:<|"|>Bergen<|"|>,days:3}', '(city="Bergen", days=3.0)'),
        ("lfm2", ",", ""),
        ("lfm2", "'Bergen'", 'r"Bergen"'),
        ("lfm2", "get_tides(city='Bergen', days=3)", ENVELOPE),
        ("lfm2", "[", ""),
        ("glm", "</arg_key>", "</arg_key></arg_key>"),
        ("glm", "<arg_key>", "<arg_key><arg_key>"),
        ("apertus", "<|tools_suffix|>", ""),
        ("nemotron-v2", "</TOOLCALL>", ""),
        ("nemotron-v2", "</TOOLCALL>", "</TOOLCALL></TOOLCALL>"),
        ("mistral", "[ARGS]", "[ARGS][ARGS]"),
        ("mistral-nemo", "[TOOL_CALLS]", "[TOOL_CALLS][TOOL_CALLS]"),
        ("mistral-small-3.2", "[ARGS]", ""),
        ("kimi", "<|tool_call_begin|>", ""),
        ("kimi", "<|tool_call_argument_begin|>", ""),
        ("deepseek-v3.1", "<｜tool▁sep｜>", ""),
        ("functionary-3.1", "get_tides>", "get_tides></function>"),
        ("hermes", '"Bergen"', "'Bergen'"),
        ("hermes", '"days"', "'days'"),
    ],
)
def test_a_slip_with_one_plain_reading_gets_it(format, old, new):
    result = read(format, call_of(format, old, new))
    assert result == Read(calls=[MEANT])
    assert repr(result.calls) == repr([MEANT])  # 3.0 equals 3


@pytest.mark.parametrize("joiner", [", ", ",\n", ";", "\n"])
@pytest.mark.parametrize("format", ["llama3", "hermes", "mistral"])
def test_calls_may_be_joined_by_any_usual_punctuation(format, joiner):
    assert read(format, joiner.join([call_of(format)] * 3)) == Read(calls=[MEANT] * 3)


def test_a_comma_that_no_call_follows_is_text():
    assert read("hermes", call_of("hermes") + ", and so on") == Read(text=", and so on", calls=[MEANT])


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("[True, False, None]", [True, False, None]),
        ("(1.5, 4)", [1.5, 4]),
        ("((1,), (), ('a', 'b', ))", [[1], [], ["a", "b"]]),
        ("{'say': 'a \"b\"'}", {"say": 'a "b"'}),
        (r'"it\'s"', "it's"),
    ],
)
def test_pythons_spellings_inside_json_are_read(written, expected):
    assert repr(read("mistral", f'[TOOL_CALLS]ping[ARGS]{{"a": {written}}}').calls) == repr([("ping", {"a": expected})])


def test_pythons_spellings_inside_a_json_string_stay():
    output = r"""[TOOL_CALLS]ping[ARGS]{"a": "True, ('b',), \\'"}"""
    assert read("mistral", output).calls == [("ping", {"a": r"True, ('b',), \'"})]


@pytest.mark.parametrize("written", ["(1)", "(1 + 2, 3)", "Truely", "max(1, 2)", "'x, \"b\": 'y'"])
def test_what_has_no_plain_reading_in_json_is_malformed(written):
    [(_, arguments)] = read("mistral", f'[TOOL_CALLS]ping[ARGS]{{"a": {written}}}').calls
    assert isinstance(arguments, str)


@pytest.mark.parametrize("format", ["qwen3-coder", "minimax-m2", "deepseek-v4"])
def test_tags_may_have_windows_line_breaks(format):
    output = call_of(format, "Bergen", "Bergen\nNorway\n").replace("\n", "\r\n")
    assert read(format, output) == Read(calls=[("get_tides", {"city": "Bergen\r\nNorway\r\n", "days": 3})])


def test_a_value_keeps_its_own_carriage_returns():
    output = call_of("qwen3-coder", "Bergen", "\r\nBergen\r")
    assert read("qwen3-coder", output).calls == [("get_tides", {"city": "\r\nBergen\r", "days": 3})]


def test_a_python_keyword_may_hold_colons():
    output = "<|tool_call_start|>[ping(geo:town='Wick', a:b:c=2)]<|tool_call_end|>"
    assert read("lfm2", output).calls == [("ping", {"geo:town": "Wick", "a:b:c": 2})]


def test_a_header_that_starts_with_a_word_ends_the_reasoning():
    blocks = {"reasoning": {"open": " for=me<|say|>", "close": "<|over|>"}, "text": {"open": " for=you<|say|>"}}
    output = " for=me<|say|>Hm, for=you or me. for=you<|say|>So."
    assert Reader(read_format({**blocks, "channels": True})).read(output) == Read("Hm, for=you or me.", "So.")


def test_a_word_is_not_held_for_a_header_where_tokens_start_messages():
    decoder = reader("harmony").decoder(tools=TOOLS)
    assert fold(decoder.feed(reader("harmony").encode("<|channel|>final<|message|>Go to"))).text == "Go to"


def test_a_value_with_no_closer_does_not_take_in_the_next_call():
    first = call_of("qwen3-coder", "3\n</parameter>\n", "3\n")
    assert read("qwen3-coder", f"{first}\n{call_of('qwen3-coder')}") == Read(calls=[MEANT, MEANT])


@pytest.mark.parametrize(
    "note",
    [
        "A value starts with\n<parameter=city>\nand ends with </parameter>, always.",
        "<parameter=colour>\nred\n</parameter>",
        f"Two examples:\n<tool_call>\n{QWEN}\n</tool_call>\n<tool_call>\n{QWEN}\n</tool_call>\nThat is all.",
        "It ends with\n</function>\n</tool_call>\nand no more.",
        "<p>HTML</p>",
    ],
)
@pytest.mark.parametrize("place", ["<parameter=city>", "</function>"])
def test_a_file_that_holds_such_tags_comes_through_whole(note, place):
    output = call_of("qwen3-coder", place, f"<parameter=note>\n{note}\n</parameter>\n{place}")
    assert read("qwen3-coder", output).calls == [("get_tides", {**MEANT[1], "note": note})]


@pytest.mark.parametrize(
    ("names", "written", "expected"),
    [
        (["read_file", "readFile"], "READ-FILE", "READ-FILE"),
        (["mcp__files__read"], "read", "mcp__files__read"),
        (["github.search"], "gitlab.search", "gitlab.search"),
        (["read_file"], "read_files", "read_files"),
    ],
)
def test_a_name_is_taken_for_a_tool_only_if_it_equals_just_one(names, written, expected):
    tools = [{"name": name} for name in names]
    assert read("mistral", f"[TOOL_CALLS]{written}[ARGS]{{}}", tools).calls == [(expected, {})]


@pytest.mark.parametrize("format", ["qwen3-coder", "glm", "gemma4", "mistral", "lfm2", "kimi", "harmony", "hermes"])
def test_a_declared_name_may_hold_a_space(format):
    tools = [{"name": "Get Tides", "parameters": SCHEMA}]
    assert read(format, call_of(format, "get_tides", "Get Tides"), tools) == Read(calls=[("Get Tides", MEANT[1])])


def test_a_bare_key_may_hold_colons():
    output = '<|tool_call>call:ping{scripts:{test:unit:<|"|>make<|"|>,at:12:30}}<tool_call|>'
    assert read("gemma4", output).calls == [("ping", {"scripts": {"test:unit": "make", "at": "12:30"}})]


def test_pythons_own_numbers_and_raw_strings_are_values():
    output = r'<|tool_call_start|>[ping(a=.5, b=1_000, c=r"\d\n", d=+2., e=007)]<|tool_call_end|>'
    assert read("lfm2", output).calls == [("ping", {"a": 0.5, "b": 1000, "c": r"\d\n", "d": 2.0, "e": "007"})]


@pytest.mark.parametrize(
    ("format", "output", "finish", "expected"),
    [
        (
            "harmony",
            "<|channel|>comentary?<|end|><|start|>assistant<|channel|>final<|message|>So.",
            "stop",
            ("", "So."),
        ),
        ("harmony", "<|channel|>commentary to=user<|channel|>final<|message|>So.", "stop", ("", "So.")),
        ("harmony", "<|channel|>final So it is.", "stop", ("", "So it is.")),
        ("harmony", "<|channel|> analysis<|message|> Hm.<|channel|> final<|message|> So.", "stop", ("Hm.", "So.")),
        ("harmony", "<|channel|>analysis<|message|>Hm.<|end|><|start|>assis", "length", ("Hm.", "")),
        ("harmony", "<|channel|>commentary to=functions.get_t", "length", ("", "")),
        ("gemma4", "<|channel>thought<channel|>So.", "stop", ("", "So.")),
        ("gemma4", "<|channel>\nHm.\n<channel|>So.", "stop", ("Hm.", "So.")),
        ("gemma4", "So.<|tool_call>call:get", "length", ("", "So.")),
        ("deepseek-v4", "So.\n\n<｜DSML｜tool_calls>\n<｜DSML｜inv", "length", ("", "So.")),
        ("command-r", "<|START_THINKING|>Hm.<|START_RESPONSE|>So.", "stop", ("Hm.", "So.")),
    ],
)
def test_the_words_of_a_marker_never_reach_the_text(format, output, finish, expected):
    assert read(format, output, finish=finish) == Read(*expected, finish=finish)


def test_the_opener_that_the_prompt_holds_may_come_again():
    assert read("hermes", "<think>\nHm.\n</think>So.", start=Start("<think>\n")) == Read("Hm.", "So.")


def test_a_draft_that_the_limit_cuts_is_no_call():
    draft = call_of("hermes")
    assert read("hermes", f"<think>{draft}", finish="length") == Read(draft, finish="length")


def test_bare_json_after_text_is_a_call_only_if_it_ends_the_turn():
    output = f"Write {call_of('llama3')} to ask."
    assert read("llama3", output) == Read(text=output)


HERMES = Family('<call>{"name": "$NAME", "arguments": $JSON}</call>')


@pytest.mark.parametrize(
    ("family", "output", "expected"),
    [
        (
            Family('{"name": "$NAME", "arguments": $JSON}', system='{{ tools }}Say run[{"name": .., "arguments": ..}]'),
            f"run[{ENVELOPE}]",
            Read(calls=[MEANT]),
        ),
        (
            Family(HERMES.call, system='{{ tools }}Reply with {"name": a name, "arguments": an object}.'),
            ENVELOPE,
            Read(calls=[MEANT]),
        ),
        (Family(system="{{ tools }}Say [tool(key=value)]"), "[get_tides(city='Bergen', days=3)]", Read(calls=[MEANT])),
        (
            Family(HERMES.call, system="{{ tools }}Begin with 'My thoughts:', and end after 'My answer:'."),
            "My thoughts:\nHm.\nMy answer:\nSo.",
            Read("Hm.", "So."),
        ),
        (
            Family(HERMES.call, system="{{ tools }}Reply in <answer></answer>."),
            "<answer>So.</answer>",
            Read(text="So."),
        ),
    ],
)
def test_a_templates_instructions_count_as_evidence(family, output, expected):
    assert Reader(recognised(family.files()).format).read(output, tools=TOOLS) == expected


def found_for(template):
    return recognised(small_files(template, "<|bot|>")).format


def test_instructions_may_ask_for_reasoning_that_nothing_opens():
    format = found_for(
        "Reason first, and end with [START FINAL WORD] .. [END FINAL WORD]."
        "{% for m in messages %}{{ '<|bot|>' if m.role == 'assistant' }}{{ m.content }}<|done|>{% endfor %}"
        "{{ '<|bot|>' if add_generation_prompt }}"
    )
    output = "Hm.\n[START FINAL WORD]\nSo.\n[END FINAL WORD]\n"
    assert Reader(format).read(output, start=Start.after("?<|done|><|bot|>", format)) == Read("Hm.", "So.")


def test_the_label_that_ends_the_prompt_is_no_part_of_a_call():
    format = found_for(
        "{{ tools }}{% for m in messages %}{{ '\n' + m.role }}:{% for c in m.tool_calls or [] %}"
        "{{ '\n<call>' }}{{ {'name': c.function.name, 'arguments': c.function.arguments} | tojson }}"
        "{% else %} {{ m.content }}{% endfor %}<|done|>{% endfor %}{{ '\nassistant: ' if add_generation_prompt }}"
    )
    assert Reader(format).read(f"<call>{ENVELOPE}", tools=TOOLS) == Read(calls=[MEANT])


@pytest.mark.parametrize(
    ("files", "doubt"),
    [
        (Family(system="").files(), "the format of calls is a guess"),
        (HERMES.files("<|tool_calls_begin|>"), "no use for them: <|tool_calls_begin|>"),
        (Family(HERMES.call, direct_prompt="Quickly: ").files(), "no markers for it were found"),
    ],
)
def test_what_cannot_be_verified_is_named(files, doubt):
    found = recognised(files)
    assert not found.is_fully_served
    assert [doubt in each for each in found.doubts] == [True]
