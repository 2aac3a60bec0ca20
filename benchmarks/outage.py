"""See the shipped alert rules fire in a real Prometheus, and every query of the dashboard return data there.

Two gateways share a Valkey, before two fake model servers. After a healthy minute, the store, the model servers and a
gateway are killed, and the config is broken. At last the other gateway is killed too. The rules are used unchanged, so
this takes about six minutes, most of them idle. It needs `prometheus` and `valkey-server` on PATH.
"""

import json
import math
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import yaml

from tests.support.chat import CHAT
from tests.support.chat_model import HELLO, WEATHER, call, thought, write_chat_folder
from tests.support.fake_server import FakeServer
from tests.support.gateway import Client, config_file, entry, gateway_process, wait_until
from tests.support.nginx import free_port, is_listening
from tests.support.valkey import valkey_server

MONITORING = Path(__file__).parents[1] / "deploy" / "monitoring"
KEYS = [
    {"name": "team", "key": "team-key", "max_streams": 10},
    {"name": "prometheus", "key": "scrape-key", "only_metrics": True},
]
DASHBOARD_VARIABLES = {"$model": ".*", "$__rate_interval": "1m"}  # as Grafana fills them in
HEALTHY_SECONDS = 60
PATIENCE_SECONDS = 300
OUTAGE_ALERTS = {
    "TokenweirGatewayDown",
    "TokenweirModelDown",
    "TokenweirReplicaDown",
    "TokenweirRepliesFailing",
    "TokenweirStoreFailing",
    "TokenweirReloadFailed",
}


class Prometheus(httpx.Client):
    """A client of its HTTP API."""

    def alerts(self, *states: str) -> set[str]:
        alerts = self.get("/api/v1/alerts").json()["data"]["alerts"]
        return {alert["labels"]["alertname"] for alert in alerts if alert["state"] in states}

    def has_data(self, query: str) -> bool:
        answer = self.get("/api/v1/query", params={"query": query}).raise_for_status().json()
        return any(math.isfinite(float(series["value"][1])) for series in answer["data"]["result"])


@contextmanager
def prometheus_for(gateways: list[Client], folder: Path) -> Iterator[Prometheus]:
    """With the shipped config, but for the addresses and the key's file."""
    config = yaml.safe_load((MONITORING / "prometheus.yaml").read_text())
    (job,) = config["scrape_configs"]
    job["static_configs"] = [{"targets": [gateway.url.removeprefix("http://") for gateway in gateways]}]
    job["authorization"]["credentials_file"] = "key"
    (folder / "key").write_text("scrape-key")
    (folder / "prometheus.yaml").write_text(yaml.safe_dump(config))
    shutil.copy(MONITORING / "alerts.yaml", folder)
    port = free_port()
    command = ["prometheus", "--config.file=prometheus.yaml", "--storage.tsdb.path=data", "--log.level=error"]
    with subprocess.Popen([*command, f"--web.listen-address=127.0.0.1:{port}"], cwd=folder) as process:
        try:
            wait_until(lambda: is_listening(port))
            with Prometheus(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as prometheus:
                yield prometheus
        finally:
            process.kill()


def dashboard_queries() -> Iterator[str]:
    for panel in json.loads((MONITORING / "dashboard.json").read_text())["panels"]:
        for target in panel["targets"]:
            query = target["expr"]
            for variable, value in DASHBOARD_VARIABLES.items():
                query = query.replace(variable, value)
            yield query


def use(gateways: list[Client], seconds: int) -> None:
    """A request a second to each, whatever becomes of it."""
    for _ in range(seconds):
        for gateway in gateways:
            with suppress(httpx.TransportError):
                gateway.post(CHAT, json={"messages": HELLO, "tools": [WEATHER]}, headers={"x-api-key": "team-key"})
        time.sleep(1)


def see_firing(wanted: set[str], prometheus: Prometheus, gateways: list[Client]) -> dict[str, bool]:
    started_at = time.monotonic()
    seen: set[str] = set()
    while not wanted <= seen and time.monotonic() - started_at < PATIENCE_SECONDS:
        use(gateways, 1)
        for name in (prometheus.alerts("firing") & wanted) - seen:
            print(f"{name} fires after {time.monotonic() - started_at:.0f} s", flush=True)
            seen.add(name)
    return {f"{name} fired": name in seen for name in sorted(wanted)}


def run(folder: Path) -> dict[str, bool]:
    model = write_chat_folder(folder / "model")
    with ExitStack() as stack:
        store = stack.enter_context(valkey_server())
        model_servers = stack.enter_context(ExitStack())
        replicas = [model_servers.enter_context(FakeServer(kind, model)) for kind in ("vllm", "sglang")]
        for replica in replicas:
            replica.says(thought("Hm.") + call("get_weather", city="Oslo"))
        config = stack.enter_context(config_file(entry(*replicas), store=store.url, api_keys=KEYS))
        gateways = [stack.enter_context(gateway_process("--config", config)) for _ in range(2)]
        prometheus = stack.enter_context(prometheus_for(gateways, folder))

        use(gateways, HEALTHY_SECONDS)
        checks = {"no alert while all is well": not prometheus.alerts("pending", "firing")}
        queries = list(dashboard_queries())
        empty = [query for query in queries if not prometheus.has_data(query)]
        for query in empty:
            print("no data:", query)
        checks[f"all {len(queries)} queries of the dashboard return data"] = not empty

        store.kill()
        use(gateways, 2)
        model_servers.close()
        gateways[0].process.kill()
        config.write_text(config.read_text().replace('"store"', '"stor"'))
        checks |= see_firing(OUTAGE_ALERTS, prometheus, gateways)

        gateways[1].process.kill()
        return checks | see_firing({"TokenweirDown"}, prometheus, gateways)


def main() -> int:
    for program in ("prometheus", "valkey-server"):
        if shutil.which(program) is None:
            sys.exit(f"{program} is not on PATH")
    with tempfile.TemporaryDirectory() as folder:
        checks = run(Path(folder))
    for name, has_passed in checks.items():
        if has_passed:
            print(f"ok      {name}")
        else:
            print(f"FAILED  {name}")
    return int(not all(checks.values()))


if __name__ == "__main__":
    raise SystemExit(main())
