"""What comes in mid conversation leaves the prompt before it as it was."""

from itertools import pairwise

import pytest
from msgspec.structs import replace

from tests.prompt.templates import (
    CALLS,
    LENIENT,
    MARKERS,
    REASONING,
    TEXT,
    TEXT_ONLY,
    WEATHER,
    assistant,
    call,
    controls_in,
    render,
    renderer,
    result,
    system,
    template,
    turns,
    user,
)
from tests.support.models import files_with
from tokenweir.model.ids import Ids
from tokenweir.model.images import Image, Vision
from tokenweir.prompt.conversation import Conversation, Message, Spelling
from tokenweir.prompt.next_prefix import next_prefix
from tokenweir.prompt.splicing import anchor_of


def dropping(ends_loop="later.role == 'user'", text=TEXT):
    """It shows reasoning only until a message that ends the tool loop."""
    ended = "{% set ended %}{% for later in messages[loop.index:] if " + ends_loop + " %}x{% endfor %}{% endset %}"
    return template(ended + "{% if not ended %}" + REASONING + "{% endif %}" + text + CALLS)


TEXT_AND_IMAGES = (
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ part.text }}{{ '<|é|>' if part.type == 'image' and m.role == 'user' }}{% endfor %}{% endif %}"
)
LOOP = [user("Go."), assistant("", call(), reasoning="Hm."), result("Rain.")]
TIDES = {
    "type": "function",
    "function": {"name": "tides", "strict": True, "description": "<|end|>", "parameters": {"required": ["port"]}},
}
VERDICT = {"type": "object", "properties": {"wet": {"type": "boolean", "description": "Take a coat? <|end|>"}}}
SOURCES = pytest.mark.parametrize("source", [LENIENT, dropping(), TEXT_ONLY], ids=["lenient", "dropping", "text"])


def up_to(word, text):
    return text[: text.index(word) + len(word)]


def adding(message, *tools):
    return replace(message, added_tools=tools)


def screenshots(count, id="1"):
    images = [Image(f"{id}.{n}", False, "image/png") for n in range(count)]
    return [assistant("", call(id), reasoning="Hm."), Message("tool", call_id=id, parts=images)]


def spelled(turn, text, after):
    """The turn as recall gives it, had the model written `text` letter by letter."""
    tokenizer = files_with(LENIENT, MARKERS).vocabulary.tokenizer
    ids = [token for letter in text for token in tokenizer.encode(letter)]
    return replace(turn, spelling=Spelling(anchor_of(after.rendering), Ids.of(ids).items, len(ids), text))


@SOURCES
@pytest.mark.parametrize("tools", [[WEATHER], []], ids=["more", "first"])
@pytest.mark.parametrize(
    "ending",
    [
        [adding(LOOP[2], TIDES)],
        [LOOP[2], adding(system(""), TIDES)],
        [LOOP[2], adding(Message("developer", "More."), TIDES)],
    ],
)
def test_a_late_tool_is_shown_in_its_place(source, tools, ending):
    before = render(source, *LOOP, tools=tools)
    after = render(source, *LOOP[:2], *ending, tools=tools)
    assert after.text.startswith(up_to("Rain.", before.text))
    assert '{"name": "tides", "description": "<|end|>", "parameters": {"required": ["port"]}}' in after.text
    assert ("<call>tool_name" in after.text.partition("Rain.")[2]) == (not tools)
    assert controls_in(after).count("<|end|>") == after.text.count("<|end|>") - 1


def test_a_tool_that_is_added_before_the_first_turn_joins_the_templates_list():
    text = render(LENIENT, adding(system(""), TIDES), user("a"), tools=[WEATHER]).text
    assert text == "[weather][tides]<|start|>user:a<|end|><|start|>assistant:"


def test_a_tool_that_is_found_again_is_shown_once():
    found = [LOOP[1], adding(LOOP[2], TIDES)]
    assert render(LENIENT, LOOP[0], *found, *found).text.count('"tides"') == 1


@pytest.mark.parametrize("role", ["system", "developer"])
@pytest.mark.parametrize("ends_loop", ["later.role in ('user', ROLE)", "later.role == ROLE or not enable_thinking"])
def test_a_note_beside_a_result_keeps_the_loops_reasoning(role, ends_loop):
    source = dropping(ends_loop.replace("ROLE", repr(role)), "{{ '!' if m.role == 'developer' }}" + TEXT)
    source += "{{ '<think>' if enable_thinking }}"
    shown = turns(source, *LOOP, Message(role, "Hurry."), tools=[WEATHER], effort="high")
    assert shown[1].startswith("assistant:<think>Hm.")
    assert shown[2].startswith("tool:Rain.\n\nHurry.")


