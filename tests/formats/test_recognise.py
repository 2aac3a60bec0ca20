from dataclasses import replace

import pytest

from tests.formats.families import FAMILIES, HERMES, OBJECT, THINKS, Family, assert_round_trips, recognised
from tests.formats.vocabularies import END, small_files
from tests.support.models import files_with
from tokenweir.decoding.format import Calls, Delimiters, Format
from tokenweir.decoding.writing import write_calls
from tokenweir.errors import SetupError
from tokenweir.formats.definitions import read_format

THINK = Delimiters("<think>\n", "\n</think>\n\n")


def text_only(system="", prompt="", *tokens, end=END):
    """A template that renders neither calls nor reasoning."""
    template = (
        f"{system}{{% for message in messages %}}<|{{{{ message.role }}}}|>{{{{ message.content }}}}{end}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}<|assistant|>{prompt}{{% endif %}}"
    )
    return small_files(template, "<|user|>", "<|assistant|>", *tokens)


def end_tokens(files):
    """As found for a folder that names no end token."""
    found = recognised(replace(files, end_ids=frozenset()))
    return {files.vocabulary.spell([token]) for token in found.end_ids}


def test_a_built_in_format_is_recognised_on_a_real_vocabulary():
    files = files_with(HERMES.template, ["<|turn|>", "<think>", "</think>", "<tool_call>", "</tool_call>"], END)
    found = recognised(files)
    assert (found.format, found.is_fully_served, found.end_ids) == (read_format("hermes"), True, files.end_ids)
    assert found.reason == "the built-in format hermes reads the template's own replies"
    assert [probe.name for probe in found.probes][:3] == ["text", "reasoning, then text", "a call"]
    assert_round_trips(HERMES, files, found.format)


@pytest.mark.parametrize(
    ("thought", "reasoning"), [("", None), ("<muse>$THOUGHT</muse>\n", Delimiters("<muse>", "</muse>\n"))]
)
def test_known_calls_may_come_with_new_reasoning_or_none(thought, reasoning):
    format = recognised(replace(HERMES, thought=thought).files()).format
    assert format == Format("hermes", reasoning, calls=read_format("hermes").calls)


def test_a_built_in_format_takes_on_the_templates_whitespace():
    format = recognised(FAMILIES["laguna"].files()).format
    assert format.name == "glm"
    assert write_calls(format.calls, [("f", {"k": "v"})]) == (
        "<tool_call>f\n<arg_key>k</arg_key>\n<arg_value>v</arg_value>\n</tool_call>\n"
    )


def test_whitespace_before_a_call_is_written_once():
    family = Family(f"\n<call>{OBJECT}</call>", thought="<think>$THOUGHT</think>", text="\n$TEXT")
    format = recognised(family.files()).format
    assert (format.reasoning.close, format.calls.open) == ("</think>", "\n<call>")


def test_a_format_that_only_tolerates_the_calls_loses_to_one_that_writes_them():
    format = recognised(Family('<tool_call>{"name": "$NAME", "args": $JSON}</tool_call>').files()).format
    assert (format.name, format.calls.envelope) == ("derived", '{"name": "{name}", "args": {arguments}}')


def test_tags_that_a_template_takes_off_past_replies_are_the_models_own():
    strips = "{% set _ = ''.split('</think>')[-1].split('<answer>')[-1].strip('</answer>') %}"
    format = recognised(text_only(strips)).format
    assert (format.reasoning, format.text) == (THINK, Delimiters("<answer>\n", "\n</answer>"))


class TestReasoningThatIsNeverRendered:
    @pytest.mark.parametrize(
        ("files", "reasoning"),
        [
            (text_only(), None),
            (text_only("", "<think>\n"), THINK),
            (text_only("", "", "<think>", "</think>"), THINK),
            (text_only("", "", "[THINK]", "[/THINK]"), Delimiters("[THINK]", "[/THINK]")),
            (text_only("{# ◁think▷ ◁/think▷ #}"), Delimiters("◁think▷", "◁/think▷")),
            (text_only("", "<|muse_start|>", "<|muse_end|>"), Delimiters("<|muse_start|>", "<|muse_end|>")),
            (text_only("", "{{ '<a></b> ' if enable_thinking is false }}"), Delimiters("<a>", "</b> ")),
            (text_only("", "{{ '<a>' if enable_thinking else '<b>' }}"), Delimiters("<a>", "<b>")),
            (text_only("", "{{ '<|quick|>' if enable_thinking is false }}"), None),
            (text_only("", "{{ '<reply>' if enable_thinking is false }}", "</reply>", "<|/assistant|>"), None),
        ],
    )
    def test_its_markers_come_from_the_prompts_the_source_or_the_vocabulary(self, files, reasoning):
        found = recognised(files)
        assert (found.format.reasoning, found.passes_probes) == (reasoning, True)

    def test_a_dropped_closer_is_not_held_against_the_format(self):
        found = recognised(replace(HERMES, thought="", header="<|turn|>assistant\n<think>\n").files("</think>"))
        assert (found.format.reasoning, found.is_fully_served) == (THINK, True)


