"""When the gateway is busy, a turn of its event loop is long. New connections, such as probes, must not need many."""

import asyncio
import socket
import threading
from contextlib import ExitStack

from tests.support.gateway import entry, wait_until
from tokenweir.config_source import ConfigSource
from tokenweir.server.process import Process

CLIENTS, TURNS = 60, 10


def test_waiting_connections_are_accepted_in_a_few_turns_of_the_loop(fake):
    process = Process(ConfigSource(server={"port": 0}, model=entry(fake)))
    server, thread = process.server, threading.Thread(target=process.run)
    with ExitStack() as connections:
        thread.start()
        connections.callback(thread.join)
        connections.callback(server.handle_exit, 0, None)
        wait_until(lambda: server.started)
        listening = server.servers[0]

        async def count_accepted():
            for _ in range(CLIENTS):  # the loop stands still meanwhile
                connections.enter_context(socket.create_connection(listening.sockets[0].getsockname()))
            for _ in range(TURNS):
                await asyncio.sleep(0)
            return len(server.server_state.connections)

        assert asyncio.run_coroutine_threadsafe(count_accepted(), listening.get_loop()).result() == CLIENTS
