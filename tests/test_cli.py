import json
import socket
import subprocess
import tomllib
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from tests.support.chat_model import MARKERS, call, chat_vocabulary, thought
from tests.support.fake_server import FakeServer
from tests.support.gateway import COMMAND
from tests.support.models import write_folder
from tokenweir.cli import app
from tokenweir.formats.definitions import read_format

OUTPUT = thought("Hm.") + "Looking.\n" + call("anything", city="東京")


def invoke(*arguments, **options):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False, **options)


def last_words(*arguments):
    """Of a `serve` that has to refuse to start."""
    ended = subprocess.run([COMMAND, "serve", *map(str, arguments)], capture_output=True, text=True, timeout=120)
    assert ended.returncode == 2
    (line,) = ended.stderr.splitlines()
    return line


def test_the_version_is_the_projects():
    project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())["project"]
    result = invoke("--version")
    assert result.exit_code == 0
    assert result.stdout == f"tokenweir {project['version']}\n"


@pytest.mark.parametrize(("host", "status"), [("0.0.0.0", 2), ("localhost", 0), ("::1", 0)])
def test_check_finds_a_config_that_would_lend_an_upstreams_key(tmp_path, host, status):
    config = {"server": {"host": host}, "models": [{"upstreams": [{"url": "a", "api_key": "k"}]}]}
    (file := tmp_path / "config.yaml").write_text(json.dumps(config))
    assert invoke("check", "--config", file).exit_code == status


def test_a_missing_config_is_one_line(tmp_path):
    assert "nothing.yaml" in last_words("--config", tmp_path / "nothing.yaml")


def test_a_taken_port_is_one_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert last_words("--port", taken.getsockname()[1]).endswith("choose another --port or --host")


def test_a_tokenizer_that_is_not_the_upstreams_is_one_line(fake, tmp_path):
    other = write_folder(tmp_path, "{{ messages[0].content }}", ["<|end|>"], end="<|other|>")
    assert "gives other ids than" in last_words("--port", 0, "--upstream", fake.url, "--model", other)


@pytest.mark.parametrize(("kind", "root"), [("vllm", "/only/on/the/server"), ("sglang", None), ("llamacpp", None)])
def test_a_server_that_cannot_name_its_tokenizer_asks_for_model(kind, root):
    with FakeServer(kind, root) as server:
        assert "--model" in last_words("--port", 0, "--upstream", server.url)


def test_check_shows_the_format_as_yaml_that_can_be_pasted(chat_folder):
    result = invoke("check", chat_folder)
    assert (result.exit_code, "FAILED" in result.stdout) == (0, False)
    pasted = yaml.safe_load(result.stdout[result.stdout.index("\nformat:") :])
    assert read_format(pasted["format"]).calls.open == "<tool_call>\n"


def test_check_fails_for_a_model_whose_calls_cannot_be_read(tmp_path):
    template = (
        "{{ tools }}{% for m in messages %}{{ m.content }}{{ m.tool_calls | string | reverse }}<|end|>{% endfor %}"
    )
    result = invoke("check", write_folder(tmp_path, template, MARKERS[:1]))
    assert (result.exit_code, "not fully served" in result.stdout) == (1, True)


@pytest.mark.parametrize("form", ["text", "json ids", "bare ids"])
def test_parse_gives_the_message_that_a_client_would_get(chat_folder, form):
    ids = chat_vocabulary().tokenizer.encode(OUTPUT)
    given = {"text": OUTPUT, "json ids": f"{ids}\n", "bare ids": " ".join(map(str, ids))}[form]
    message = json.loads(invoke("parse", chat_folder, input=given).stdout)
    assert (message["reasoning_content"], message["content"], message["finish_reason"]) == (
        "Hm.",
        "Looking.",
        "tool_calls",
    )
    assert message["tool_calls"][0]["function"] == {"name": "anything", "arguments": '{"city": "東京"}'}


def test_parse_reads_a_file_that_starts_inside_the_reasoning(chat_folder, tmp_path):
    (file := tmp_path / "output.txt").write_text("Hm.\n</think>\n\n[1, 2]")
    message = json.loads(invoke("parse", chat_folder, file, "--text").stdout)
    assert (message["reasoning_content"], message["content"]) == ("Hm.", "[1, 2]")
