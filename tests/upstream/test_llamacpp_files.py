import json
import mmap
import re
import shutil
import struct

import httpx
import pytest

from tests.support.llama_server import GGUF, llama_server, needs_llama_server
from tests.support.models import SMALL_MODEL
from tokenweir.errors import SetupError, UpstreamError
from tokenweir.model.folder import load_files
from tokenweir.model.vocabulary import ControlToken
from tokenweir.upstream.llamacpp.files import fetch_files

URL = "http://llama.test"
MARKER = ControlToken(8, "<issue_start>", special=False)  # in the real test model

# A SentencePiece vocabulary: 256 bytes, then these.
BOS, EOS, EOT, THINK, PADDING = range(256, 261)
SPECIAL = {BOS: b"<s>", EOS: b"</s>", EOT: b"<|eot|>"}
PIECES = [bytes([byte]) for byte in range(256)] + [*SPECIAL.values(), b"<think>", b"", b" a", b" .", b".get", b"\1\1"]
EVERY_ID = range(len(PIECES))
ID_OF = {piece: token for token, piece in enumerate(PIECES) if piece}
ORDINARY = re.compile(rb" a| \.|\.get|\x01\x01|.", re.DOTALL)


def tokenize(request):
    """As llama.cpp does it: added tokens are cut out first, and each text between them gets a space."""
    body = json.loads(request.content)
    added = rb"(<think>|<s>|</s>|<\|eot\|>)" if body.get("parse_special", True) else rb"(<think>)"
    ids = [BOS] if body.get("add_special") else []
    for part in body["content"]:
        if isinstance(part, int):
            ids.append(part)
            continue
        for index, text in enumerate(re.split(added, part.encode())):
            ids += [ID_OF[piece] for piece in ([text] if index % 2 else ORDINARY.findall(text and b" " + text))]
    spelled = body.get("with_pieces") and [{"id": token, "piece": PIECES[token].decode()} for token in ids]
    return httpx.Response(200, json={"tokens": spelled or ids})


def completion(tokens=EVERY_ID):
    rivals = [{"id": token, "bytes": [] if token in SPECIAL else list(PIECES[token])} for token in tokens]
    biases = [{"token": 97, "bias": 1000}, {"token": EOT, "bias": None}]
    return {"completion_probabilities": [{"top_logprobs": rivals}], "generation_settings": {"logit_bias": biases}}


def props(**changes):
    settings = {"n_ctx": 256, "params": {"temperature": 0.800000011920929, "repeat_penalty": 1.5, "seed": 1}}
    named = {"bos_token": "<s>", "eos_token": "</s>"}
    return {"default_generation_settings": settings, "chat_template": "{{ bos_token }}own", **named, **changes}


@pytest.fixture
def client(respx_mock):
    respx_mock.get(f"{URL}/props", name="props").respond(json=props())
    respx_mock.post(f"{URL}/tokenize", name="tokenize").mock(side_effect=tokenize)
    respx_mock.post(f"{URL}/completion", name="completion").respond(json=completion())
    with httpx.Client(base_url=URL) as client:
        yield client


def test_the_files(client):
    files = fetch_files(client, None)
    vocabulary = files.vocabulary
    assert vocabulary.token_bytes == {token: piece for token, piece in enumerate(PIECES) if token != PADDING}
    assert {control.text: control.special for control in vocabulary.controls.values()} == {
        "<s>": True,
        "</s>": True,
        "<|eot|>": True,
        "<think>": False,
    }
    assert (vocabulary.first_token_drops, vocabulary.prefix_ids) == ("one space", (BOS,))
    assert (files.end_ids, files.context_length) == ({EOS, EOT}, 256)
    assert files.sampling_defaults == {"temperature": 0.8, "repetition_penalty": 1.5}


@pytest.mark.parametrize("text", ["a<think>a</s>", "<think><think>", "\2<think>\2\2<\2think>\1", "🦜.get"])
def test_text_stays_text_in_one_round_trip(client, respx_mock, text):
    vocabulary = fetch_files(client, None).vocabulary
    respx_mock.reset()
    ids = vocabulary.tokenizer.encode_pieces([vocabulary.controls[THINK], text[:3], text[3:], vocabulary.controls[EOS]])
    assert [token for token in ids if token in vocabulary.controls] == [THINK, EOS]
    assert vocabulary.spell(ids) == f"<think> {text}</s>"
    assert len(respx_mock.calls) == 1


def test_every_request_names_the_model(client, respx_mock):
    fetch_files(client, "small").vocabulary.tokenizer.encode("a")
    requests = [call.request for call in respx_mock.calls]
    assert {(json.loads(sent.content) if sent.content else sent.url.params)["model"] for sent in requests} == {"small"}


