"""The hub's real client, against a hub that is played in this process."""

import hashlib
import re

import httpx2
import huggingface_hub
import pytest
from huggingface_hub import constants
from huggingface_hub.utils._http import default_client_factory, hf_request_event_hook

from tests.support.models import write_folder
from tokenweir.errors import SetupError
from tokenweir.model.folder import load_files
from tokenweir.model.source import HubUnreachableError
from tokenweir.upstream.embedded import load_engine

COMMIT = "c0ffee12" * 5


class Hub:
    def __init__(self, files):
        self.files = files
        self.requests = []
        self.head = COMMIT  # what it says that a branch points to
        self.failure = None  # an error to raise, or a status and the hub's code for it

    def __call__(self, request):
        self.requests.append(request)
        if isinstance(self.failure, Exception):
            raise self.failure
        if self.failure:
            return httpx2.Response(self.failure[0], headers={"X-Error-Code": self.failure[1]})
        if "/tree/" in request.url.path:
            entries = [self._entry(name) for name in self.files]
            return httpx2.Response(200, json=entries) if COMMIT in request.url.path else httpx2.Response(404)
        if request.url.path.startswith("/api/"):
            return httpx2.Response(200, json={"id": "org/model", "sha": self.head})
        name = re.split(f"/resolve/(?:main|{COMMIT})/", request.url.path)[-1]
        if name not in self.files:
            return httpx2.Response(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
        headers = {"X-Repo-Commit": COMMIT, "ETag": self._entry(name)["oid"]}
        return httpx2.Response(200, headers=headers, content=self.files[name])

    def _entry(self, name):
        content = self.files[name]
        return {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}

    @property
    def downloaded(self):
        paths = (request.url.path for request in self.requests if request.method == "GET")
        return {path.rpartition("/")[2] for path in paths if "/resolve/" in path}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = write_folder(tmp_path_factory.mktemp("repository"), "own", [])
    others = {"config.json": b'{"model_type": "qwen3"}', "model.safetensors": b"weights", "tokenization.py": b"code"}
    return {path.name: path.read_bytes() for path in folder.iterdir()} | others


@pytest.fixture
def hub(repository, tmp_path, monkeypatch):
    hub = Hub(dict(repository))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    hooks = {"request": [hf_request_event_hook]}  # where the client honours offline mode
    huggingface_hub.set_client_factory(lambda: httpx2.Client(transport=httpx2.MockTransport(hub), event_hooks=hooks))
    yield hub
    huggingface_hub.set_client_factory(default_client_factory)


def test_neither_weights_nor_code_are_fetched(hub, monkeypatch, capsys):
    monkeypatch.setenv("HF_TOKEN", "made-up")
    files = load_files("org/model", revision="v2")
    assert hub.downloaded == hub.files.keys() - {"model.safetensors", "tokenization.py"}
    assert hub.requests[0].url.path == "/api/models/org/model/revision/v2"
    assert {request.headers["Authorization"] for request in hub.requests} == {"Bearer made-up"}
    assert files.vocabulary_origin == "tokenizer.json of org/model@c0ffee12"
    assert capsys.readouterr().err == ""


def test_a_path_in_the_servers_cache_names_a_model_and_its_commit(hub):
    files = load_files(f"/elsewhere/hub/models--org--model/snapshots/{COMMIT}/")
    assert files.template_origin == "chat_template.jinja of org/model@c0ffee12"
    assert all("org/model" in request.url.path and COMMIT in request.url.path for request in hub.requests)


def test_a_mirror_that_names_a_commit_it_does_not_hold(hub, monkeypatch):
    hub.head = "0" * 40
    for offline in (False, False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        assert load_files("org/model").vocabulary_origin == "tokenizer.json of org/model@c0ffee12"


def test_offline_the_cache_serves(hub, monkeypatch):
    load_files("org/model")
    hub.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert load_files("org/model").template.render() == "own"
    with pytest.raises(SetupError, match=r"HF_HUB_OFFLINE is set, .* org/other at main: run once without it"):
        load_files("org/other")
    assert hub.requests == []


def test_the_cache_serves_while_the_hub_is_down(hub):
    load_files("org/model")
    hub.failure = httpx2.ConnectError("no route")
    assert load_files("org/model").template.render() == "own"


@pytest.mark.parametrize(
    ("failure", "kind", "message"),
    [
        ((403, "GatedRepo"), SetupError, "is gated: .* HF_TOKEN"),
        ((401, "RepoNotFound"), SetupError, "neither a folder here nor a model .* HF_TOKEN .* --model"),
        ((403, ""), SetupError, "neither a folder here nor a model"),
        ((404, "RevisionNotFound"), SetupError, "has no revision v2: .* --revision"),
        ((503, ""), HubUnreachableError, "cannot download org/model .*503.*: check the network"),
        (httpx2.ConnectError("no route"), HubUnreachableError, r"\(no route\): check the network"),
        (httpx2.ProxyError("no proxy"), HubUnreachableError, r"\(no proxy\): check the network"),
    ],
)
def test_what_the_hub_refuses_is_one_line(hub, failure, kind, message):
    hub.failure = failure
    with pytest.raises(SetupError, match=message) as caught:
        load_files("org/model", revision="v2")
    assert type(caught.value) is kind
    assert "\n" not in str(caught.value)


def test_a_cache_that_cannot_be_written(hub, tmp_path):
    (tmp_path / "cache").write_text("a file is in the way")
    with pytest.raises(SetupError, match=r"cannot write .* point HF_HOME at a writable folder"):
        load_files("org/model")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("/models/only-on-the-server", "is not a folder on this machine: mount it here, or give"),
        ("./typo", "is not a folder on this machine"),
        ("~nobody-at-all/model", "is not a folder on this machine"),
        ("model.Q4_K_M.gguf", "is a GGUF file, which only llama-server reads"),
    ],
)
def test_a_path_is_not_looked_up_on_the_hub(hub, source, message):
    with pytest.raises(SetupError, match=re.escape(f"{source} {message}")):
        load_files(source)
    assert hub.requests == []


def test_the_engine_refuses_an_architecture_before_it_downloads_weights(hub):
    with pytest.raises(SetupError, match=r"is a qwen3 model: serve it with llama\.cpp"):
        load_engine("org/model", load_files("org/model"))
    assert "model.safetensors" not in hub.downloaded


def test_the_engine_names_weights_that_the_hub_lacks(hub):
    del hub.files["model.safetensors"]
    sizes = b'"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1'
    hub.files["config.json"] = b'{"model_type": "llama", %b}' % sizes
    with pytest.raises(SetupError, match=r"org/model has no model\.safetensors"):
        load_engine("org/model", load_files("org/model"))
