"""The page in a real browser."""

import json
import re
import shlex

import pytest
from playwright.sync_api import expect

from tests.support.chat import CHAT, fold_stream
from tests.support.chat_model import END, HELLO, WEATHER, call, thought, tool
from tests.support.fake_server import FakeServer, Fault
from tests.support.gateway import entry, running_gateway, wait_until
from tests.support.images import PNG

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
    expect(page.locator("#send")).to_be_enabled()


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
    inspector.get_by_role("button", name="Show tokens").first.click()
    assert became(inspector, "name") == "get_weather"


def test_a_reply_shows_before_it_ends_and_stop_closes_the_upstream(inspector, fake):
    fake.says("One two three")
    fake.faults = [Fault("stall", after=2)]
    say(inspector, "Count")
    expect(inspector.locator(".block p")).to_have_text("One two")
    inspector.get_by_role("button", name="Stop").click()
    inspector.get_by_role("button", name="Edit the message").click()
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
        expect(page.locator("#message")).to_be_focused()
        say(page, "Hello")
        expect_finish(page, "stop")
        command = copied_curl(page)
    assert '-H "Authorization: Bearer $API_KEY"' in command and "sesame" not in command


def test_every_view_fits_a_phone(inspector, fake):
    inspector.set_viewport_size({"width": 340, "height": 700})
    fake.says("x" * 300)
    say(inspector, "y" * 300)
    expect_finish(inspector, "stop")
    for view in ("Chat", "Paste", "Recent", "Status"):
        inspector.get_by_role("link", name=view).click()
        expect(inspector.locator(f"#{view.lower()}-view")).to_be_visible()
        assert inspector.evaluate("document.documentElement.scrollWidth") == 340
    expect(inspector.locator("#models .badge")).to_have_text(["✓ Fully served", "✓ Healthy"])


def paste(page, output):
    page.get_by_role("link", name="Paste").click()
    page.get_by_label("Raw output").fill(output)
    page.get_by_role("button", name="Read").click()
    return page.locator("#paste-result")


@pytest.mark.parametrize(
    ("output", "said"),
    [
        ('<tool_call>\n{"name": "f", "arguments": {"city": Oslo}}\n</tool_call>', "Malformed"),
        ('<tool_call>\n{"name": "f", "arguments": {"city": "Os', "Cut off"),
        ("<tool_call>\n{'name': 'f', 'arguments': {'city': 'Oslo'}}\n</tool_call>", "Python's quotes"),
        ("<tool_call>\n?!\n</tool_call>", "no tool's name can be read"),
        ("[19556, 66x5, 30]", "“66x5” is not an id"),
        ("[19556, 999999, 30]", "“999999” is not an id"),
        ("[19556, 30]", "read as 2 ids"),
        ("1,000", "read as text"),
    ],
)
def test_a_paste_says_what_it_was_read_as_and_why(inspector, output, said):
    expect(paste(inspector, output)).to_contain_text(said)


def test_a_call_that_was_cut_off_is_offered_no_result(inspector, fake):
    fake.says(call("get_weather", city="Llanfair " * 30))
    inspector.get_by_text("Tools, stops and sampling").click()
    inspector.get_by_label("Offer tools").check()
    inspector.get_by_label("Token limit").fill("25")
    say(inspector, "Weather?")
    expect_finish(inspector, "length")
    expect(inspector.locator("#turns .badge")).to_contain_text("Cut off")
    expect(inspector.locator("#results textarea")).to_have_count(0)


def test_a_mend_shows_what_was_taken_back_and_the_next_turn_what_was_reused(inspector, fake):
    right, wrong = (fake.encode(call("get_weather", city=city) + END) for city in ("Oslo", [5, 6]))
    fake.model = lambda asked: (
        fake.encode('"Oslo"') if asked.schema else fake.rest_of(right if fake.said(asked) else wrong, asked)
    )
    inspector.get_by_text("Tools, stops and sampling").click()
    inspector.get_by_label("Tools, as JSON").fill(
        json.dumps([{**WEATHER, "function": WEATHER["function"] | {"strict": True}}])
    )
    say(inspector, "Weather?")
    expect_finish(inspector, "tool_calls")
    expect(inspector.locator("#turns .remarks del")).to_contain_text("[")
    assert became(inspector, "arguments") == '{"city": "Oslo"}'

    fake.says("Sunny.")
    inspector.keyboard.type("21 C\n")
    expect_finish(inspector, "stop")
    assert '"Oslo"' in "".join(inspector.locator(".prompt [data-role=reused]:visible").all_text_contents())


