"""A real nginx on loopback, with the config that the project ships."""

import re
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.gateway import wait_until

SHIPPED = Path(__file__).parents[2] / "deploy" / "nginx.conf"
# One process, whose files are all in its own folder, so it needs no privileges.
SURROUNDINGS = """
daemon off; master_process off; pid nginx.pid; error_log error.log;
events { worker_connections 4096; }
http {
    access_log off;
    client_body_temp_path body; proxy_temp_path proxy; fastcgi_temp_path fastcgi;
    uwsgi_temp_path uwsgi; scgi_temp_path scgi;
    include site.conf;
}
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        return placeholder.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def find_nginx():
    command = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
    if command is None:
        pytest.skip("nginx is not installed")
    return command


@contextmanager
def nginx_before(gateway_ports, keeps_connections=True):
    """Yields its port."""
    command = find_nginx()
    port = free_port()
    site = SHIPPED.read_text().replace("listen 127.0.0.1:8400", f"listen 127.0.0.1:{port}")
    servers = re.findall(r"server 127\.0\.0\.1:\d+.*\n", site)
    for index, line in enumerate(servers):
        ours = ""
        if index < len(gateway_ports):
            ours = re.sub(r":\d+", f":{gateway_ports[index]}", line)
        site = site.replace(line, ours)
    if not keeps_connections:
        site = re.sub(r"keepalive \d+;", "", site)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "site.conf").write_text(site)
        Path(folder, "nginx.conf").write_text(SURROUNDINGS)
        with subprocess.Popen([command, "-p", folder, "-c", "nginx.conf", "-e", "error.log"]) as process:
            try:
                wait_until(lambda: is_listening(port))
                yield port
            finally:
                process.kill()
