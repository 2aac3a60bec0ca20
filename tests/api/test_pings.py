"""Pings come from a task of their own, which must not disturb the order of a stream."""

import asyncio
import json

import pytest

from tests.support.chat import CHAT, fold_stream
from tests.support.chat_model import HELLO
from tests.support.fake_server import Fault
from tests.support.gateway import entry, running_gateway


async def read_with_a_late_ping(app):
    """A stream's bytes, for a reader that holds the last frame up until a ping has fallen due."""
    incoming, frames = asyncio.Queue(), []
    incoming.put_nowait({"type": "http.request", "body": json.dumps({"messages": HELLO, "stream": True}).encode()})

    async def send(message):
        frames.append(message.get("body", b""))
        if frames[-1].endswith(b"[DONE]\n\n"):
            await asyncio.sleep(0.1)

    await app({"type": "http", "method": "POST", "path": CHAT, "query_string": b"", "headers": []}, incoming.get, send)
    return b"".join(frames)


@pytest.mark.parametrize("fails", [False, True])
def test_no_ping_follows_the_end_of_a_stream(fake, fails):
    fake.faults = [Fault("error", after=len(fake.encode("Hi there.")))] * fails
    with running_gateway(entry(fake), ping_interval=0.01, max_attempts=1) as client:
        reading = read_with_a_late_ping(client.uvicorn.config.app)
        stream = asyncio.run_coroutine_threadsafe(reading, client.uvicorn.servers[0].get_loop()).result(30)
    assert stream.endswith(b"data: [DONE]\n\n")
    (answer,) = fold_stream(stream)
    assert (answer.text, bool(answer.error)) == ("Hi there.", fails)