def test_status_follows_a_replica_and_says_when_it_is_old(page, chat_folder):
    with FakeServer("vllm", chat_folder) as fake, running_gateway(entry(fake), health_interval=0.1) as client:
        page.goto(f"{client.url}/#status")
        expect(page.locator(".replica .badge")).to_have_text("✓ Healthy")
        fake.is_healthy = False
        expect(page.locator(".replica .badge")).to_have_text("✕ Down")
    expect(page.locator("#status-age")).to_contain_text("Out of date")
    expect(page.locator(".replica .badge")).to_have_text("? Not known")


def test_an_error_goes_when_its_cause_does(inspector):
    inspector.route("**/inspector/*", lambda route: route.abort())
    say(inspector, "Hello")
    expect(inspector.locator("#chat-error")).to_contain_text("cannot be reached")
    expect(inspector.locator("#page-error")).to_contain_text("cannot be reached")
    inspector.unroute("**/inspector/*")
    expect(inspector.locator(".error:visible")).to_have_count(0)


@pytest.mark.parametrize(("width", "height"), [(390, 720), (320, 640), (800, 900), (1366, 650)])
def test_a_tokens_facts_cover_neither_it_nor_the_header(inspector, fake, width, height):
    inspector.set_viewport_size({"width": width, "height": height})
    say(inspector, "Hello")
    expect_finish(inspector, "stop")
    token = inspector.locator(".output .token").first
    token.evaluate("token => token.scrollIntoView({block: 'end'})")
    inspector.evaluate("scrollBy(0, 10)")
    place = token.bounding_box()
    inspector.mouse.move(place["x"] + 5, place["y"] + 5)
    facts = inspector.locator(".detail:visible dl").bounding_box()
    assert token.bounding_box() == place
    assert 0 <= facts["y"] <= height - facts["height"]
    assert facts["y"] + facts["height"] <= place["y"] or facts["y"] >= place["y"] + place["height"]
    inspector.evaluate("scrollTo(0, 0)")
    header = inspector.locator("header").bounding_box()
    assert inspector.locator(".detail:visible dl").bounding_box()["y"] >= header["y"] + header["height"]


def test_on_a_phone_stop_stays_in_place_and_the_tokens_come_into_view(inspector, fake):
    inspector.set_viewport_size({"width": 320, "height": 640})
    fake.says("A line.\n" * 60)
    fake.faults = [Fault("stall", after=150)]
    stop = inspector.get_by_role("button", name="Stop")
    inspector.get_by_label("Message", exact=True).fill("Count")
    place = stop.bounding_box()
    inspector.keyboard.press("Enter")
    expect(inspector.locator(".figures")).to_contain_text("150 tokens")
    assert stop.bounding_box() == place
    expect(stop).to_be_in_viewport(ratio=1)
    show = inspector.get_by_role("button", name="Show tokens")
    show.click()
    expect(inspector.get_by_role("group", name="Output tokens")).to_be_in_viewport()
    expect(show).to_be_focused()
    is_cut = "each => each.scrollWidth > each.clientWidth + 1"
    assert not any(each.evaluate(is_cut) for each in inspector.locator("label:visible, button:visible").all())


def test_nothing_typed_is_lost_and_no_control_triggers_another(inspector, fake):
    fake.says("One two three")
    fake.faults = [Fault("stall", after=2)]
    inspector.get_by_text("Tools, stops and sampling").click()
    inspector.get_by_label("Message", exact=True).fill("First")
    inspector.get_by_role("button", name="Send").dblclick()
    expect(inspector.locator(".block p")).to_have_text("One two")
    inspector.get_by_label("Message", exact=True).fill("Second")
    inspector.get_by_label("Seed").press("Enter")
    assert not fake.asked[0].was_abandoned.wait(0.2)
    inspector.get_by_role("button", name="Stop").dblclick()
    expect(inspector.locator(".figures")).to_contain_text("stopped")
    expect(inspector.locator("#message")).to_have_value("Second")
    inspector.get_by_role("button", name="Edit the message").click()
    expect(inspector.locator("#message")).to_have_value("First\n\nSecond")
    assert len(fake.asked) == 1


