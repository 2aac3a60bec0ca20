import pytest

from tests.prompt.templates import WEATHER, assistant, call, result, system, user
from tests.support.models import vocabulary_with
from tokenweir.model.shipped_templates import shipped_template
from tokenweir.model.template import ChatTemplate
from tokenweir.prompt.adapt import render_text
from tokenweir.prompt.capabilities import probe_capabilities
from tokenweir.prompt.conversation import Conversation

V32 = {"model_type": "deepseek_v32"}
HISTORY = [
    system("S"),
    user("U1"),
    assistant("A1", reasoning="R1"),
    user("U2"),
    assistant("", call("1", {"city": "Oslo", "days": [1]}), call("2"), reasoning="R2"),
    result("X", "1"),
    result("Y", "2"),
]
INVOKES = """\
<｜DSML｜invoke name="weather">
<｜DSML｜parameter name="city" string="true">Oslo</｜DSML｜parameter>
<｜DSML｜parameter name="days" string="false">[1]</｜DSML｜parameter>
</｜DSML｜invoke>
<｜DSML｜invoke name="weather">

</｜DSML｜invoke>
"""


def prompt(config, conversation, tokens=()):
    template = ChatTemplate(shipped_template(vocabulary_with("｜DSML｜", *tokens), config), {})
    return render_text(template, probe_capabilities(template), conversation)


def test_other_vocabularies_get_no_template():
    assert shipped_template(vocabulary_with(), V32) is None


@pytest.mark.parametrize(
    ("config", "tokens", "section"),
    [
        ({}, (), "tool_calls"),
        (V32, (), "function_calls"),
        ({}, ("<｜fim▁hole｜>",), "function_calls"),
        ({}, ("<｜fim▁hole｜>", "<｜latest_reminder｜>"), "tool_calls"),
    ],
)
def test_the_edition_follows_from_the_config_or_the_vocabulary(config, tokens, section):
    text = prompt(config, Conversation([user("U")], [WEATHER]), tokens)
    assert f"\n<｜DSML｜{section}>\n" in text
    assert '\n{"name": "weather", "description": "Sky.", ' in text


def test_v32_goes_on_after_its_results_and_drops_old_reasoning():
    assert prompt(V32, Conversation(HISTORY, effort="medium")) == (
        "<｜begin▁of▁sentence｜>S<｜User｜>U1<｜Assistant｜></think>A1<｜end▁of▁sentence｜><｜User｜>U2"
        f"<｜Assistant｜><think>R2</think>\n\n<｜DSML｜function_calls>\n{INVOKES}</｜DSML｜function_calls>"
        "<｜end▁of▁sentence｜>\n\n<function_results>\n<result>X</result>\n<result>Y</result>\n</function_results>"
        "\n\n<think>"
    )


def test_v4_has_results_in_a_user_turn_and_keeps_reasoning_beside_tools():
    assert prompt({}, Conversation(HISTORY, effort="medium")) == (
        "<｜begin▁of▁sentence｜>S<｜User｜>U1<｜Assistant｜><think>R1</think>A1<｜end▁of▁sentence｜><｜User｜>U2"
        f"<｜Assistant｜><think>R2</think>\n\n<｜DSML｜tool_calls>\n{INVOKES}</｜DSML｜tool_calls><｜end▁of▁sentence｜>"
        "<｜User｜><tool_result>X</tool_result>\n\n<tool_result>Y</tool_result><｜Assistant｜><think>"
    )


def test_v41_has_its_own_tags_effort_and_system_token():
    messages = [user("U"), assistant("", call("1", {"a": 1}), reasoning="R"), result("X", "1"), system("S")]
    assert prompt({"model_type": "deepseek_v41"}, Conversation(messages, effort="low")) == (
        "<｜begin▁of▁sentence｜><｜System｜>Reasoning Effort: 50 (range 1-100, the higher the value, the more thorough "
        "the reasoning)\n\n<｜User｜>U<｜Assistant｜><think>R</think>\n\n<｜DSML｜ calls>\n"
        '<｜DSML｜ invoke name="weather">\n<｜DSML｜ parameter name="a" string="false">1</｜DSML｜ parameter>\n'
        "</｜DSML｜ invoke>\n</｜DSML｜ calls><｜end▁of▁sentence｜><｜User｜><tool_result>X</tool_result>"
        "<｜System｜>S<｜Assistant｜><think>"
    )


def test_an_unknown_edition_gets_no_template():
    assert shipped_template(vocabulary_with("｜DSML｜"), {"model_type": "deepseek_v5"}) is None
