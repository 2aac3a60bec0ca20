"""What reading ahead saves an agent's user on a real server, and what it costs the server's other clients.

The model's template has to drop reasoning once the user speaks again. If its own does not, start the server with one
that does, such as read_ahead.jinja beside this file, and name it with --chat-template too.

The sides take turns, so that other load on the machine hits both. Each conversation opens with a word of its own, so
none finds another's prompt in the cache.
"""

import json
import random
import secrets
import statistics
import threading
import time
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from tests.support.chat import CHAT
from tests.support.chat_model import tool
from tests.support.gateway import Client, gateway_command
from tokenweir.memory.read_ahead import MOST_TRIES, QUIET_SECONDS

TOOLS = [tool("read_log", day="string")]
DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
TOKENS_IN_A_LINE = 10
PATIENCE = 3600


@dataclass
class Reply:
    message: dict
    wait: float  # for its first token, in seconds
    read: int  # the tokens of its prompt that were not cached


def log_of(day, tokens):
    choose = random.Random(day).choice
    lines = []
    for _ in range(tokens // TOKENS_IN_A_LINE):
        place = choose(["north", "south", "east", "west"])
        state = choose(["open", "shut", "stuck"])
        lines.append(f"The {place} gate was {state} at {choose(range(24))}.")
    return "\n".join(lines)


def tool_loop(reasoning, day, result_tokens):
    function = {"name": "read_log", "arguments": json.dumps({"day": day})}
    call = {"id": f"call_{secrets.token_hex(4)}", "type": "function", "function": function}
    return [
        {"role": "assistant", "content": "", "reasoning_content": reasoning, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": log_of(day, result_tokens)},
    ]


def ask(client, messages, **fields):
    """Stream one reply, and keep its text and its reasoning."""
    body = {"model": client.model, "messages": messages, "temperature": 0, **fields}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    message = {"role": "assistant", "content": "", "reasoning_content": ""}
    wait = None
    started_at = time.monotonic()
    with client.stream("POST", CHAT, json=body, timeout=PATIENCE) as response:
        for line in response.raise_for_status().iter_lines():
            if not line.startswith("data: {"):
                continue
            chunk = json.loads(line.removeprefix("data: "))
            if "error" in chunk:
                raise RuntimeError(chunk["error"])
            for choice in chunk["choices"]:
                has_token = add_delta(message, choice["delta"])
                if wait is None and (has_token or choice.get("finish_reason")):
                    wait = time.monotonic() - started_at
    usage = chunk["usage"]
    return Reply(message, wait, usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"])


def add_delta(message, delta):
    """Return whether it held anything of the model's."""
    text = delta.get("content") or ""
    reasoning = delta.get("reasoning_content") or delta.get("reasoning") or ""
    message["content"] += text
    message["reasoning_content"] += reasoning
    return bool(text or reasoning or delta.get("tool_calls"))


def session(client, turns, result_tokens, thinking, pauses):
    """Yields the first reply after each message of the user's, once that turn and the pause after it are over.

    In each turn the model thinks, a tool is called, and the model thinks again and answers. The call is written for it,
    so that both sides read the same results. A pause is twice as long as the result took to read.
    """
    fields = {"tools": TOOLS}
    fields |= {"thinking_token_budget": thinking, "thinking_budget_tokens": thinking}  # vLLM's name, and llama-server's
    messages = [{"role": "system", "content": f"Session {secrets.token_hex(3)}. Answer in a few words."}]
    for day in DAYS[:turns]:
        messages.append({"role": "user", "content": f"Read {day}'s log."})
        first = ask(client, messages, max_tokens=thinking, **fields)
        messages += tool_loop(first.message["reasoning_content"], day, result_tokens)
        # Another call would not hand the word to the user.
        last = ask(client, messages, max_tokens=thinking + 12, tool_choice="none", **fields)
        messages.append(last.message)
        if pauses:
            time.sleep(QUIET_SECONDS + 2 * last.wait)
        yield first
    messages.append({"role": "user", "content": "Was any gate stuck?"})
    yield ask(client, messages, max_tokens=2, **fields)


def compare_sessions(direct, gateway, *shape):
    print("| User's message | Direct: wait | Tokens read | Through tokenweir: wait | Tokens read | Ratio of waits |")
    print("|---|---|---|---|---|---|")
    # The direct side needs no pause of its own, since it waits through the other side's turn and pause.
    sides = zip(session(direct, *shape, pauses=False), session(gateway, *shape, pauses=True), strict=True)
    for number, (own, ours) in enumerate(sides, 1):
        cells = number, f"{own.wait:.1f} s", own.read, f"{ours.wait:.1f} s", ours.read, f"{ours.wait / own.wait:.2f}"
        print("|", " | ".join(map(str, cells)), "|", flush=True)


def end_a_tool_loop(client, result_tokens):
    """Hand the word to a user who never comes back."""
    question = {"role": "user", "content": f"Session {secrets.token_hex(3)}. Read Monday's log."}
    ask(client, [question, *tool_loop("There is a tool for that.", "Monday", result_tokens)], max_tokens=2)


@contextmanager
def kept_busy(client):
    """By a client that always has a stream open."""
    is_over = threading.Event()
    body = {"model": client.model, "prompt": "One, two,", "max_tokens": 1000, "ignore_eos": True, "stream": True}

    def stream():
        while not is_over.is_set():
            with client.stream("POST", "/v1/completions", json=body, timeout=PATIENCE) as response:
                for _ in response.raise_for_status().iter_raw():
                    if is_over.is_set():
                        break

    thread = threading.Thread(target=stream)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()


def waits_of_others(client):
    """Each comes just after a reading may have begun, which is the worst time. After the last, a reading gives up."""
    waits = []
    for _ in range(MOST_TRIES):
        time.sleep(QUIET_SECONDS + random.uniform(0.1, 0.5))
        question = f"Session {secrets.token_hex(3)}. Name a river, a mountain and a town in Norway."
        waits.append(ask(client, [{"role": "user", "content": question}], max_tokens=1).wait)
    return waits


def compare_others(gateway, without, rounds, result_tokens):
    waits = {}
    for _ in range(rounds):
        for label, client in (("off", without), ("on", gateway)):
            end_a_tool_loop(client, result_tokens)
            for state, load in (("busy", kept_busy(client)), ("idle", nullcontext())):
                with load:
                    waits.setdefault((state, label), []).extend(waits_of_others(client))
    print("| Server | Reading ahead | Requests | Other clients' wait: median | Longest |\n|---|---|---|---|---|")
    for (state, label), seconds in sorted(waits.items()):
        print(f"| {state} | {label} | {len(seconds)} | {statistics.median(seconds):.2f} s | {max(seconds):.2f} s |")


def main(
    url: Annotated[str, Argument(help="The model server. It has to tell its cached tokens.")],
    tokenizer: Annotated[str | None, Option(help="A hub id or folder, if the server does not name one.")] = None,
    chat_template: Annotated[Path | None, Option(help="The template that the server was started with.")] = None,
    turns: Annotated[int, Option(min=0, max=len(DAYS), help="Tool loops in the session; 0 leaves it out.")] = 3,
    rounds: Annotated[int, Option(min=0, help="Of other clients' requests; 0 leaves them out.")] = 3,
    result_tokens: Annotated[int, Option(min=300, help="About how long a tool's result is.")] = 2000,
    thinking: Annotated[int, Option(min=1, help="The most tokens of reasoning in one reply.")] = 64,
):
    """Play a session directly and through tokenweir, then time other clients, and print a table of each."""
    url = url.removesuffix("/").removesuffix("/v1")
    model = {"upstreams": [{"url": url}], "tokenizer": tokenizer}
    if chat_template:
        model["chat_template"] = chat_template.resolve()
    with Client(url) as direct, gateway_command(model, first_token_timeout=PATIENCE) as gateway:
        direct.model = gateway.model = gateway.get("/v1/models").json()["data"][0]["id"]
        if turns:
            compare_sessions(direct, gateway, turns, result_tokens, thinking)
        if rounds:
            with gateway_command(model, first_token_timeout=PATIENCE, read_ahead=False) as without:
                without.model = gateway.model
                print()
                compare_others(gateway, without, rounds, result_tokens)


if __name__ == "__main__":
    typer.run(main)
