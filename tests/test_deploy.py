"""The Dockerfile, the compose file and the manifests repeat some settings, and must agree with the gateway."""

import re
import shutil
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest
import valkey
import yaml

from tests.support.gateway import wait_until
from tests.support.nginx import free_port
from tokenweir.config import ServerConfig
from tokenweir.config_source import load_config
from tokenweir.server.access import check_lending
from tokenweir.server.app import PROBES
from tokenweir.server.process import LAST_WORDS_SECONDS

ROOT = Path(__file__).parent.parent
DOCKERFILE = (ROOT / "Dockerfile").read_text()
on_every_variant = pytest.mark.parametrize("variant", ["base", "offline"])


def read(path):
    return yaml.safe_load((ROOT / path).read_text())


def config_of(variant):
    return load_config(ROOT / "deploy" / variant / "config.yaml")


def pod_of(path):
    return read(path)["spec"]["template"]["spec"]


POD = pod_of("deploy/base/deployment.yaml")
(CONTAINER,) = POD["containers"]
VALKEY = {each["kind"]: each for each in yaml.safe_load_all((ROOT / "deploy/base/valkey.yaml").read_text())}


@pytest.fixture(autouse=True)
def image_environment(monkeypatch):
    for name, value in re.findall(r"(TOKENWEIR_\w+)=(\S+)", DOCKERFILE):
        monkeypatch.setenv(name, value)


def test_the_image_listens_on_every_address_at_the_port_that_it_exposes():
    server = load_config().server
    assert server.host == "0.0.0.0"
    assert server.port == ServerConfig().port
    assert f"\nEXPOSE {server.port}\n" in DOCKERFILE


@pytest.mark.parametrize("name", ["tokenweir", "tokenweir-vllm"])
def test_compose_publishes_on_loopback_and_waits_for_open_streams(name):
    service, server = read("docker-compose.yml")["services"][name], load_config().server
    (published,) = service["ports"]
    assert re.fullmatch(rf"127\.0\.0\.1:\d+:{server.port}", published)
    assert int(service["stop_grace_period"].removesuffix("s")) > server.shutdown_grace + LAST_WORDS_SECONDS


@on_every_variant
def test_the_config_takes_its_replicas_from_the_headless_service(variant):
    service = read("deploy/base/model-servers.yaml")
    (upstream,) = config_of(variant).models[0].upstreams
    url = httpx.URL(upstream.url)
    assert (upstream.resolve, service["spec"]["clusterIP"]) == ("dns", "None")
    assert (url.host, url.port) == (service["metadata"]["name"], service["spec"]["ports"][0]["port"])


@on_every_variant
def test_the_service_leads_to_the_gateways_port(variant):
    (port,) = read("deploy/base/service.yaml")["spec"]["ports"]
    assert CONTAINER["ports"] == [{"name": port["targetPort"], "containerPort": config_of(variant).server.port}]
    assert POD["enableServiceLinks"] is False


@on_every_variant
def test_a_pod_is_not_killed_before_its_streams_have_had_their_grace(variant):
    _, pause = CONTAINER["lifecycle"]["preStop"]["exec"]["command"]
    needed = int(pause) + config_of(variant).server.shutdown_grace + LAST_WORDS_SECONDS
    assert POD["terminationGracePeriodSeconds"] > needed


@pytest.mark.parametrize("name", ["tokenweir", "tokenweir-vllm"])
def test_compose_sets_no_variable_to_nothing_and_lends_no_key(name):
    """An empty TOKENWEIR_API_KEYS stops the start. A bare name is passed on only if it is set."""
    service = read("docker-compose.yml")["services"][name]
    assert all(variable.isidentifier() for variable in service["environment"])
    assert "TOKENWEIR_UPSTREAM_KEY" not in service["environment"]
    assert "--upstream-key" not in service.get("command", [])


@on_every_variant
def test_a_pod_may_hold_an_upstreams_key(variant, monkeypatch):
    for given in CONTAINER["env"]:
        monkeypatch.setenv(given["name"], given.get("value", ""))
    model = {"upstreams": [{"url": "model-servers:8000", "api_key": "k"}]}
    config = load_config(ROOT / "deploy" / variant / "config.yaml", model=model)
    assert config.server.has_keys
    check_lending(config)


def test_the_probes_need_no_key_and_only_readiness_depends_on_the_upstreams():
    probes = [CONTAINER[f"{kind}Probe"]["httpGet"] for kind in ("startup", "liveness", "readiness")]
    assert [probe["path"] for probe in probes] == ["/health", "/health", "/ready"]
    assert {probe["path"] for probe in probes} <= PROBES
    assert {probe["port"] for probe in probes} == {CONTAINER["ports"][0]["name"]}


