"""A real llama-server for the length of a test. LLAMA_SERVER names the program, and LLAMA_GGUF the test model."""

import os
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from typing import NamedTuple

import httpx
import pytest

PROGRAM = os.environ.get("LLAMA_SERVER")
GGUF = os.environ.get("LLAMA_GGUF")
START_SECONDS = 60

needs_llama_server = pytest.mark.skipif(
    not (PROGRAM and GGUF), reason="set LLAMA_SERVER to a llama-server program and LLAMA_GGUF to SmolLM2-135M as a GGUF"
)


class LlamaServer(NamedTuple):
    url: str
    process: subprocess.Popen


@contextmanager
def llama_server(*arguments, gguf=GGUF, port=None):
    """Yields once the server is ready. For router mode, pass `gguf=None` and `--models-dir`."""
    port = port or _free_port()
    command = [PROGRAM, "--host", "127.0.0.1", "--port", port, "-t", 1, *(["-m", gguf] if gguf else []), *arguments]
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen([str(part) for part in command], stdout=log, stderr=log)
        server = LlamaServer(f"http://127.0.0.1:{port}", process)
        try:
            _wait_until_ready(server, log)
            yield server
        finally:
            _stop(process)


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def _wait_until_ready(server, log):
    deadline = time.monotonic() + START_SECONDS
    with httpx.Client(base_url=server.url, trust_env=False) as client:
        while server.process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                if client.get("/health").is_success:
                    return
            time.sleep(0.05)
    log.seek(0)
    raise RuntimeError(f"llama-server did not start:\n{log.read()[-2000:]}")


def _stop(process):
    process.terminate()  # a router then stops its children
    try:
        process.wait(timeout=10)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
