"""The page in a real browser."""

import json
import shlex

import pytest
from playwright.sync_api import expect

from tests.support.chat import CHAT, fold_stream
from tests.support.chat_model import END, call, thought
from tests.support.fake_server import Fault
from tests.support.gateway import entry, running_gateway

MARKUP = '<script>document.title = "run"</script><img src=x onerror="document.title = 1">'


@pytest.fixture
def inspector(page, client):
    page.goto(client.url)
    expect(page.locator("#model")).to_have_value("fake")
    return page


def say(page, text):
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")


def became(page, role):
    return "".join(page.locator(f".output:visible [data-role={role}]").all_text_contents())


def expect_finish(page, reason):
    expect(page.locator(".figures").last).to_contain_text(f"finish: {reason}")
    expect(page.locator("#send")).to_have_text("Send")


def copied_curl(page):
    page.get_by_role("button", name="Copy as curl").click()
    expect(page.locator("#curl-note")).to_have_text("Copied.")
    return page.evaluate("navigator.clipboard.readText()")


def test_reasoning_and_a_call_stream_in_and_the_conversation_goes_on(inspector, fake):
    fake.says(thought("Look it up.") + call("get_weather", city="東京"))
    fake.pause = 0.005
    inspector.get_by_label("Offer tools").check()
    say(inspector, "Weather?")
    expect_finish(inspector, "tool_calls")
    expect(inspector.locator(".block p")).to_have_text(["Look it up.", 'get_weather {"city": "東京"}'])
    expect(inspector.locator(".figures")).to_contain_text("first after")
    assert [became(inspector, role) for role in ("reasoning", "name", "held")] == ["Look it up.", "get_weather", ""]

    fake.says("Sunny.")
    expect(inspector.get_by_label("Result of get_weather")).to_be_focused()
    inspector.keyboard.type("21 C\n")
    expect_finish(inspector, "stop")
    prompt = fake.vocabulary.spell(fake.asked[-1].prompt)
    assert f"{call('get_weather', city='東京')}{END}\n<|turn|>tool\n21 C{END}" in prompt
    assert became(inspector, "content") == "Sunny."
    inspector.get_by_role("button", name="Show tokens").click()
    assert became(inspector, "name") == "get_weather"


def test_a_reply_shows_before_it_ends_and_stop_closes_the_upstream(inspector, fake):
    fake.says("One two three")
    fake.faults = [Fault("stall", after=2)]
    say(inspector, "Count")
    expect(inspector.locator(".block p")).to_have_text("One two")
    inspector.get_by_role("button", name="Stop").click()
    expect(inspector.locator("#message")).to_have_value("Count")
    assert fake.asked[0].was_abandoned.wait(10)


def test_a_token_tells_its_facts_to_the_pointer_and_to_the_keyboard(inspector, fake):
    fake.says("one two three")
    inspector.get_by_text("Tools, stops and sampling").click()
    inspector.get_by_label("Stops").fill("two three")
    say(inspector, "Count")
    expect_finish(inspector, 'stop at "two three"')
    detail = inspector.locator(".detail:visible dd")
    inspector.locator(".output .token").nth(1).hover()
    expect(detail).to_have_text(
        [
            "2 of 3 · id 734 · ordinary token",
            "20 74 77 6f",
            "content “ ”, then trimmed by a stop “two”",
            "for 1 token, until token 3 “ three”",
        ]
    )
    inspector.get_by_role("group", name="Output tokens").press("ArrowLeft")
    expect(detail.nth(1)).to_have_text("6f 6e 65")


def test_markup_is_only_ever_text(inspector, fake):
    fake.says(thought(MARKUP) + MARKUP)
    say(inspector, MARKUP)
    expect_finish(inspector, "stop")
    expect(inspector.locator("#turns p")).to_have_text([MARKUP] * 3)
    assert became(inspector, "content") == MARKUP
    expect(inspector.locator("main script, main img")).to_have_count(0)
    expect(inspector).to_have_title("tokenweir inspector")


def test_pasted_output_is_read_with_no_model_run(inspector, fake):
    inspector.get_by_role("link", name="Paste").click()
    inspector.get_by_label("Raw output").fill(thought("Hm.") + MARKUP + call("get_time", zone="UTC"))
    inspector.get_by_role("button", name="Read").click()
    expect(inspector.locator("#paste-result .block p")).to_have_text(["Hm.", MARKUP, 'get_time {"zone": "UTC"}'])
    assert became(inspector, "arguments") == '{"zone": "UTC"}'
    assert fake.asked == []


def test_a_long_prompt_is_drawn_a_page_at_a_time(inspector, fake):
    say(inspector, "word " * 3000)
    expect_finish(inspector, "stop")
    tokens = inspector.locator(".prompt .token")
    expect(tokens).to_have_count(2000)
    inspector.get_by_role("button", name="Show earlier tokens").click()
    expect(tokens).to_have_count(len(fake.asked[0].prompt))


def test_errors_appear_in_words_and_the_message_can_be_sent_again(inspector, fake):
    say(inspector, "word " * 5000)
    expect(inspector.locator("#chat-error")).to_contain_text("prompt is too long")
    say(inspector, "Hello")
    expect_finish(inspector, "stop")
    expect(inspector.locator("#turns p")).to_have_text(["Hello", "Hi there."])
    inspector.get_by_text("Tools, stops and sampling").click()
    inspector.get_by_label("Tools, as JSON").fill("[oops")
    say(inspector, "Again")
    expect(inspector.locator("#chat-error")).to_contain_text("The tools are not valid JSON")


def test_copy_as_curl_gives_a_request_that_the_chat_route_takes(inspector, client):
    awkward = 'It\'s $HOME, `id` and \\ "!"'
    inspector.get_by_label("Message", exact=True).fill(awkward)
    words = shlex.split(copied_curl(inspector).replace("\\\n", ""))
    assert words[:-1] == ["curl", "-N", client.url + CHAT, "-H", "Content-Type: application/json", "-d"]
    assert json.loads(words[-1])["messages"] == [{"role": "user", "content": awkward}]
    assert fold_stream(client.post(CHAT, content=words[-1]).content)[0].text == "Hi there."


def test_the_page_asks_for_the_api_key_and_keeps_it_out_of_curl(page, fake):
    with running_gateway(entry(fake), api_keys=["sesame"]) as client:
        page.goto(client.url)
        expect(page.locator("#page-error")).to_have_text("This gateway needs an API key.")
        page.keyboard.type("wrong\n")
        expect(page.locator("#page-error")).to_have_text("The gateway refused that API key.")
        page.keyboard.type("sesame\n")
        expect(page.get_by_label("API key")).to_be_hidden()
        say(page, "Hello")
        expect_finish(page, "stop")
        command = copied_curl(page)
    assert '-H "Authorization: Bearer $API_KEY"' in command and "sesame" not in command


def test_every_view_fits_a_phone(inspector, fake):
    inspector.set_viewport_size({"width": 340, "height": 700})
    fake.says("x" * 300)
    say(inspector, "y" * 300)
    expect_finish(inspector, "stop")
    for view in ("Chat", "Paste", "Status"):
        inspector.get_by_role("link", name=view).click()
        expect(inspector.locator(f"#{view.lower()}-view")).to_be_visible()
        assert inspector.evaluate("document.documentElement.scrollWidth") == 340
    expect(inspector.locator("#models .badge")).to_have_text(["✓ Fully served", "✓ Healthy"])