def test_tokens_are_drawn_while_they_are_held(inspector, fake):
    fake.says("one two three four")
    fake.faults = [Fault("stall", after=3)]
    inspector.get_by_text("Tools, stops and sampling").click()
    inspector.get_by_label("Stops").fill("one two three five")
    say(inspector, "Count")
    expect(inspector.locator(".output [data-role=held]")).to_have_text(["one", " two", " three"])


def test_recent_replies_are_found_by_id_and_by_fault(page, fake):
    with running_gateway(entry(fake), recent_replies=10) as client:
        for name, reply in [("fine", "Hi."), ("slipped", call("Get-Weather", city="Oslo"))]:
            fake.says(reply)
            client.post(CHAT, json={"messages": HELLO, "tools": [WEATHER]}, headers={"x-request-id": name})
        page.goto(f"{client.url}/#recent")
        ids = page.locator("#recent-list code")
        expect(ids).to_have_text(["slipped", "fine"])
        page.get_by_label("The id of a request").fill("fine")
        page.keyboard.press("Enter")
        expect(ids).to_have_text(["fine"])
        page.get_by_label("The id of a request").fill("")
        page.get_by_label("Only with a fault").check()
        expect(ids).to_have_text(["slipped"])
        ids.click()
        expect(page.locator("#recent-result")).to_contain_text("differs in case")
        assert became(page, "name") == "Get-Weather"


def test_an_image_can_be_attached_and_its_slot_is_shown(page, chat_folder):
    with FakeServer("llamacpp", chat_folder, sees=True) as fake, running_gateway(entry(fake)) as client:
        page.goto(client.url)
        page.get_by_label("Images").set_input_files({"name": "a.png", "mimeType": "image/png", "buffer": PNG})
        expect(page.get_by_label("Images")).to_be_visible()
        say(page, "What is it?")
        expect_finish(page, "stop")
        expect(page.locator(".prompt [data-role=image]")).to_have_count(1)
        assert len(fake.asked[0].images) == 1


def offer_tools(page, *tools):
    page.get_by_text("Tools, stops and sampling").click()
    page.get_by_label("Tools, as JSON").fill(json.dumps(tools))


def expect_nothing_more_sent(page, count):
    """A request that a key or a click sends has its turn on the page before that event is over."""
    assert page.locator("#turns .reply").count() == count
    assert page.locator("#stop").get_attribute("aria-disabled") == "true"


def test_enter_sends_no_empty_result(inspector, fake):
    fake.says(call("get_weather", city="Oslo") + "\n" + call("get_weather", city="Rome"))
    offer_tools(inspector, WEATHER)
    say(inspector, "Weather?")
    expect_finish(inspector, "tool_calls")
    fake.says("Fine.")
    first = inspector.get_by_label("Result of get_weather (call 1 of 2)")
    second = inspector.get_by_label("Result of get_weather (call 2 of 2)")
    first.press("Enter")
    expect_nothing_more_sent(inspector, 1)
    inspector.get_by_label("Seed").press("Enter")
    expect_nothing_more_sent(inspector, 1)
    first.fill("cold")
    first.press("Enter")
    expect_nothing_more_sent(inspector, 1)
    expect(second).to_be_focused()
    say(inspector, "And tomorrow?")
    expect_nothing_more_sent(inspector, 1)
    expect(inspector.locator("#chat-error")).to_have_text("Each call needs its result first.")
    inspector.get_by_label("Allow empty results").check()
    inspector.get_by_role("button", name="Send").click()
    expect_finish(inspector, "stop")
    expect(inspector.locator(".said p")).to_have_text(["Weather?", "cold", "", "And tomorrow?"])


