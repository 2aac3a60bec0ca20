"""The floor: pass bytes both ways and read none of them. Run as `python relay.py PORT UPSTREAM_URL`."""

import asyncio
import sys
from urllib.parse import SplitResult, urlsplit

import uvloop


class Forwarder(asyncio.Protocol):
    def __init__(self, other_side: asyncio.Transport) -> None:
        self._other_side = other_side

    def data_received(self, data: bytes) -> None:
        self._other_side.write(data)

    def connection_lost(self, error: Exception | None) -> None:
        self._other_side.close()


class Newcomer(asyncio.Protocol):
    """A client's connection, until it has one to the upstream to go with it."""

    def __init__(self, upstream: SplitResult) -> None:
        self._upstream = upstream
        self._early = b""

    def connection_made(self, transport: asyncio.Transport) -> None:
        self._joining = asyncio.create_task(self._join(transport))

    def data_received(self, data: bytes) -> None:
        self._early += data

    async def _join(self, client: asyncio.Transport) -> None:
        host, port = self._upstream.hostname, self._upstream.port
        upstream, _ = await asyncio.get_running_loop().create_connection(lambda: Forwarder(client), host, port)
        upstream.write(self._early)
        client.set_protocol(Forwarder(upstream))


async def serve(port: int, upstream: SplitResult) -> None:
    server = await asyncio.get_running_loop().create_server(lambda: Newcomer(upstream), "127.0.0.1", port, backlog=4096)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(serve(int(sys.argv[1]), urlsplit(sys.argv[2])))
