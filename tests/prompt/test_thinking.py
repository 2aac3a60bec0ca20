import pytest

from tests.prompt.templates import refusing, render, renderer, template, user
from tokenweir.model.template import ChatTemplate
from tokenweir.prompt.capabilities import probe_capabilities
from tokenweir.prompt.conversation import Conversation
from tokenweir.prompt.thinking import EFFORTS


def capabilities_with(reply):
    return probe_capabilities(ChatTemplate(template(reply=reply), {}))


@pytest.mark.parametrize(
    ("reply", "on", "off"),
    [
        ("", {}, {}),
        ("{{ '</think>' if enable_thinking is false }}", {"enable_thinking": True}, {"enable_thinking": False}),
        ("{{ '<think>' if thinking }}", {"thinking": True}, {"thinking": False}),
        ("{{ '<think>' if thinking_mode == 'thinking' }}", {"thinking_mode": "thinking"}, {"thinking_mode": "chat"}),
    ],
)
def test_an_effort_sets_the_switch_that_the_template_has(reply, on, off):
    capabilities = capabilities_with(reply)
    assert (capabilities.thinking.kwargs("low"), capabilities.thinking.kwargs("none")) == (on, off)


@pytest.mark.parametrize(
    ("reply", "levels"),
    [
        ("{{ reasoning_effort }}", "low low low medium high high high"),
        (
            refusing("reasoning_effort and reasoning_effort not in ['none', 'high']") + "{{ reasoning_effort }}",
            "none high high high high high high",
        ),
        ("{{ 'High' if reasoning_effort == 'high' else 'Max' }}", "high high high high high max max"),
        ("{{ '</think>' if reasoning_effort == 'low' }}", "low low low medium medium medium medium"),
    ],
)
def test_an_effort_becomes_the_nearest_level_that_the_template_knows(reply, levels):
    capabilities = capabilities_with(reply)
    assert [capabilities.thinking.kwargs(effort)["reasoning_effort"] for effort in EFFORTS] == levels.split()


def test_thinking_is_turned_off_by_a_phrase_where_there_is_no_switch():
    source = template(reply="{{ '</think>' if '/no_think' in messages[0].content else '<think>' }}")
    assert render(source, user("a")).start.markers == "<think>"
    assert render(source, user("a"), effort="none").start.markers == "</think>"


def test_the_request_beats_the_effort_which_beats_the_operator():
    source = template(reply="{{ '<think>' if (thinking if thinking is defined else enable_thinking) }}")
    writer = renderer(source, template_kwargs={"enable_thinking": True})

    def thinks(**fields):
        return writer.render(Conversation([user("a")], **fields)).start.markers == "<think>"

    assert thinks()
    assert not thinks(effort="none")
    assert thinks(effort="none", template_kwargs={"enable_thinking": True})
