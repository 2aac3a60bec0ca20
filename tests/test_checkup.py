"""`tokenweir check --upstream`."""

import subprocess

import pytest

from tests.support.chat_model import END, call, thought
from tests.support.gateway import COMMAND


def sound_reply(prompt):
    if "Book a table for" in prompt:
        return call("book_table", guests=4, outdoors=True, dishes=["soup"])
    return call("get_weather", city="Lisbon") if "weather in" in prompt and "Sunny" not in prompt else "Fine."


@pytest.mark.parametrize(
    ("reply", "status", "finding"),
    [
        (sound_reply, 0, "An agent can rely"),
        (lambda prompt: sound_reply(prompt).replace("tool_call", "fn"), 1, "no call was read"),
        (lambda prompt: thought("Hm.").replace("think", "muse") + sound_reply(prompt), 1, "a marker leaked: <muse>"),
        (lambda prompt: sound_reply(prompt).replace("true", '"maybe"'), 1, "a call is not valid"),
    ],
)
def test_the_exit_status_says_whether_an_agent_can_rely_on_the_model(fake, reply, status, finding):
    fake.model = lambda asked: fake.encode(reply(fake.vocabulary.spell(asked.prompt)) + END)
    ended = subprocess.run([COMMAND, "check", "--upstream", fake.url], capture_output=True, text=True)
    assert (ended.returncode, finding in ended.stdout) == (status, True), ended.stdout + ended.stderr
