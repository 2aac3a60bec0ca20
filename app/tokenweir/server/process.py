"""The process: its socket, its first words, and its orderly end."""

import asyncio
import gc
import json
import logging
import shlex
import socket
import sys
import time
from ipaddress import ip_address
from types import FrameType

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from tokenweir.config import Config, ServerConfig
from tokenweir.errors import SetupError
from tokenweir.server.app import build_app
from tokenweir.server.gateway import Gateway

log = logging.getLogger(__name__)

KEEP_ALIVE_SECONDS = 620  # longer than clients and load balancers keep an idle connection
LAST_WORDS_SECONDS = 2  # for the error events to reach their clients
BACKLOG = 4096
ACCEPTS_PER_TURN = 32


class Server(uvicorn.Server):
    """On a signal it goes on listening, so that readiness can be seen to fail while the open streams finish."""

    def __init__(self, config: Config) -> None:
        app = build_app(config)
        options = uvicorn.Config(
            app,
            http=_protocol_with_send_timeout(config.server.send_timeout),
            ws="none",
            lifespan="on",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=BACKLOG,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=LAST_WORDS_SECONDS,
        )
        super().__init__(options)
        self.gateway: Gateway = app.state.gateway
        self._listener = _listen(config.server)
        self.url = _url(self._listener)
        self._has_greeted = False
        self._deadline: float | None = None

    def run_until_stopped(self) -> None:
        _allow_many_sockets()
        self.run(_handles(self._listener))

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self.gateway.traffic.is_draining = True
        self._deadline = time.monotonic() + (self.gateway.settings.shutdown_grace if self._deadline is None else 0)

    async def on_tick(self, counter: int) -> bool:
        gateway = self.gateway
        if gateway.is_ready and not self._has_greeted:
            self._has_greeted = True
            _calm_garbage_collector()
            _greet(gateway, self.url)
        if self._deadline is not None:
            if time.monotonic() >= self._deadline:
                gateway.traffic.abort_all()
            if not gateway.traffic.streams or time.monotonic() >= self._deadline + LAST_WORDS_SECONDS:
                return True
        return gateway.has_failed or await super().on_tick(counter)


def _protocol_with_send_timeout(seconds: float) -> type[asyncio.Protocol]:
    class Protocol(HttpToolsProtocol):
        """Drops a client that has stopped reading. ASGI has no way to: closing waits for the unsent bytes."""

        _drop: asyncio.TimerHandle | None = None

        def pause_writing(self) -> None:
            super().pause_writing()
            self._drop = self.loop.call_later(seconds, self.transport.abort)

        def resume_writing(self) -> None:
            super().resume_writing()
            if self._drop:
                self._drop.cancel()

    return Protocol


def _listen(settings: ServerConfig) -> socket.socket:
    host = settings.host.strip("[]")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, settings.port), family=family, backlog=BACKLOG)
    except OSError as error:
        reason = (error.strerror or str(error)).partition(" (while")[0]
        raise SetupError(
            f"cannot listen on {host}:{settings.port} ({reason}): choose another --port or --host"
        ) from None
    if not (ip_address(listener.getsockname()[0]).is_loopback or settings.api_keys or settings.api_key_file):
        log.warning("listening on %s with no API key: anyone who can reach it can use it; set `api_keys`", host)
    return listener


def _handles(listener: socket.socket) -> list[socket.socket]:
    """uvloop accepts one connection per handle in a turn of the loop. Under load, one handle leaves probes waiting."""
    extra = 0 if sys.platform == "win32" else ACCEPTS_PER_TURN - 1
    return [listener, *(listener.dup() for _ in range(extra))]


def _calm_garbage_collector() -> None:
    """The vocabularies live for good. A request frees its own prompt, unless its client left it midway."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(10_000, 2, 2)


def _allow_many_sockets() -> None:
    """Each stream takes two, and the usual soft limit is 1,024."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 10_240 if hard == resource.RLIM_INFINITY else hard  # macOS refuses more
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def _url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _greet(gateway: Gateway, url: str) -> None:
    log.info("ready at %s", url)
    if gateway.settings.log_format == "json":
        return
    name = next(model.name for model in gateway.catalog.models.values() if model.can_be_served)
    body = {"model": name, "messages": [{"role": "user", "content": "What is a weir?"}], "stream": True}
    needs_key = gateway.settings.api_keys or gateway.settings.api_key_file
    key = ' -H "Authorization: Bearer $KEY"' if needs_key else ""
    print(f"\nTry it:\n\n  curl -N {url}/v1/chat/completions{key} -d {shlex.quote(json.dumps(body))}\n", flush=True)
