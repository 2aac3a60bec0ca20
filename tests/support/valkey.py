"""A real Valkey or Redis server on loopback."""

import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager

import pytest

from tests.support.gateway import wait_until

PASSWORD = "open-sesame"


@contextmanager
def valkey_server(port=0, options=(), tls=False):
    """Yields its process, which has a `url` and a `port`. With `tls`, the options have to name its certificate."""
    command = shutil.which("valkey-server") or shutil.which("redis-server")
    if command is None:
        pytest.skip("neither valkey-server nor redis-server is on PATH")
    with socket.create_server(("127.0.0.1", port)) as placeholder:
        port = placeholder.getsockname()[1]
    listening = ["--port", str(port)]
    scheme = "valkey"
    if tls:
        listening = ["--port", "0", "--tls-port", str(port), "--tls-auth-clients", "no"]
        scheme = "valkeys"
    options = ["--bind", "127.0.0.1", *listening, "--requirepass", PASSWORD, "--save", "", *map(str, options)]
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen([command, *options], cwd=folder, stdout=subprocess.DEVNULL) as process,
    ):
        try:
            wait_until(lambda: _is_listening(port))
            process.url = f"{scheme}://:{PASSWORD}@127.0.0.1:{port}/0"
            process.port = port
            yield process
        finally:
            process.kill()


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