@SOURCES
@pytest.mark.parametrize(("messages", "last"), [(LOOP[:1], "Go."), (LOOP, "Rain.")])
def test_the_schema_of_an_answer_is_shown_at_the_end(source, messages, last):
    before = render(source, *messages, tools=[WEATHER])
    after = render(source, *messages, tools=[WEATHER], answer_schema=VERDICT)
    assert after.text.startswith(up_to(last, before.text))
    assert "Take a coat?" in after.text.partition(last)[2]
    assert controls_in(after).count("<|end|>") == after.text.count("<|end|>") - 1


def test_the_schema_of_an_answer_comes_before_a_prefill():
    text = render(LENIENT, user("Go."), assistant('{"wet"'), ending="continue", answer_schema=VERDICT).text
    assert "Take a coat?" in text
    assert text.endswith('<|start|>assistant:{"wet"')


@pytest.mark.parametrize("schema", [{}, {"type": "object"}, {"type": "object", "additionalProperties": True}])
def test_a_schema_that_any_object_meets_is_not_shown(schema):
    assert render(LENIENT, user("a"), answer_schema=schema).text == "<|start|>user:a<|end|><|start|>assistant:"


def test_an_answer_under_a_schema_gets_its_own_ids_back():
    first = render(LENIENT, user("Go."), answer_schema=VERDICT)
    turn = spelled(assistant("true"), "true", after=first)
    second = render(LENIENT, user("Go."), turn, user("And now?"), answer_schema=VERDICT)
    assert [len(reused) for reused in second.reused] == [4]
    assert second.text.count("Take a coat?") == 1


def test_an_image_in_a_result_does_not_end_the_loop():
    conversation = Conversation([user("Go."), *screenshots(1)], [WEATHER])
    prompt = renderer(dropping(text=TEXT_AND_IMAGES)).render(conversation, vision=Vision(None, 4))
    assert "<think>Hm.</think>" in prompt.text
    assert prompt.text.endswith("<|start|>tool:<|é|><|end|><|start|>assistant:")
    assert len(prompt.images) == 1


def test_an_image_follows_in_a_users_turn_where_that_costs_nothing():
    conversation = Conversation([user("Go."), *screenshots(1)], [WEATHER])
    prompt = renderer(template(REASONING + TEXT_AND_IMAGES + CALLS)).render(conversation, vision=Vision(None, 4))
    assert prompt.text.endswith("<|start|>user:The images that the tools returned:<|é|><|end|><|start|>assistant:")


def test_old_images_go_in_batches():
    writer = renderer(image_placeholder="<|é|>")
    messages, prompts = [user("Go.")], []
    for step in range(17):
        messages = messages + screenshots(1, str(step))
        prompts.append(writer.render(Conversation(messages), vision=Vision(None, 8)))
    assert [len(prompt.images) for prompt in prompts[7:]] == [8, 5, 6, 7, 8, 5, 6, 7, 8, 5]
    assert sum(not after.text.startswith(before.text) for before, after in pairwise(prompts)) == 3


def test_a_batch_takes_no_image_that_the_model_has_yet_to_see():
    conversation = Conversation([user("Go."), *screenshots(2, "old"), *screenshots(7, "new")])
    prompt = renderer(image_placeholder="<|é|>").render(conversation, vision=Vision(None, 8))
    assert [slot.image.place for slot in prompt.images] == [f"new.{n}" for n in range(7)]


@SOURCES
@pytest.mark.parametrize("said", ["Thanks.", "\nAnd?", "Yes"])
def test_the_next_prefix_reaches_to_the_users_next_words(source, said):
    writer = renderer(source)
    turn = spelled(assistant("Wet."), "Wet.", after=writer.render(Conversation(LOOP, [WEATHER])))
    prefix = next_prefix(writer.render, Conversation([*LOOP, turn], [WEATHER], answer_schema=VERDICT))
    ids = list(writer.render(Conversation([*LOOP, turn, user(said)], [WEATHER])).ids)
    assert ids[: len(prefix)] == prefix
    assert files_with(source, MARKERS).vocabulary.spell(ids[len(prefix) :]) == said + "<|end|><|start|>assistant:"


def test_there_is_no_next_prefix_with_images():
    conversation = Conversation([user("Go."), *screenshots(1), assistant("Red.")])
    assert next_prefix(renderer(image_placeholder="<|é|>").render, conversation, Vision(None, 8)) == []