def test_enter_after_stop_sends_nothing_and_the_next_message_stands_alone(inspector, fake):
    fake.says("One two three")
    fake.faults = [Fault("stall", after=2)]
    inspector.get_by_label("Message", exact=True).fill("First")
    inspector.get_by_role("button", name="Send").dblclick()
    inspector.keyboard.type("Next")
    expect(inspector.locator("#message")).to_have_value("Next")
    inspector.locator("#message").clear()
    expect(inspector.locator(".block p")).to_have_text("One two")
    inspector.get_by_role("button", name="Stop").press("Enter")
    expect(inspector.locator(".figures")).to_contain_text("stopped")
    inspector.keyboard.press("Enter")
    expect_nothing_more_sent(inspector, 1)
    inspector.keyboard.type("Second\n")
    expect_finish(inspector, "stop")
    assert fake.vocabulary.spell(fake.asked[-1].prompt).startswith(f"<|turn|>user\nSecond{END}")


def test_a_call_that_cannot_be_run_says_why_and_a_plain_reading_is_told_once(inspector, fake):
    calls = [call("book", seats="2"), call("book", seats="many"), call("cancel")]
    fake.says("\n".join(calls))
    offer_tools(inspector, tool("book", seats="integer"))
    say(inspector, "Book it")
    expect_finish(inspector, "tool_calls")
    badges = inspector.locator("#turns .badge")
    expect(badges).to_contain_text(["✓ A whole call", "✕ Its arguments break the tool's schema: in `seats`", "no tool"])
    expect(inspector.locator("#turns .remarks li")).to_have_text([re.compile("plain reading: a value of type")])


def test_on_a_phone_a_mend_stays_in_view_above_the_result_field(inspector, fake):
    inspector.set_viewport_size({"width": 390, "height": 720})
    right, wrong = (fake.encode(call("get_weather", city=city) + END) for city in ("Oslo", ["Łódź"]))
    fake.model = lambda asked: (
        fake.encode('"Oslo"') if asked.schema else fake.rest_of(right if fake.said(asked) else wrong, asked)
    )
    offer_tools(inspector, {**WEATHER, "function": WEATHER["function"] | {"strict": True}})
    say(inspector, "Weather?\n" * 12)
    expect(inspector.get_by_label("Result of get_weather")).to_be_in_viewport(ratio=0.9)
    expect(inspector.locator("#turns .mend")).to_be_in_viewport(ratio=0.9)


def test_the_facts_of_a_token_follow_the_stream(inspector, fake):
    fake.says("one two three four five six")
    fake.pause = 0.25
    inspector.get_by_text("Tools, stops and sampling").click()
    inspector.get_by_label("Stops").fill("one two three four five seven")
    say(inspector, "Count")
    inspector.locator(".output .token").first.hover()
    inspector.mouse.move(0, 0)
    expect_finish(inspector, "stop")
    detail = inspector.locator(".detail:visible dd")
    expect(detail.first).to_contain_text("1 of 7")
    expect(detail.last).to_have_text("for 5 tokens, until token 6 “ six”")


def test_on_a_phone_a_long_error_can_be_read_from_its_start_and_stays_off_the_controls(inspector, fake):
    inspector.set_viewport_size({"width": 320, "height": 640})
    error = {"error": {"message": "It went wrong. " * 60}}
    inspector.route("**/inspector/chat", lambda route: route.fulfill(status=400, json=error))
    say(inspector, "Hello")
    expect(inspector.locator("#chat-error")).to_contain_text("It went wrong.")
    box = inspector.locator("#conversation").bounding_box()
    assert inspector.locator("#chat-error").bounding_box()["y"] == pytest.approx(box["y"], abs=2)
    below = {"x": box["x"] + 20, "y": box["y"] + box["height"] + 5}
    assert inspector.evaluate("({x, y}) => document.elementFromPoint(x, y).id", below) != "chat-error"


def test_chat_shows_what_was_ignored_and_where_a_prefix_was_lost(inspector, fake):
    say(inspector, "Hello")
    expect_finish(inspector, "stop")
    say(inspector, "More")
    expect(inspector.locator(".figures").nth(1)).to_contain_text("finish")
    expect(inspector.locator("#turns .remarks li")).to_have_count(0)
    offer_tools(inspector, WEATHER | {"colour": "red"})
    say(inspector, "Again")
    expect(inspector.locator("#turns .parting")).to_contain_text("at token 2")
    expect(inspector.locator("#turns .parting")).to_contain_text("The tools have changed")
    expect(inspector.locator("#turns .remarks code")).to_have_text("tools[0].colour")
    inspector.get_by_role("button", name="Show where it parts").click()
    expect(inspector.locator(".parts-here.picked")).to_have_text("system")


