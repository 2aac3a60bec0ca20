"""The process: its socket, its first words, and its orderly end."""

import ctypes
import gc
import json
import logging
import platform
import re
import shlex
import signal
import socket
import sys
import time
from functools import partial
from ipaddress import ip_address
from pathlib import Path

import uvicorn

from tokenweir.config import ServerConfig
from tokenweir.config_source import ConfigSource
from tokenweir.errors import SetupError
from tokenweir.server.app import own_app
from tokenweir.server.gateway import Gateway
from tokenweir.server.protocol import Outbox, Protocol, Server

log = logging.getLogger(__name__)

KEEP_ALIVE_SECONDS = 620  # longer than clients and load balancers keep an idle connection
LAST_WORDS_SECONDS = 2  # for the error events to reach their clients
_M_TRIM_THRESHOLD = -1  # as in malloc.h
_M_MMAP_THRESHOLD = -3
_MADV_COLLAPSE = 25  # as in mman.h
_HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage/enabled")
_OWN_MEMORY = re.compile(rb"^(\w+)-(\w+) rw-p", re.MULTILINE)
BACKLOG = 4096
ACCEPTS_PER_TURN = 32


class Process:
    """The gateway on a server of its own.

    On a signal it stops listening, so that a proxy takes new connections elsewhere, and finishes what it has begun.
    """

    def __init__(self, source: ConfigSource) -> None:
        self._gateway = Gateway(source)
        options = uvicorn.Config(
            own_app(self._gateway),
            http=partial(Protocol, lambda: self._gateway.settings, Outbox()),  # type: ignore[arg-type]
            ws="none",
            interface="asgi3",
            lifespan="on",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=BACKLOG,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=LAST_WORDS_SECONDS,
        )
        self.server = Server(options, self._drain, self._tick)
        self._listener = _listen(self._gateway.settings)
        if not ip_address(self._listener.getsockname()[0]).is_loopback:
            self._open_to_network()
        self.url = _url(self._listener)
        self._has_greeted = False
        self._has_failed = False
        self._is_listening = True
        self._hangups: list[None] = []  # a signal's handler can safely do no more than note it
        if sys.platform != "win32":
            signal.signal(signal.SIGHUP, lambda *_: self._hangups.append(None))
        self._deadline: float | None = None

    def run(self) -> bool:
        """Serve until a signal comes. Return False if the config turned out to have a mistake."""
        _allow_many_sockets()
        self.server.run(_handles(self._listener))
        return not self._has_failed

    def _open_to_network(self) -> None:
        try:
            self._gateway.open_to_network()
        except SetupError:
            self._listener.close()
            raise
        if not self._gateway.keys:
            host = self._gateway.settings.host
            log.warning("listening on %s with no API key: anyone who can reach it can use it; set `api_keys`", host)

    def _drain(self) -> None:
        """A second signal cuts the grace period short."""
        self._gateway.traffic.is_draining = True
        grace = 0.0
        if self._deadline is None:
            grace = self._gateway.settings.shutdown_grace
        self._deadline = time.monotonic() + grace

    def _tick(self) -> bool:
        """Called ten times a second. Return whether it is time to stop."""
        gateway = self._gateway
        if self._hangups:
            self._hangups.clear()
            gateway.reload_soon()
        if not self._has_greeted:
            self._has_failed = gateway.catalog.has_mistake
            if gateway.is_ready and not self._has_failed:
                self._has_greeted = True
                _calm_garbage_collector()
                _keep_freed_memory()
                _move_to_huge_pages()
                _greet(gateway, self.url)
        if self._deadline is None:
            return self._has_failed
        if self._is_listening:
            self._is_listening = False
            self.server.stop_listening(self._listener)
            log.info("draining: no new connections are taken")
            return False  # one that was accepted just now is not yet among the server's
        self.server.close_quiet_connections()
        overdue = time.monotonic() - self._deadline
        if overdue >= 0:
            gateway.traffic.abort_all()
        return overdue >= LAST_WORDS_SECONDS or not self.server.is_busy


def _listen(settings: ServerConfig) -> socket.socket:
    host = settings.host.strip("[]")
    family = socket.AF_INET
    if ":" in host:
        family = socket.AF_INET6
    try:
        is_dual = host == "::" and socket.has_dualstack_ipv6()
        listener = socket.create_server((host, settings.port), family=family, backlog=BACKLOG, dualstack_ipv6=is_dual)
    except OSError as error:
        reason = (error.strerror or str(error)).partition(" (while")[0]
        raise SetupError(
            f"cannot listen on {host}:{settings.port} ({reason}): choose another --port or --host"
        ) from None
    return listener


def _handles(listener: socket.socket) -> list[socket.socket]:
    """uvloop accepts one connection per handle in a turn of the loop. Under load, one handle leaves probes waiting."""
    if sys.platform == "win32":
        return [listener]
    return [listener, *(listener.dup() for _ in range(ACCEPTS_PER_TURN - 1))]


def _calm_garbage_collector() -> None:
    """The vocabularies live for good, and a request frees its own prompt. Closed sockets leave a little garbage.

    So a collection mostly goes through open streams, and finds nothing. A hundred of those are not to start one.
    """
    gc.collect()
    gc.freeze()
    gc.set_threshold(50_000, 1, 1)


def _keep_freed_memory() -> None:
    """glibc maps fresh pages for each block that is larger than any before it, as a growing prompt always is.

    To fault them in takes a sixth of the time to the first token. These are the limits that it would grow to by itself.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 64 << 20)


def _move_to_huge_pages() -> None:
    """A request runs through objects from all over the heap, and the processor has to look up each page that it meets.

    Linux 6.1 and later move what is loaded by now. An older one refuses, which does no harm.
    """
    if not _HUGE_PAGES.exists() or "[never]" in _HUGE_PAGES.read_text():
        return
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    for start, end in _OWN_MEMORY.findall(Path("/proc/self/maps").read_bytes()):
        madvise(int(start, 16), int(end, 16) - int(start, 16), _MADV_COLLAPSE)


def _allow_many_sockets() -> None:
    """Each stream takes two, and the usual soft limit is 1,024."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = hard
        if hard == resource.RLIM_INFINITY:
            wanted = 10_240  # macOS refuses more
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def _url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    if ":" in host:
        host = f"[{host}]"
    return f"http://{host}:{port}"


def _greet(gateway: Gateway, url: str) -> None:
    log.info("ready at %s", url)
    if gateway.settings.log_format == "json":
        return
    name = next(model.name for model in gateway.catalog.models.values() if model.can_be_served)
    body = {"model": name, "messages": [{"role": "user", "content": "What is a weir?"}], "stream": True}
    key = ""
    if gateway.keys:
        key = ' -H "Authorization: Bearer $KEY"'
    print(f"\nTry it:\n\n  curl -N {url}/v1/chat/completions{key} -d {shlex.quote(json.dumps(body))}\n", flush=True)
