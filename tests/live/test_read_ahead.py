"""`make servers URL=...`: reading ahead on a live model server. Without a URL, these are skipped.

They bring a template that drops reasoning, and a tool loop that is already written, so any model will do. They go by
the server's own count of cached tokens. vLLM needs --enable-prompt-tokens-details for that.
"""

import os
import re
import secrets
import time

import httpx
import pytest

from tests.support.chat import ask
from tests.support.gateway import gateway_process, wait_until
from tokenweir.memory.read_ahead import QUIET_SECONDS

URL = os.environ.get("TOKENWEIR_LIVE_URL", "").removesuffix("/").removesuffix("/v1")
pytestmark = pytest.mark.skipif(not URL, reason="TOKENWEIR_LIVE_URL names no server")

TEMPLATE = r"""
{%- set ns = namespace(last_user=0) %}
{%- for message in messages if message.role != 'system' %}
    {%- if message.role == 'user' %}{% set ns.last_user = loop.index0 %}{% endif %}
{%- endfor %}
{%- for message in messages if message.role == 'system' %}
    {{- 'system:\n' ~ message.content ~ eos_token }}
{%- endfor %}
{%- if tools %}
    {{- 'tools:\n' ~ (tools | tojson) ~ eos_token }}
{%- endif %}
{%- for message in messages if message.role != 'system' %}
    {{- message.role ~ ':\n' }}
    {%- if message.reasoning_content and loop.index0 > ns.last_user %}
        {{- '<think>\n' ~ message.reasoning_content ~ '\n</think>\n\n' }}
    {%- endif %}
    {{- message.content or '' }}
    {%- for call in message.tool_calls or [] %}
        {{- '<tool_call>\n{"name": "' ~ call.function.name ~ '", "arguments": ' }}
        {{- (call.function.arguments | tojson) ~ '}\n</tool_call>' }}
    {%- endfor %}
    {{- eos_token }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- 'assistant:\n' }}
{%- endif %}"""


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    template = tmp_path_factory.mktemp("dropping") / "template.jinja"
    template.write_text(TEMPLATE)
    arguments = ["--upstream", URL, "--chat-template", template]
    if model := os.environ.get("TOKENWEIR_LIVE_MODEL"):
        arguments += ["--model", model]
    with gateway_process(*arguments) as client:
        client.timeout = 1200
        client.model = client.get("/v1/models").json()["data"][0]["id"]
        yield client


@pytest.fixture(scope="module")
def most_unread():
    """The new message's tokens, and the rest of a block, since vLLM caches only whole ones."""
    told = re.search(r'[{,]block_size="(\d+)"', httpx.get(f"{URL}/metrics", follow_redirects=True).text)
    if told is None:
        return 32
    return 16 + int(told[1])


def text_of(tokens):
    """Of about this length, and in no cache."""
    return secrets.token_hex(4) + " The river runs east." * (tokens // 5)


def user(text):
    return {"role": "user", "content": text}


def tool_loop(tokens):
    call = {"id": "call_1", "type": "function", "function": {"name": "read_notes", "arguments": "{}"}}
    return [
        user(f"{secrets.token_hex(4)} Which way does the river run?"),
        {"role": "assistant", "reasoning_content": "The notes will say.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_1", "content": text_of(tokens)},
    ]


class Conversation:
    def __init__(self, gateway, messages):
        self.gateway = gateway
        self.messages = messages
        self.go_on()

    def go_on(self, *messages):
        """Return how many tokens the server had to read."""
        self.messages += messages
        answer = ask(self.gateway, self.messages, stream=False, model=self.gateway.model, temperature=0, max_tokens=3)
        self.messages.append({"role": "assistant", "content": answer.text})
        return answer.usage["prompt_tokens"] - answer.usage["prompt_tokens_details"]["cached_tokens"]


def test_the_next_message_finds_the_loop_read_and_others_keep_their_caches(gateway, most_unread):
    others = [Conversation(gateway, [user(text_of(100))]) for _ in range(3)]  # llama-server has four slots
    agent = Conversation(gateway, tool_loop(2000))
    assert wait_until(lambda: time.sleep(0.5) or gateway.metric("read_ahead_tokens_total"), 1200) > 2000

    for other in others:
        assert other.go_on(user("Why?")) <= most_unread
    unread = agent.go_on(user("Why?"))
    print(f"{unread} tokens were left unread")
    assert unread <= most_unread
    assert gateway.metric("read_ahead_used_tokens_total") > 2000 - most_unread


def test_another_request_is_served_before_the_loop_has_been_read(gateway, most_unread):
    agent = Conversation(gateway, tool_loop(600))
    read_before = gateway.metric("read_ahead_tokens_total")
    time.sleep(QUIET_SECONDS + 0.5)
    if gateway.metric("read_ahead_tokens_total") > read_before:
        pytest.skip("the server has read it all already")
    Conversation(gateway, [user("Hello")])
    unread = agent.go_on(user("Why?"))
    print(f"{unread} tokens were left unread")
    assert unread > 2 * most_unread


def test_a_conversation_with_the_same_system_prompt_keeps_its_cache(gateway, most_unread):
    """llama-server gives both the same slot, and saves nothing of a prompt of which it keeps the greater part."""
    system = {"role": "system", "content": text_of(400)}
    started_at = time.monotonic()
    Conversation(gateway, [system, *tool_loop(280)])
    seconds = time.monotonic() - started_at
    other = Conversation(gateway, [system, user(text_of(100))])
    time.sleep(2 * QUIET_SECONDS + seconds / 2)
    assert other.go_on(user("Why?")) <= most_unread
