from pathlib import Path

import pytest
import yaml

from tests.formats.reading import Read, Reader
from tokenweir.decoding.format import Delimiters
from tokenweir.errors import SetupError
from tokenweir.formats.definitions import builtin_formats, format_as_yaml, read_format


@pytest.mark.parametrize("format", builtin_formats().values(), ids=builtin_formats())
def test_a_format_reads_back_from_its_yaml(format):
    assert read_format(yaml.safe_load(format_as_yaml(format))) == format


def test_yaml_shows_each_marker_on_one_line():
    assert format_as_yaml(read_format("think")) == (
        'name: think\nreasoning:\n  open: "<think>\\n"\n  close: "\\n</think>\\n\\n"\n'
    )


def test_the_format_in_the_docs_reads_its_calls():
    page = (Path(__file__).parents[2] / "docs/formats.md").read_text(encoding="utf-8")
    [model] = yaml.safe_load(page.partition("```yaml")[2].partition("```")[0])["models"]
    output = '<muse>\nHm.\n</muse>\n\n<tools>\n<use tool="save">\n<input key="count">3</input>\n</use>\n</tools>'
    assert Reader(read_format(model["format"])).read(output) == Read("Hm.", calls=[("save", {"count": 3})])


def test_a_format_that_extends_another_states_only_how_it_differs():
    format = read_format({"extends": "hermes", "reasoning": {"open": "<muse>"}, "calls": None})
    assert (format.name, format.reasoning, format.calls) == ("custom", Delimiters("<muse>", "\n</think>\n\n"), None)


@pytest.mark.parametrize(
    ("written", "named"),
    [
        ("hermez", "no built-in format is named 'hermez'"),
        ({"extends": "hermez"}, "no built-in format is named 'hermez'"),
        ({"call": {}}, "unknown field `call`"),
        ({"calls": {"open": 7}}, "format.calls.open"),
        ({"calls": {"open": "<call>"}}, "`open` must hold {name}"),
        ({"calls": {"open": "<call {nam}>"}}, "{nam} is not a placeholder"),
        ({"calls": {"open": "{name}", "arguments": "xml"}}, "'xml'"),
        ({"calls": {"open": "{name}", "arguments": "tags"}}, "needs `parameter`"),
        ({"calls": {"open": "{name}", "arguments": "literal"}}, "needs `quote`"),
        ({"extends": "glm", "calls": {"parameter": {"open": ["<{key}>", "<p>"]}}}, "holds {key}"),
        ({"extends": "gemma4", "calls": {"quote": {"close": ""}}}, "`quote` needs both"),
        ({"calls": {"envelope": "name"}}, "must be a JSON object"),
        ({"calls": {"envelope": '{"name": "{name}"}'}}, "{arguments}"),
        ({"reasoning": {"open": "<think>"}}, "`reasoning` needs both"),
    ],
)
def test_a_mistake_is_named_in_one_line(written, named):
    with pytest.raises(SetupError) as raised:
        read_format(written)
    assert named in str(raised.value)
    assert "\n" not in str(raised.value)
