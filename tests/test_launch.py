import json
import os
import socket
import subprocess
import sys
import tomllib

import pytest
from typer.testing import CliRunner

from tests.support.fake_server import FakeServer
from tests.support.gateway import COMMAND, entry, running_gateway
from tokenweir.cli import app

URL = "http://127.0.0.1:8400"
AGENTS = ("claude", "codex", "opencode")
KEY = "sk-a-secret"
AWKWARD_NAME = 'org/it\'s "a" $(touch x) `b` {env:HOME} {file:x} \\n\n\x7f é🦜.v1:q8'
STAND_IN = f"""#!{sys.executable}
import json, os, sys
print(json.dumps({{"arguments": sys.argv[1:], "variables": dict(os.environ)}}))
sys.exit(int(os.environ.get("STATUS", 0)))
"""


def card(name="coder", context=131_072, **fields):
    return {"id": name, "max_model_len": context, **fields}


@pytest.fixture(autouse=True)
def _stand_ins(tmp_path, monkeypatch):
    """The PATH has only agents that print what they were started with."""
    for agent in AGENTS:
        (tmp_path / agent).write_text(STAND_IN)
        (tmp_path / agent).chmod(0o755)
    for name in list(os.environ):
        if name.startswith(("ANTHROPIC_", "CLAUDE_", "OPENCODE_", "TOKENWEIR_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def serve(respx_mock):
    return lambda *cards: respx_mock.get(f"{URL}/v1/models").respond(json={"data": cards})


@pytest.fixture(scope="module")
def gateway(chat_folder):
    with (
        FakeServer("vllm", chat_folder, name="coder", context=131_072) as server,
        running_gateway(entry(server), api_keys=[KEY]) as client,
    ):
        yield client


def printed(agent, *arguments):
    result = CliRunner().invoke(app, ["launch", agent, "--print", *arguments], catch_exceptions=False)
    assert result.exit_code == 0, result.stderr
    return result.stdout


def started(agent, *arguments):
    """What the agent gets when a shell runs the printed command."""
    return json.loads(subprocess.check_output(["/bin/sh", "-c", printed(agent, *arguments)]))


def complaint(*arguments):
    result = CliRunner().invoke(app, ["launch", *arguments], catch_exceptions=False)
    assert result.exit_code == 2
    (line,) = result.stderr.splitlines()
    return line


def codex_config(*arguments):
    flags = started("codex", *arguments)["arguments"]
    assert set(flags[::2]) == {"-c"}
    return tomllib.loads("\n".join(flags[1::2]))


def opencode_config():
    return json.loads(started("opencode")["variables"]["OPENCODE_CONFIG_CONTENT"])


@pytest.mark.parametrize("agent", AGENTS)
def test_the_agent_gets_the_arguments_and_the_key_and_gives_the_exit_status(gateway, agent, tmp_path):
    home = tmp_path / "home"
    home.mkdir()
    variables = os.environ | {"TOKENWEIR_API_KEY": f"{KEY}\n", "STATUS": "7", "HOME": str(home)}
    command = [COMMAND, "launch", agent, "--url", gateway.url, "--", "--print", "two words", "--", "-x"]
    ended = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert ended.returncode == 7
    seen = json.loads(ended.stdout)
    assert seen["arguments"][-4:] == ["--print", "two words", "--", "-x"]
    assert KEY not in str(seen["arguments"])
    assert seen["variables"]["ANTHROPIC_AUTH_TOKEN" if agent == "claude" else "TOKENWEIR_API_KEY"] == KEY
    assert "131072" in ended.stdout
    assert not list(home.iterdir())


def test_claude_is_told_the_model_and_its_limits(serve):
    serve(card(max_output_tokens=2000))
    seen = started("claude")
    assert seen["variables"]["ANTHROPIC_BASE_URL"] == URL
    assert seen["variables"]["ANTHROPIC_MODEL"] == "coder"
    assert seen["variables"]["ANTHROPIC_DEFAULT_HAIKU_MODEL"] == "coder"
    assert seen["variables"]["ANTHROPIC_AUTH_TOKEN"] == "none"
    assert seen["variables"]["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] == "131072"
    assert seen["variables"]["CLAUDE_CODE_MAX_OUTPUT_TOKENS"] == "2000"
    assert seen["arguments"] == ["--disallowedTools=WebSearch", '--settings={"disableAutoMode":"disable"}']


def test_claude_compacts_at_three_quarters_of_a_short_context(serve):
    serve(card(context=32_768))
    variables = started("claude")["variables"]
    window, reply = int(variables["CLAUDE_CODE_MAX_CONTEXT_TOKENS"]), int(variables["CLAUDE_CODE_MAX_OUTPUT_TOKENS"])
    assert window - reply - 13_000 == 24_576  # Claude Code's own rule


def test_another_set_up_of_claude_does_not_come_along(serve, monkeypatch):
    serve(card())
    for name in ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_USE_BEDROCK"):
        monkeypatch.setenv(name, "of-another-provider")
    variables = started("claude")["variables"]
    assert "of-another-provider" not in variables.values()
    assert variables["CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST"] == "1"


def test_codex_is_told_the_model_and_its_limits(serve):
    serve(card(context=32_768))
    config = codex_config()
    assert config["model"] == "coder"
    assert config["model_context_window"] == 32_768
    assert config["model_auto_compact_token_limit"] == 24_576
    assert config["web_search"] == "disabled"
    provider = config["model_providers"][config["model_provider"]]
    assert provider == {"name": "tokenweir", "base_url": f"{URL}/v1", "wire_api": "responses"}


def test_opencode_is_told_the_model_and_its_limits(serve):
    serve(card(context=32_768, input_modalities=["text", "image"]))
    config = opencode_config()
    assert config["model"] == "tokenweir/coder"
    assert config["permission"] == {"websearch": "deny"}
    assert config["compaction"] == {"reserved": 8192}
    provider = config["provider"]["tokenweir"]
    assert provider["options"] == {"baseURL": f"{URL}/v1"}
    assert provider["models"]["coder"]["limit"] == {"context": 32_768, "input": 32_768, "output": 4096}
    assert provider["models"]["coder"]["modalities"]["input"] == ["text", "image"]


@pytest.mark.parametrize(
    ("context", "limit", "told"), [(64_000, None, 8000), (64_000, 50_000, 8000), (10**6, None, 32_000)]
)
def test_a_reply_gets_only_a_share_of_the_context(serve, context, limit, told):
    serve(card(context=context, max_output_tokens=limit))
    assert started("claude")["variables"]["CLAUDE_CODE_MAX_OUTPUT_TOKENS"] == str(told)


def test_the_key_is_named_and_never_shown(serve, monkeypatch):
    serve(card())
    monkeypatch.setenv("TOKENWEIR_API_KEY", KEY)
    for agent in AGENTS:
        assert KEY not in printed(agent)
    assert started("claude")["variables"]["ANTHROPIC_AUTH_TOKEN"] == KEY
    assert codex_config()["model_providers"]["tokenweir"]["env_key"] == "TOKENWEIR_API_KEY"
    assert opencode_config()["provider"]["tokenweir"]["env"] == ["TOKENWEIR_API_KEY"]


def test_a_models_name_stays_text(serve):
    serve(card(AWKWARD_NAME))
    assert started("claude")["variables"]["ANTHROPIC_MODEL"] == AWKWARD_NAME
    assert codex_config()["model"] == AWKWARD_NAME
    assert list(opencode_config()["provider"]["tokenweir"]["models"]) == [AWKWARD_NAME]
    assert "{env:" not in printed("opencode")
    assert "{file:" not in printed("opencode")


@pytest.mark.parametrize("typed", [f"{URL}/", f"{URL}/v1", f" {URL}/v1/ ", "127.0.0.1:8400", "HTTP://127.0.0.1:8400"])
def test_the_url_may_be_typed_in_any_usual_way(serve, typed):
    serve(card())
    assert started("claude", "--url", typed)["variables"]["ANTHROPIC_BASE_URL"] == URL


@pytest.mark.parametrize(
    "typed", ["", "ftp://127.0.0.1", "127.0.0.1:port", f"http://me:{KEY}@127.0.0.1", f"{URL}?k={KEY}"]
)
def test_a_url_that_cannot_be_used_is_refused(respx_mock, typed):
    line = complaint("codex", "--url", typed)
    assert line.startswith("tokenweir: --url")
    assert KEY not in line


def test_one_of_several_models_has_to_be_chosen(serve):
    serve(card("first"), card("second", 65_536))
    assert "--model: 'first', 'second'" in complaint("codex")
    assert "no model 'third', only 'first', 'second'" in complaint("codex", "--model", "third")
    assert codex_config("--model", "second")["model_context_window"] == 65_536


@pytest.mark.parametrize(
    ("cards", "words"),
    [
        ([], "has no model yet"),
        ([card(context=None)], "does not know the context of 'coder'"),
        ([card(context=8192)], "a context of 8,192 tokens"),
    ],
)
@pytest.mark.parametrize("agent", AGENTS)
def test_a_model_that_cannot_serve_an_agent_gets_one_line(serve, agent, cards, words):
    serve(*cards)
    assert words in complaint(agent, "--print")


def test_a_missing_agent_gets_one_line_but_can_be_printed(serve, tmp_path):
    serve(card())
    (tmp_path / "codex").unlink()
    assert "npm install -g @openai/codex" in complaint("codex")
    assert printed("codex").startswith("codex -c ")


def test_opencodes_own_inline_config_is_not_dropped(serve, monkeypatch):
    serve(card())
    monkeypatch.setenv("OPENCODE_CONFIG_CONTENT", '{"permission": {"bash": "deny"}}')
    assert "OPENCODE_CONFIG_CONTENT would be replaced" in complaint("opencode", "--print")


def test_a_gateway_that_is_down_gets_one_line():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unheard.getsockname()[1]}"
        assert f"no gateway answers at {url}" in complaint("claude", "--url", url)


def test_another_kind_of_server_gets_one_line(respx_mock):
    respx_mock.get(f"{URL}/v1/models").respond(404, html="<h1>Not\nfound</h1>")
    assert "no list of models (HTTP 404)" in complaint("claude")


@pytest.mark.parametrize(
    ("key", "words"), [("", "wants a key"), ("wrong", "does not accept"), ("sk\nx", "a character")]
)
def test_a_bad_key_gets_one_line(gateway, monkeypatch, key, words):
    monkeypatch.setenv("TOKENWEIR_API_KEY", key)
    line = complaint("claude", "--print", "--url", gateway.url)
    assert words in line
    assert "TOKENWEIR_API_KEY" in line
