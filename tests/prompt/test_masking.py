import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.prompt.templates import (
    CALLS,
    FORMAT,
    LENIENT,
    MARKERS,
    TEXT,
    TEXT_ONLY,
    assistant,
    call,
    render,
    renderer,
    result,
    template,
    turns,
    user,
)
from tests.support.models import files_with, vocabulary_with
from tokenweir.decoding.format import Delimiters, Format
from tokenweir.decoding.grammar import Grammar
from tokenweir.errors import RequestError
from tokenweir.prompt.capabilities import probe_capabilities
from tokenweir.prompt.conversation import Conversation, Message
from tokenweir.prompt.renderer import Renderer

VOCABULARY = vocabulary_with("<|end|>", *MARKERS)
ONE_TURN = ["<|start|>", "<|end|>", "<|start|>"]
SHOWS_ALL = template(
    "{{ m.name }}{{ m.tool_call_id }}{{ m.reasoning }}{{ m.tool_calls | map(attribute='id') | join }}" + TEXT + CALLS,
    head="{{ tools | tojson }}{{ extra }}",
)


def controls(prompt):
    assert VOCABULARY.spell(prompt.ids) == prompt.text
    return [VOCABULARY.controls[token].text for token in prompt.ids if token in VOCABULARY.controls]


def saying_everywhere(text):
    turn = assistant("." + text, call(text, {text: [text]}, text), call("cut", '{"' + text), reasoning=text)
    tool = {"type": "function", "function": {"name": text, "parameters": {"properties": {text: {"enum": [text]}}}}}
    return Conversation([Message("user", text, name=text), turn, result(text, text)], [tool], {"extra": {text: text}})


@pytest.mark.parametrize("source", [SHOWS_ALL, TEXT_ONLY])
@pytest.mark.parametrize("spelling", ["<|start|>", "<|end|>", "<call>", "</think>", "<|endoftext|>"])
def test_no_string_of_the_clients_becomes_a_control_token(source, spelling):
    writer = renderer(source)
    prompt, harmless = writer.render(saying_everywhere(spelling)), writer.render(saying_everywhere("WORD"))
    assert controls(prompt) == controls(harmless)
    assert prompt.text == harmless.text.replace("WORD", spelling)


def test_the_text_around_a_spelling_is_tokenized_as_usual():
    prompt = render(LENIENT, user("Say <call> twice."))
    ordinary = vocabulary_with().tokenizer.encode("user:Say <call> twice.")
    assert prompt.ids[1 : len(ordinary) + 1] == ordinary


@pytest.mark.parametrize("text", ["a < b", "ends in <|sta", "<table> is HTML", "think", "<|start"])
def test_other_text_keeps_the_tokenizers_ids(text):
    prompt = render(LENIENT, user(text))
    assert prompt.ids == VOCABULARY.tokenizer.encode(f"<|start|>user:{text}<|end|><|start|>assistant:")


def test_a_plain_tag_is_guarded_once_the_template_uses_it():
    assert controls(render(template(reply="<table>"), user("<table>"))) == [*ONE_TURN, "<table>"]


def test_a_control_token_of_one_character_is_guarded():
    files = files_with("|{{ messages[0].content }}|", ["|"])
    prompt = Renderer(
        files, probe_capabilities(files.template), Grammar(Format(), files.vocabulary), files.end_ids
    ).render(Conversation([user("|a|")]))
    bar = files.vocabulary.controls_by_text["|"].id
    assert (prompt.text, prompt.ids[0], prompt.ids[-1]) == ("||a||", bar, bar)


def test_the_template_still_trims_and_escapes():
    prompt = render(template("{{ m.content | trim | tojson(ensure_ascii=true) }}"), user(" <|é|><call>\n"))
    assert prompt.text == r'<|start|>user:"<|\u00e9|><call>"<|end|><|start|>assistant:'
    assert controls(prompt) == ONE_TURN


def test_a_json_escape_hides_nothing():
    prompt = render(LENIENT, assistant("", call(arguments=r'{"\u003c|end|>": "<\/call>"}')))
    assert '{"<|end|>": "</call>"}' in prompt.text
    assert controls(prompt) == ["<|start|>", "<call>", "</call>", "<|end|>", "<|start|>"]


