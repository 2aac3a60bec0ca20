import pytest

from tests.support.chat import ask
from tests.support.chat_model import CLOCK, END, call, thought
from tests.support.fake_server import on_every_kind
from tests.support.gateway import entry, running_gateway


def thinks(fake, reasoning):
    """It answers only once its reasoning has been closed for it."""
    fake.model = lambda asked: fake.encode(("Done." if b"</think>" in fake.said(asked) else reasoning) + END)


@on_every_kind
@pytest.mark.parametrize("per_event", [1, 1000])
def test_a_budget_closes_the_reasoning_with_the_formats_tokens(fake, client, per_event):
    thinks(fake, "<think>\none two three four five six")
    fake.per_event = per_event
    answer = ask(client, thinking_token_budget=4, max_tokens=100)
    assert answer.reasoning == "one two three"
    assert answer.text == "Done."
    assert answer.finish == "stop"
    assert fake.said(fake.asked[1]).decode() == thought("one two three")
    assert fake.asked[1].max_tokens == 100 - len(fake.encode(thought("one two three")))


@pytest.mark.parametrize(
    "budget",
    [
        {"reasoning_budget_tokens": 0},
        {"thinking_budget_tokens": 0},
        {"thinking_budget": 0},
        {"reasoning": {"max_tokens": 0}},
    ],
)
def test_every_spelling_of_the_budget_works(fake, client, budget):
    thinks(fake, "<think>\none two")
    answer = ask(client, **budget)
    assert (answer.reasoning, answer.text) == ("", "Done.")


def test_a_budget_does_not_cut_a_character_in_two(fake, client):
    thinks(fake, "<think>\n🦜🦜🦜")
    assert ask(client, thinking_budget=2).reasoning == "🦜"


def test_reasoning_within_the_budget_takes_one_leg(fake, client):
    fake.says(thought("Short.") + "A long answer, which the budget does not touch.")
    assert ask(client, thinking_budget=5).text == "A long answer, which the budget does not touch."
    assert len(fake.asked) == 1


def test_a_models_default_budget_gives_way_to_the_request(fake):
    thinks(fake, thought("one two three") + "Own.")
    with running_gateway(entry(fake, thinking_budget=2)) as client:
        assert (ask(client).reasoning, ask(client, thinking_budget=-1).text) == ("one", "Own.")


def test_ensure_answer_continues_a_turn_that_ends_in_its_reasoning_once(fake, client):
    thinks(fake, "<think>\nIt is 4 <")
    assert (ask(client).reasoning, ask(client).text) == ("It is 4 <", "")
    with running_gateway(entry(fake, ensure_answer=True)) as ensuring:
        answer = ask(ensuring)
        assert (answer.reasoning, answer.text, answer.finish) == ("It is 4 <", "Done.", "stop")
        assert ask(ensuring, max_tokens=3).finish == "length"

        fake.reset()
        fake.says("<think>\nI need it.\n" + call("get_time"))
        assert ask(ensuring, tools=[CLOCK]).calls == [("get_time", {})]
        assert len(fake.asked) == 1

        fake.model = lambda asked: fake.encode("<think>\nAgain." + END)
        assert ask(ensuring).reasoning == "Again.Again."
