"""The programs under test, and how each is started."""

import json
import socket
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from benchmarks.speed import HOST, SCRATCH, BenchError
from benchmarks.speed.checks import check_ended, check_message
from benchmarks.speed.model import NAME, Model
from benchmarks.speed.workload import Reply

SMG_VERSION = "1.13.0"


class Gateway(Protocol):
    name: str

    def command(self, port: int, upstream_url: str, model: Model, scratch: Path) -> list[str]: ...

    def check(self, body: bytes, reply: Reply) -> None: ...


class Tokenweir:
    """As shipped: it is told nothing but the model's folder and the upstream's URL, unless a row needs settings."""

    name = "tokenweir"
    check = staticmethod(check_message)

    def __init__(self, wrapper: Sequence[str], **settings: object) -> None:
        self._wrapper = wrapper
        self._settings = settings

    def with_settings(self, **settings: object) -> "Tokenweir":
        return Tokenweir(self._wrapper, **settings)

    def command(self, port: int, upstream_url: str, model: Model, scratch: Path) -> list[str]:
        config = scratch / f"tokenweir-{port}.yaml"
        entry = {"name": NAME, "tokenizer": str(model.folder), "upstreams": [{"url": upstream_url}]}
        config.write_text(json.dumps({"server": self._settings, "models": [entry]}))
        program = str(Path(sys.executable).with_name("tokenweir"))
        return [*self._wrapper, program, "serve", "--config", str(config), "--host", HOST, "--port", str(port)]


class Smg:
    name = "smg"
    check = staticmethod(check_message)
    _environment = SCRATCH / f"smg-{SMG_VERSION}"
    _program = _environment / "bin" / "smg"

    @classmethod
    def install(cls) -> None:
        if cls._program.exists():
            return
        pip = [str(cls._environment / "bin" / "pip"), "install", "--quiet", "--only-binary", ":all:"]
        for step in ([sys.executable, "-m", "venv", str(cls._environment)], [*pip, f"smg=={SMG_VERSION}"]):
            try:
                subprocess.run(step, check=True, capture_output=True, text=True, timeout=300)
            except subprocess.CalledProcessError as error:
                raise BenchError(error.stderr.strip().rpartition("\n")[2] or str(error)) from error
            except subprocess.TimeoutExpired as error:
                raise BenchError(str(error)) from error

    def command(self, port: int, upstream_url: str, model: Model, scratch: Path) -> list[str]:
        options = {
            "--host": HOST,
            "--port": port,
            "--prometheus-host": HOST,
            "--prometheus-port": free_port(),
            "--backend": "vllm",
            "--worker-urls": upstream_url,
            "--model-path": model.folder,
            "--reasoning-parser": "qwen3",
            "--tool-call-parser": "qwen",
            "--policy": "round_robin",
            "--history-backend": "none",
            "--log-level": "warn",
        }
        return [str(self._program), "launch", *(str(word) for option in options.items() for word in option)]


class Relay:
    name = "relay"
    check = staticmethod(check_ended)

    def command(self, port: int, upstream_url: str, model: Model, scratch: Path) -> list[str]:
        return [sys.executable, str(Path(__file__).with_name("relay.py")), str(port), upstream_url]


NAMES = (Tokenweir.name, Smg.name, Relay.name)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return probe.getsockname()[1]
