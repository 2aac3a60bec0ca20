"""How much of a tool loop's prompts a real server finds in its cache, with the gateway's memory on and off.

The client is a common kind: it drops reasoning, and parses arguments and dumps them again.
"""

import json
import secrets
from typing import Annotated

import typer
from typer import Argument, Option

from tests.support.chat import CHAT
from tests.support.chat_model import tool
from tests.support.gateway import gateway_command

TOOLS = [tool("write_file", path="string", text="string")]
TASKS = (
    "Write a two-line poem about Tromsø to poem.txt.",
    "Write a Python function that prints a greeting to hello.py.",
    "Write a JSON object with a name and an age to person.json.",
    "Write three French cheeses, one on each line, to cheese.txt.",
)
MOST_STEPS = 3  # for each task


def play(client):
    """The usage of each request of one conversation. No other conversation starts as it does."""
    model = client.get("/v1/models").json()["data"][0]["id"]
    messages = [{"role": "system", "content": f"Session {secrets.token_hex(4)}. Use the tools."}]
    for task in TASKS:
        messages.append({"role": "user", "content": task})
        for _ in range(MOST_STEPS):
            body = {"model": model, "messages": messages, "tools": TOOLS, "temperature": 0, "max_tokens": 512}
            answer = client.post(CHAT, json=body, timeout=3600).raise_for_status().json()
            yield answer["usage"]
            message = answer["choices"][0]["message"]
            message.pop("reasoning_content", None)
            calls = message.get("tool_calls", ()) if answer["choices"][0]["finish_reason"] == "tool_calls" else ()
            for call in calls:
                call["function"]["arguments"] = json.dumps(json.loads(call["function"]["arguments"]))
            messages += [message, *({"role": "tool", "tool_call_id": call["id"], "content": "Done."} for call in calls)]
            if not calls:
                break


def main(
    url: Annotated[str, Argument(help="The model server.")],
    tokenizer: Annotated[str | None, Option(help="A hub id or folder, if the server does not name one.")] = None,
):
    """Play the loop twice, and print a table. The first request, which nothing can have cached, is left out."""
    print("| Memory | Requests | Prompt tokens | Cached | Read again |\n|---|---|---|---|---|")
    for label, store in (("on", "memory"), ("off", "off")):
        with gateway_command({"upstreams": [{"url": url}], "tokenizer": tokenizer}, store=store) as client:
            usages = list(play(client))
        prompts = sum(usage["prompt_tokens"] for usage in usages[1:])
        cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages[1:])
        known = sum(usage["total_tokens"] - 1 for usage in usages[:-1])  # the server never reads a reply's last token
        print(f"| {label} | {len(usages) - 1} | {prompts} | {cached / prompts:.1%} | {max(known - cached, 0)} |")


if __name__ == "__main__":
    typer.run(main)