class TestCallsThatAreNeverRendered:
    TOOLS = "{{ tools | tojson }}"

    def test_a_template_without_tools_gets_tagged_json(self):
        found = recognised(text_only())
        assert (found.format.calls, found.passes_probes) == (read_format("hermes").calls, True)

    @pytest.mark.parametrize(
        ("instructions", "tokens", "name"),
        [
            ("Put each call in <tool_call></tool_call>.", (), "hermes"),
            ("Write <tool_call><function=f><parameter=k>v</parameter></function></tool_call>.", (), "qwen3-coder"),
            ("Say <|tool_call|> and a list.", ("<tool_call>", "</tool_call>"), "granite-3"),
            ("", ("<|tool_call_start|>", "<|tool_call_end|>"), "lfm2"),
        ],
    )
    def test_known_markers_are_found_in_the_instructions_or_the_vocabulary(self, instructions, tokens, name):
        found = recognised(text_only(self.TOOLS + instructions, "", *tokens))
        assert (found.format.calls, found.passes_probes) == (read_format(name).calls, True)

    def test_new_markers_are_taken_from_an_example(self):
        found = recognised(text_only(self.TOOLS + 'Like so: <use>[{"name": ..., "arguments": ...}]</use>'))
        envelope = '{"name": "{name}", "arguments": {arguments}}'
        assert found.format.calls == Calls(section=Delimiters("<use>[", "]</use>"), envelope=envelope, separator=", ")

    def test_with_no_clue_the_model_serves_text(self):
        found = recognised(text_only(self.TOOLS))
        assert (found.format.calls, found.is_fully_served) == (None, False)
        assert found.reason == (
            "the template shows tools, but neither renders a call nor describes one; "
            "`tokenweir check` shows the details"
        )


def test_unreadable_calls_leave_text_and_reasoning():
    found = recognised(Family("with $EACH do $NAME", argument="$RAW", comma=" and ", **THINKS).files())
    assert (found.format.calls, found.format.reasoning, found.is_fully_served) == (None, THINK, False)
    assert "no shape that tokenweir can read; `tokenweir check`" in found.reason
    problems = {probe.name: probe.problem for probe in found.probes}
    assert problems["text"] is None
    assert problems["a call"] == "read no call, from 'with Zzalpha and Zzbeta do zz_first'"


def test_a_template_that_prints_values_carelessly_is_served_with_a_warning():
    found = recognised(Family("$NAME($EACH)", ("<calls>", "\n", "</calls>"), '$KEY="$PRINTED"', ", ").files())
    assert (found.format.calls.arguments, found.is_fully_served) == ("python", False)
    assert "do not come back intact (typed arguments); `tokenweir check`" in found.reason


def test_a_template_that_refuses_everything_is_no_crash():
    assert recognised(small_files("{{ raise_exception('no') }}")).format.name == "hermes"


class TestAFormatThatIsSet:
    def test_it_is_checked_and_used_as_written(self):
        written = {"extends": "hermes", "calls": {"separator": "\n\n"}}
        found = recognised(HERMES.files(), written)
        assert (found.format, found.is_fully_served) == (read_format(written), True)

    def test_a_failed_probe_is_reported_and_the_format_used_all_the_same(self):
        found = recognised(HERMES.files(), {"extends": "hermes", "reasoning": {"close": "</thonk>"}})
        assert (found.format.reasoning.close, found.is_fully_served) == ("</thonk>", False)
        assert found.probes[1].problem.startswith("read the reasoning as 'Zzthought\\n</think>\\n\\nZzanswer'")
        assert "(reasoning, then text" in found.reason
        assert "tokenweir check" in found.reason

    def test_a_mistake_stops_the_start(self):
        with pytest.raises(SetupError, match="unknown field `cals`"):
            recognised(HERMES.files(), {"cals": {}})


class TestEndTokens:
    def test_the_token_after_a_reply_ends_it_and_no_closer_does(self):
        assert end_tokens(FAMILIES["kimi-k3"].files()) == {END}

    def test_a_token_between_the_messages_of_a_turn_does_not(self):
        assert end_tokens(FAMILIES["inkling"].files()) == {END}

    def test_calls_may_have_an_end_token_of_their_own(self):
        template = HERMES.template.replace(f'"{END}"', f'"<|wait|>" if message.tool_calls else "{END}"')
        assert end_tokens(small_files(template, "<|turn|>", "<|wait|>")) == {END, "<|wait|>"}

    def test_without_one_the_next_messages_token_ends_the_reply(self):
        assert end_tokens(text_only(end="")) == {"<|user|>"}


def test_each_sample_is_encoded_once(monkeypatch):
    files, texts = FAMILIES["arguments first"].files(), []
    encode = files.vocabulary.tokenizer.encode
    monkeypatch.setattr(files.vocabulary.tokenizer, "encode", lambda text: texts.append(text) or encode(text))
    assert len(recognised(files).probes) == len(texts)
