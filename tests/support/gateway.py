"""The gateway on a real loopback socket: in a thread of this process, or as the real command."""

import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from unittest.mock import patch

import httpx
import openai

from tokenweir.config import Config
from tokenweir.model.folder import load_files
from tokenweir.server.process import Server

COMMAND = str(Path(sys.executable).with_name("tokenweir"))
_load_files_once = cache(load_files)


class Client(httpx.Client):
    """Plain HTTP, with the `openai` SDK beside it."""

    def __init__(self, url):
        super().__init__(base_url=url, timeout=60, trust_env=False)
        self.url = url
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return result


def entry(*fakes, **settings):
    """A model in the config, served by these servers."""
    return {"upstreams": [{"url": fake.url} for fake in fakes], **settings}


@contextmanager
def running_gateway(*models, **settings):
    """Yields a client once every model has had its first try. Its `server` is the gateway's."""
    server = Server(Config.model_validate({"models": list(models), "server": {"port": 0, **settings}}))
    thread = threading.Thread(target=server.run_until_stopped, daemon=True)
    with patch("tokenweir.serving.loading.load_files", _load_files_once), Client(server.url) as client:
        thread.start()
        try:
            wait_until(lambda: server.gateway.catalog.is_started or server.gateway.has_failed, 600)
            assert not server.gateway.has_failed
            client.server = server
            yield client
        finally:
            client.openai.close()
            for _ in range(2):  # the second signal cuts the grace period short
                server.handle_exit(signal.SIGTERM, None)
            thread.join(10)


@contextmanager
def gateway_process(*arguments, env=None):
    """Yields a client once `tokenweir serve` is ready. It has the `process`, and its `output()` so far."""
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder, "log")).open("wb") as sink:
        command = [COMMAND, "serve", "--port", "0", *map(str, arguments)]
        process = subprocess.Popen(command, stdout=sink, stderr=sink, env=env)

        def ready_url():
            assert process.poll() is None, log.read_text()
            return re.search(r"ready at (http://[\d.:]+)", log.read_text())

        try:
            with Client(wait_until(ready_url, 600)[1]) as client:
                client.process, client.output = process, log.read_text
                yield client
        finally:
            process.kill()
            process.wait()