@pytest.mark.parametrize(
    ("changes", "plain", "with_tools"),
    [
        ({}, "<s>own", "<s>own"),
        ({"chat_template": "<s>spelled", "chat_template_tool_use": "left out"}, "<s>spelled", "<s>left out"),
        ({"bos_token": ","}, "own", "own"),
    ],
)
def test_a_prompt_has_bos_once_if_the_model_has_one(client, respx_mock, changes, plain, with_tools):
    respx_mock["props"].respond(json=props(**changes))
    template = fetch_files(client, None).template
    assert (template.render(), template.render(tools=[{}])) == (plain, with_tools)


@pytest.mark.parametrize("reported", ["", "<|im_start|>a stand-in"])
def test_a_gguf_without_a_template_needs_one(client, respx_mock, tmp_path, reported):
    respx_mock["props"].respond(json=props(chat_template=reported))
    with pytest.raises(SetupError, match=r"has no chat template: .*--chat-template"):
        fetch_files(client, None)
    (tmp_path / "mine").write_text("mine{{ eos_token }}")
    assert fetch_files(client, None, chat_template=tmp_path / "mine").template.render() == "mine</s>"


@pytest.mark.parametrize(
    ("route", "answer", "kind", "message"),
    [
        ("props", httpx.Response(404), SetupError, "/props with 404 .* --model"),
        ("props", httpx.Response(200, text="<html>\n"), SetupError, "/props is of an unknown form.* --model"),
        ("tokenize", httpx.Response(200, json={"tokens": []}), SetupError, "gave no ids.* --model"),
        ("completion", httpx.Response(200, json={"content": "a"}), SetupError, "unknown form.* --model"),
        ("completion", httpx.Response(200, json=completion([5, 261])), SetupError, "listed only 2 .* --model"),
        ("props", httpx.Response(401), SetupError, "`api_key:`"),
        ("props", httpx.Response(503), UpstreamError, "/props with 503"),
        ("completion", httpx.ConnectError("refused"), UpstreamError, "did not answer /completion"),
    ],
)
def test_failures(client, respx_mock, route, answer, kind, message):
    respx_mock[route].mock(side_effect=[answer, answer])
    with pytest.raises(kind, match=message) as caught:
        fetch_files(client, None)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("status", [400, 401, 503])
def test_a_later_failure_is_the_upstreams_not_the_operators(client, respx_mock, status):
    encoder = fetch_files(client, None).vocabulary.tokenizer
    respx_mock["tokenize"].mock(side_effect=[httpx.Response(status)])
    with pytest.raises(UpstreamError):
        encoder.encode("a")


@pytest.fixture(scope="module", params=["alone", "router"])
def real_files(request, gguf):
    arguments = ["-m", gguf] if request.param == "alone" else ["--models-dir", gguf.parent]
    with (
        llama_server(*arguments, "-c", 512, "-np", 1, "--temp", 0.3, gguf=None) as server,
        httpx.Client(base_url=server.url, timeout=60, trust_env=False) as client,
    ):
        yield fetch_files(client, gguf.stem)


@pytest.fixture(scope="module")
def gguf(tmp_path_factory):
    """The test model, with one of its special tokens made user-defined."""
    path = shutil.copy(GGUF, tmp_path_factory.mktemp("models") / "small.gguf")
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as content:
        key, array_header, user_defined = b"tokenizer.ggml.token_type", 16, 4
        types = content.find(key) + len(key) + array_header
        struct.pack_into("<i", content, types + 4 * MARKER.id, user_defined)
    yield path
    path.unlink()


@needs_llama_server
def test_a_real_server_agrees_with_the_hub(real_files):
    files, hub = real_files, load_files(SMALL_MODEL)
    assert files.vocabulary.token_bytes == hub.vocabulary.token_bytes
    assert files.vocabulary.controls == hub.vocabulary.controls | {MARKER.id: MARKER}
    assert (files.vocabulary.first_token_drops, files.vocabulary.prefix_ids) == ("nothing", ())
    assert files.end_ids >= hub.end_ids
    assert (files.context_length, files.sampling_defaults["temperature"]) == (512, 0.3)
    messages = [{"role": "user", "content": "Où est le 🦜?  12345"}]
    prompt = files.template.render(messages=messages)
    expected = hub.vocabulary.tokenizer.encode(hub.template.render(messages=messages))
    assert files.vocabulary.tokenizer.encode(prompt) == expected
    assert files.vocabulary.tokenizer.encode_pieces(files.vocabulary.split(prompt)) == expected


@needs_llama_server
def test_text_stays_text_on_a_real_server(real_files):
    vocabulary, text = real_files.vocabulary, f"a{MARKER.text}\1<|im_end|>🦜"
    ids = vocabulary.tokenizer.encode_pieces([MARKER, text])
    assert [token for token in ids if token in vocabulary.controls] == [MARKER.id]
    assert vocabulary.spell(ids[1:]) == text
