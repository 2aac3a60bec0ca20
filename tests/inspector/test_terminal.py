import io
import json
import re

import pytest
from typer.testing import CliRunner

from tests.support.chat_model import END, call, chat_vocabulary, thought
from tokenweir.cli import app
from tokenweir.inspector.terminal import print_tokens
from tokenweir.inspector.token_view import show_token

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
