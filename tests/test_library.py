import re
import subprocess
import sys
from pathlib import Path

import pytest
from starlette.testclient import TestClient

import tokenweir
from tests.support.chat_model import HELLO, WEATHER, thought
from tests.support.gateway import wait_until

MANUAL = (Path(__file__).parent.parent / "docs/python.md").read_text(encoding="utf-8")


def test_the_manuals_example_prints_what_it_shows_and_imports_no_web_framework():
    example, shown = re.search(r"```python\n(.*?)```.*?```text\n(.*?)```", MANUAL, re.DOTALL).groups()
    check = "import sys; assert not {'fastapi', 'starlette', 'uvicorn', 'numpy'} & sys.modules.keys()"
    ended = subprocess.run([sys.executable, "-X", "utf8", "-c", example + check], capture_output=True, encoding="utf-8")
    assert ended.returncode == 0, ended.stderr
    assert re.sub(r"call_\w+", "call_…", ended.stdout) == shown


def test_the_manual_names_everything_that_is_exported():
    assert [name for name in tokenweir.__all__ if f"`{name}" not in MANUAL] == []


def test_settings_and_request_fields_reach_the_decoder(chat_folder):
    model = tokenweir.load_model(chat_folder, stop_scope="all")
    assert model.render(HELLO, reasoning_effort="none").text.endswith("</think>\n\n")
    decoder = model.decoder(model.render(HELLO, [WEATHER]), stops=[tokenweir.Stop("b", visible=True)])
    assert decoder.feed(model.encode(thought("a b c"))) == [tokenweir.Reasoning(range(2, 4), "a b")]
    with pytest.raises(tokenweir.TokenweirError, match=r"messages\[0\].role"):
        model.render([{"role": "robot"}])


def test_the_app_runs_under_another_server(fake, tmp_path):
    (config := tmp_path / "config.yaml").write_text(f"models: [{{upstreams: [{{url: '{fake.url}'}}]}}]")
    with TestClient(tokenweir.create_app(config)) as client:
        wait_until(lambda: client.get("/ready").is_success)
        reply = client.post("/v1/chat/completions", json={"messages": HELLO}).json()
    assert reply["choices"][0]["message"]["content"] == "Hi there."