def test_the_key_file_is_the_mounted_secret(monkeypatch):
    for given in CONTAINER["env"]:
        monkeypatch.setenv(given["name"], given.get("value", ""))
    (volume,) = (volume for volume in POD["volumes"] if "secret" in volume)
    (mount,) = (mount for mount in CONTAINER["volumeMounts"] if mount["name"] == volume["name"])
    assert config_of("base").server.api_key_file == Path(mount["mountPath"], volume["secret"]["items"][0]["path"])
    assert not any("subPath" in mount for mount in CONTAINER["volumeMounts"])


@on_every_variant
def test_the_config_changes_in_place(variant):
    (generator,) = read(f"deploy/{variant}/kustomization.yaml")["configMapGenerator"]
    assert generator["options"]["disableNameSuffixHash"]


def test_every_pod_has_the_valkey_service_as_its_store():
    variables = {given["name"]: given.get("value") for given in CONTAINER["env"]}
    service = VALKEY["Service"]
    address = f"{service['metadata']['name']}:{service['spec']['ports'][0]['port']}"
    assert variables["TOKENWEIR_STORE"] == f"valkey://:$(VALKEY_PASSWORD)@{address}"
    assert list(variables).index("VALKEY_PASSWORD") < list(variables).index("TOKENWEIR_STORE")  # or it is not filled in
    assert "valkey.yaml" in read("deploy/base/kustomization.yaml")["resources"]


def test_what_valkey_holds_outlives_its_process(tmp_path):
    command = shutil.which("valkey-server") or pytest.skip("valkey-server is not on PATH")
    pod = VALKEY["Deployment"]["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    (mount,) = container["volumeMounts"]
    claim = pod["volumes"][0]["persistentVolumeClaim"]["claimName"]
    assert claim == VALKEY["PersistentVolumeClaim"]["metadata"]["name"]
    (volume := tmp_path / "volume").mkdir()
    given = {mount["mountPath"]: str(volume), "$(PASSWORD)": "secret"}
    arguments = [given.get(word, word) for word in container["args"]]

    def answers(store):
        with suppress(valkey.ConnectionError):  # which it also raises while it reads its file
            return store.ping()

    @contextmanager
    def new_pod():
        port = free_port()
        words = [command, *arguments, "--bind", "127.0.0.1", "--port", str(port)]
        with subprocess.Popen(words, cwd=tempfile.mkdtemp(dir=tmp_path), stdout=subprocess.DEVNULL) as process:
            try:
                store = valkey.Valkey("127.0.0.1", port, password="secret")
                wait_until(lambda: answers(store))
                yield store
            finally:
                process.kill()

    with new_pod() as store:
        store.set("id", "response")
    with new_pod() as store:
        assert store.get("id") == b"response"


def test_the_alert_rules_pass_their_own_tests():
    command = shutil.which("promtool") or pytest.skip("promtool is not on PATH")
    subprocess.run([command, "test", "rules", ROOT / "deploy/monitoring/alerts.test.yaml"], check=True)


def test_every_alert_has_a_test_in_which_it_fires():
    (group,) = read("deploy/monitoring/alerts.yaml")["groups"]
    cases = [case for test in read("deploy/monitoring/alerts.test.yaml")["tests"] for case in test["alert_rule_test"]]
    assert {case["alertname"] for case in cases if case.get("exp_alerts")} == {rule["alert"] for rule in group["rules"]}


@pytest.mark.parametrize("name", ["alerts.yaml", "dashboard.json"])
def test_monitoring_names_only_metrics_that_the_gateway_has(name, client):
    named = re.findall(r"tokenweir_\w+", (ROOT / "deploy/monitoring" / name).read_text())
    offered = re.findall(r"^# TYPE (\w+)", client.get("/metrics").text, re.MULTILINE)
    assert {metric.removesuffix("_bucket") for metric in named} <= set(offered)


def test_the_pod_runs_as_the_images_user():
    user = POD["securityContext"]
    assert f"\nUSER {user['runAsUser']}:{user['runAsGroup']}\n" in DOCKERFILE


def test_the_offline_tokenizer_is_on_the_mounted_volume():
    (mount,) = pod_of("deploy/offline/model-files.yaml")["containers"][0]["volumeMounts"]
    assert config_of("offline").models[0].tokenizer.startswith(mount["mountPath"] + "/")
