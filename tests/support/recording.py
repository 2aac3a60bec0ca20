"""A gateway that keeps records, and an agent that talks to it."""

import json
from contextlib import contextmanager

from tests.support.chat import CHAT
from tests.support.chat_model import WEATHER
from tests.support.gateway import running_gateway, wait_until


@contextmanager
def recording_gateway(file, *models, **settings):
    """A client, whose `records` waits for so many."""

    def records(count):
        wait_until(lambda: file.exists() and file.read_text().count("\n") >= count)
        return [json.loads(line) for line in file.read_text().splitlines()]

    with running_gateway(*models, records_file=file, **settings) as client:
        client.records, client.records_file = records, file
        yield client


def user(text):
    return {"role": "user", "content": text}


def after_reply(client, messages, headers=None, **fields):
    """The history after one more reply and its tools' results. Like most agents, this one drops the reasoning."""
    response = client.post(CHAT, json={"messages": messages, "tools": [WEATHER], **fields}, headers=headers)
    assert response.status_code == 200, response.text
    return with_reply(messages, response.json()["choices"][0]["message"])


def with_reply(messages, reply):
    reply = {key: value for key, value in reply.items() if not key.startswith("reasoning")}
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "Rain."} for call in reply.get("tool_calls", ())]
    return [*messages, reply, *results]
