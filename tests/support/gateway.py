"""The gateway on a real loopback socket, started as its users do: under their own uvicorn, or as the command."""

import json
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import openai
import uvicorn
from prometheus_client.parser import text_string_to_metric_families

import tokenweir

COMMAND = str(Path(sys.executable).with_name("tokenweir"))


class Client(httpx.Client):
    """Plain HTTP, with the `openai` SDK beside it."""

    def __init__(self, url):
        super().__init__(base_url=url, timeout=60, trust_env=False)
        self.url = url
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)

    def metric(self, name, **labels):
        """The sum of a metric's samples that have these labels."""
        families = text_string_to_metric_families(self.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name == f"tokenweir_{name}"]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def replicas(self):
        """The state of each of the first model's replicas, by its label."""
        return {each["label"]: each for each in self.get("/inspector/status").json()["models"][0]["replicas"]}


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
def config_file(*models, **settings):
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "config.yaml")
        file.write_text(json.dumps({"models": models, "server": settings}, default=str, ensure_ascii=False))
        yield file


@contextmanager
def running_gateway(*models, prepare=lambda app: None, uvicorn_options=None, **settings):
    """Yields a client of `create_app` in a thread, once every model has had its first try. It has the `uvicorn`."""
    with config_file(*models, **settings) as file, socket.create_server(("127.0.0.1", 0)) as listener:
        app = tokenweir.create_app(file)
        prepare(app)
        options = {"log_config": None, "access_log": False, "timeout_graceful_shutdown": 1, **(uvicorn_options or {})}
        server = uvicorn.Server(uvicorn.Config(app, **options))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        with Client(f"http://127.0.0.1:{listener.getsockname()[1]}") as client:
            thread.start()
            try:
                wait_until(lambda: client.get("/ready").json()["status"] != "starting", 600)
                client.uvicorn, client.config_file = server, file
                yield client
            finally:
                client.openai.close()
                server.should_exit = True
                thread.join(10)


@contextmanager
def gateway_command(*models, **settings):
    """Like `running_gateway`, but as `tokenweir serve`."""
    with config_file(*models, **settings) as file, gateway_process("--config", file) as client:
        client.config_file = file
        yield client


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
