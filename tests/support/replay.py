"""An adapter before a server that answers with given bytes, a few at a time."""

import asyncio
import json
import re
from contextlib import closing

from tokenweir.model.files import ModelFiles
from tokenweir.model.template import ChatTemplate
from tokenweir.upstream.endpoint import Endpoint
from tokenweir.upstream.transport import Transport


async def batches_of(upstream, leg):
    """Each batch is read only when it is asked for."""
    with closing(upstream.request(leg)) as request:
        while batch := await request.read(lambda batch: batch):
            yield batch


def replay(adapter, card, vocabulary, leg, stream, status=200, piece=7):
    """The batches that the adapter makes of the answer, and the body of its request."""
    bodies = []
    files = ModelFiles(vocabulary, ChatTemplate("", {}), frozenset())

    async def answer(reader, writer):
        head = await reader.readuntil(b"\r\n\r\n")
        bodies.append(json.loads(await reader.readexactly(int(re.search(rb"(?i)content-length: (\d+)", head)[1]))))
        writer.write(b"HTTP/1.0 %d -\r\n\r\n" % status)
        for at in range(0, len(stream), piece):
            writer.write(stream[at : at + piece])
            await asyncio.sleep(0)
        writer.close()

    async def run():
        async with await asyncio.start_server(answer, "127.0.0.1") as server, Transport() as transport:
            endpoint = Endpoint(transport, f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}")
            return [batch async for batch in batches_of(adapter(endpoint, card, files), leg)]

    return asyncio.run(run()), bodies[0]
