import io
import json
import re

import pytest
from typer.testing import CliRunner

from tests.support.chat_model import END, call, chat_vocabulary, thought, tool
from tests.support.models import write_folder
from tokenweir.cli import app
from tokenweir.config import ModelConfig
from tokenweir.inspector.terminal import print_tokens
from tokenweir.inspector.token_view import output_ids, read_output, show_token
from tokenweir.routing.loading import codec_from_source

HOSTILE = "\x1b]0;title\x07\x9b2J[bold red]⟦x⟧ :smile:"


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def parse(chat_folder):
    return lambda output, *flags: CliRunner().invoke(app, ["parse", str(chat_folder), *flags], output)


def test_piped_output_is_json_alone(parse):
    result = parse(HOSTILE)
    assert (json.loads(result.stdout)["content"], result.stderr) == (HOSTILE, "")
    assert result.stdout.replace("\n", "").isprintable()


def test_the_picture_names_each_role_and_leaves_the_json_pure(parse):
    result = parse(thought("Hm.") + call("f", a=1) + END, "--tokens")
    assert json.loads(result.stdout)["finish_reason"] == "tool_calls"
    rows = [re.split(r"  +", line.rstrip(), maxsplit=1) for line in result.stderr.partition("\n\n")[0].splitlines()]
    assert rows[:2] == [["structure", "⟦<think>⟧│↵"], ["reasoning", "H│m│."]]
    assert [label for label, _ in rows[2:]] == ["structure", "call name", "structure", "arguments", "structure"]


def test_a_models_text_cannot_drive_the_terminal(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    terminal = Terminal()
    print_tokens([show_token(chat_vocabulary(), 0, [("content", HOSTILE)])], terminal)
    shown = r"\x1b]0;title\x07\x9b2J[bold red]\u27e6x\u27e7 :smile:"
    assert f"\x1b[32m{shown}\x1b[0m" in terminal.getvalue()


def test_a_plain_reading_and_a_calls_fault_are_told_beside_the_json(parse, tmp_path):
    (tools := tmp_path / "tools.json").write_text(json.dumps([tool("book", seats="integer")]))
    result = parse(call("book", seats="2") + call("cancel"), "--tools", str(tools))
    reading, fault = result.stderr.splitlines()
    assert reading.endswith("plain reading: a value of type number was written as a string.")
    assert fault == "Call 2, to cancel: The request declares no tool of this name."


HARMONY = "<|channel|>commentary to=functions.get_time <|constrain|>json<|message|>{}"
KIMI = (
    "<|tool_calls_section_begin|><|tool_call_begin|>functions.get_time:0<|tool_call_argument_begin|>{}"
    "<|tool_call_end|><|tool_calls_section_end|>"
)


@pytest.mark.parametrize(("format", "output"), [("harmony", HARMONY), ("kimi", KIMI)])
def test_with_no_tools_given_a_name_loses_its_namespace_and_is_no_slip(tmp_path, format, output):
    markers = list(dict.fromkeys([*re.findall(r"<\|\w+\|>", output), "<|start|>"]))
    folder = write_folder(tmp_path, "{% for message in messages %}{{ message.content }}{% endfor %}", markers)
    codec = codec_from_source(str(folder), ModelConfig.model_construct(format=format))
    reading = read_output(codec, output_ids(codec, output, is_ids=False), tools=None)
    assert [each.name for each in reading.turn.calls] == ["get_time"]
    assert reading.remarks == []