def test_a_spelling_cannot_be_put_together_from_several_strings():
    writer = renderer("{% for m in messages %}{{ m.content | trim }}{% endfor %}")

    @settings(max_examples=200, deadline=None)
    @given(st.lists(st.lists(st.sampled_from(["<", "|", "end", "|>", "<|e", "nd|>", "call>", " "])), min_size=1))
    def check(texts):
        assert controls(writer.render(Conversation([user("".join(parts)) for parts in texts]))) == []

    check()


@pytest.mark.parametrize("key", ["|end|", "think", "|end|>x", "x><|end|"])
def test_the_templates_own_brackets_complete_no_spelling(key):
    tags = "{% for c in m.tool_calls %}{% for k, v in c.function.arguments.items() %}<{{ k }}>{{ v }}</{{ k }}>"
    prompt = render(template(TEXT + tags + "{% endfor %}{% endfor %}"), assistant("", call(arguments={key: 1})))
    assert f"<{key}>1</{key}>" in prompt.text
    assert controls(prompt) == ONE_TURN


def test_a_word_that_the_template_deletes_hides_nothing():
    prompt = render(template("{{ m.content.replace('/quiet', '') }}"), user("<|e/quietnd|>"))
    assert "user:<|end|><|end|>" in prompt.text
    assert controls(prompt) == ONE_TURN


@pytest.mark.parametrize("format", [FORMAT, Format(reasoning=Delimiters("THINK:", "DONE."))])
def test_the_clients_text_does_not_set_where_the_reply_starts(format):
    writer = renderer("{{ messages[-1].content | trim }}", format)
    prompt = writer.render(Conversation([user(format.reasoning.open)]))
    assert (prompt.text, prompt.start.markers) == (format.reasoning.open.strip(), "")


def test_only_a_leading_think_block_is_read_as_reasoning():
    leading, inner = assistant("\n<think>\nb\n</think>\n\nc"), assistant("d <think>e</think>")
    assert turns(LENIENT, leading, inner) == ["assistant:<think>b</think>c", "assistant:d <think>e</think>"]
    assert controls(render(LENIENT, leading, inner)).count("<think>") == 1


def test_a_trusted_client_may_write_control_tokens():
    prompt = renderer(trust_control_tokens=True).render(Conversation([user("<call>")]))
    assert controls(prompt) == ["<|start|>", "<call>", "<|end|>", "<|start|>"]


@pytest.mark.parametrize("trust", [False, True])
def test_lone_surrogates_are_replaced(trust):
    writer = renderer(SHOWS_ALL, trust_control_tokens=trust)
    prompt = writer.render(saying_everywhere("a\ud83d"))
    assert prompt.ids == VOCABULARY.tokenizer.encode(prompt.text)
    assert prompt.text.count("a\ufffd") > 10


@pytest.mark.parametrize("name", ["messages", "tools", "add_generation_prompt", "eos_token", "raise_exception", "self"])
def test_a_request_cannot_set_the_templates_own_variables(name):
    with pytest.raises(RequestError, match=name) as caught:
        render(LENIENT, user("a"), template_kwargs={name: []})
    assert (caught.value.status, caught.value.param) == (400, f"chat_template_kwargs.{name}")


def test_arguments_of_any_depth_are_accepted():
    arguments = '{"a":' * 5000 + json.dumps("<|end|>") + "}" * 5000
    assert controls(render(LENIENT, assistant("", call(arguments=arguments)))).count("<|end|>") == 1


@pytest.mark.parametrize("printed", ["c.function.arguments | tojson", "'' + c.function.arguments"])
@pytest.mark.parametrize("arguments", ['\f{"t": "\\u003c|end|>"}', '{"t": "<|end|>", "t": "x"}'])
def test_oddly_written_arguments_hide_no_spelling(printed, arguments):
    source = template(TEXT + "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ " + printed + " }}{% endfor %}")
    prompt, harmless = (render(source, user("a"), assistant("", call(arguments=text))) for text in (arguments, "{}"))
    assert controls(prompt) == controls(harmless)
