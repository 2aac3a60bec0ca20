import pytest

from tests.prompt.templates import LENIENT, assistant, call, render, template, user
from tokenweir.decoding.format import Start
from tokenweir.errors import RequestError

HEAD = "<|start|>user:a<|end|><|start|>assistant:"
TRIMMING = template("\n{{ m.content | trim }}")
SWITCHED = template(reply="{{ '<think>\n' if enable_thinking else '</think>' }}")


def continued(source, last):
    prompt = render(source, user("a"), last, ending="continue")
    return prompt.text.rpartition("assistant:")[2], prompt.start


@pytest.mark.parametrize("text", ["It is ", "", "a", "Write <think>", "<|end|>"])
def test_the_prompt_ends_with_the_last_message(text):
    prompt = render(LENIENT, user("a"), assistant(text), ending="continue")
    assert (prompt.text, prompt.start) == (HEAD + text, Start("", text))


def test_a_template_that_trims_also_trims_the_prefill():
    assert continued(TRIMMING, assistant(" It is ")) == ("\nIt is", Start("", "It is"))
    assert continued(TRIMMING, assistant("")) == ("\n", Start("", ""))


def test_the_markers_before_the_prefill_are_the_start():
    assert continued(LENIENT, assistant("c", reasoning="b")) == ("<think>b</think>c", Start("</think>", "c"))


@pytest.mark.parametrize("source", [LENIENT, SWITCHED])
@pytest.mark.parametrize("last", [assistant("<think>Let me"), assistant(reasoning="Let me")])
def test_unfinished_reasoning_is_continued(source, last):
    assert continued(source, last) == ("<think>\nLet me", Start("<think>\n", "Let me"))


@pytest.mark.parametrize("last", [assistant("<think>Let me"), assistant(reasoning="Let me")])
def test_reasoning_is_continued_with_no_message_before_it(last):
    prompt = render(LENIENT, last, ending="continue")
    assert prompt.text == "<|start|>user:Continue.<|end|><|start|>assistant:<think>\nLet me"


def test_a_closed_think_block_is_kept_though_the_template_would_drop_it():
    last = assistant("<think>b</think>c")
    assert continued(TRIMMING, last) == ("<think>\nb\n</think>\nc", Start("</think>\n", "c"))


@pytest.mark.parametrize("messages", [[], [user("a")], [user("a"), assistant("b", call())]])
def test_only_an_answer_can_be_continued(messages):
    with pytest.raises(RequestError) as caught:
        render(LENIENT, *messages, ending="continue")
    assert (caught.value.status, caught.value.param) == (400, "messages")