def test_recent_opens_the_very_reply_and_says_what_went_wrong(page, fake):
    with running_gateway(entry(fake), recent_replies=10) as client:
        ids = []
        for text in ("First.", "Second."):
            fake.says(text)
            body = {"messages": HELLO, "temprature": 1}
            ids.append(client.post(CHAT, json=body, headers={"x-request-id": "same"}).json()["id"])
        fake.faults = [Fault(400, message="the kernel is missing")]
        client.post(CHAT, json={"messages": HELLO}, headers={"x-request-id": "failed"})
        page.set_viewport_size({"width": 320, "height": 568})
        page.goto(f"{client.url}/#recent")
        result = page.locator("#recent-result")
        rows = page.locator("#recent-list button")
        rows.nth(0).click()
        expect(result.locator(".error")).to_contain_text("the kernel is missing")
        expect(result.locator(".error")).to_be_in_viewport(ratio=0.9)
        rows.nth(2).click()
        expect(result.locator(".block p")).to_have_text("First.")
        expect(result.locator(".remarks code")).to_have_text("temprature")
        search = page.get_by_label("The id of a request")
        search.fill(ids[1])
        search.press("Enter")
        expect(result.locator(".block p")).to_have_text("Second.")
        search.fill("no such id")
        search.press("Enter")
        expect(result).to_be_empty()
        expect(page.locator("#recent-tokens .strip .token")).to_have_count(0)


def test_another_key_finds_an_empty_page_and_a_metrics_key_can_be_changed(page, fake, tmp_path):
    (file := tmp_path / "key").write_text("ann")
    keys = ["bob", {"name": "ann", "key_file": file}, {"name": "scraper", "key": "m", "only_metrics": True}]
    with running_gateway(entry(fake), api_keys=keys, recent_replies=10) as client:
        page.goto(client.url)
        page.get_by_label("API key").fill("ann")
        page.keyboard.press("Enter")
        expect(page.locator("#model")).to_have_value("fake")
        fake.says("A secret.")
        say(page, "Tell me a secret")
        expect_finish(page, "stop")
        expect(paste(page, "A pasted secret")).to_contain_text("secret")
        page.get_by_role("link", name="Recent").click()
        page.locator("#recent-list button").click()
        expect(page.locator("#recent-result")).to_contain_text("A secret.")

        file.write_text("# revoked")
        wait_until(lambda: client.get("/v1/models", headers={"x-api-key": "ann"}).status_code == 401)
        page.get_by_label("API key").fill("m")
        page.keyboard.press("Enter")
        expect(page.locator("#page-error")).to_contain_text("only for /metrics")
        page.get_by_label("API key").fill("bob")
        page.keyboard.press("Enter")
        expect(page.locator("#recent-list")).to_have_text("No reply has been kept yet.")
        assert "secret" not in page.locator("body").text_content()
        expect(page.locator("#pasted")).to_have_value("")
        expect(page.get_by_label("API key")).to_be_hidden()
        page.get_by_role("button", name="Change key").click()
        expect(page.get_by_label("API key")).to_be_focused()


def test_status_has_a_row_for_a_server_that_never_answered_and_says_where_prompts_part(page, fake, chat_folder):
    with FakeServer("vllm", chat_folder) as gone, FakeServer("vllm", chat_folder) as unknown:
        pass
    gateways = []
    with running_gateway(
        entry(fake, gone, name="fake"), entry(unknown), prepare=lambda app: gateways.append(app.state.gateway)
    ) as client:
        gateways[0].catalog.models["fake"].replicas[0].prompt_difference = "at token 3"
        page.goto(f"{client.url}/#status")
        rows = page.locator(".replica")
        expect(rows.locator("code")).to_have_text([fake.url, gone.url, unknown.url])
        expect(rows).to_contain_text(["At token 3", "never answered", "never answered"])
