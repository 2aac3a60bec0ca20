"""When the gateway is busy, a turn of its event loop is long. New connections, such as probes, must not need many."""

import asyncio
import socket
from contextlib import ExitStack

from tests.support.gateway import entry, running_gateway, wait_until

CLIENTS, TURNS = 60, 10


def test_waiting_connections_are_accepted_in_a_few_turns_of_the_loop(fake):
    with running_gateway(entry(fake)) as client, ExitStack() as connections:
        wait_until(lambda: client.server.started)
        listening = client.server.servers[0]

        async def count_accepted():
            for _ in range(CLIENTS):  # the loop stands still meanwhile
                connections.enter_context(socket.create_connection(listening.sockets[0].getsockname()))
            for _ in range(TURNS):
                await asyncio.sleep(0)
            return len(client.server.server_state.connections)

        assert asyncio.run_coroutine_threadsafe(count_accepted(), listening.get_loop()).result() == CLIENTS
