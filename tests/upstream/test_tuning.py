"""A server's own settings stay in force: its sampling, its limit, its template and switches, and its names."""

import json
import subprocess

import jinja2
import pytest

from tests.support.chat import CHAT, ask, ask_many, refusal
from tests.support.chat_model import END, HELLO, MARKERS, TEMPLATE, WEATHER, write_chat_folder
from tests.support.fake_server import FakeServer, Fault
from tests.support.gateway import COMMAND, entry, running_gateway, wait_until
from tests.support.images import data_url
from tests.support.models import write_folder
from tokenweir.routing import loading

TUNED = "{{ '<|turn|>system\\nYou are ' ~ (identity | default('Weir')) ~ '.<|end|>\\n' }}" + TEMPLATE
NO_THOUGHT = "<think>\n\n</think>\n\n"
SAMPLING = {"temperature", "top_p", "top_k", "min_p", "repeat_penalty", "repetition_penalty", "seed", "ignore_eos"}
on_each_server = pytest.mark.parametrize("kind", ["vllm", "sglang", "llamacpp"])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model with defaults of its own."""
    return write_chat_folder(tmp_path_factory.mktemp("m"), temperature=0.6, top_k=20, min_p=0.1, max_new_tokens=99)


def tune(fake, template=TEMPLATE, tells=True, **switches):
    """Have the server make its prompts with this template and these switches. It tells at most the template."""
    environment = jinja2.Environment(trim_blocks=True, lstrip_blocks=True)
    environment.filters["tojson"] = json.dumps
    compiled = environment.from_string(template)

    def prompt(body):
        return compiled.render(body, add_generation_prompt=True, **switches)

    if fake.owner == "llamacpp":
        fake.answers["/apply-template"] = lambda body: {"prompt": prompt(body)}
    else:
        fake.answers["/tokenize"] = lambda body: "messages" in body and {"tokens": fake.encode(prompt(body))}
    if tells:
        fake.pages["/props"] = {"default_generation_settings": {"n_ctx": 4096}, "chat_template": template}
        fake.pages["/tokenizer_info"] = fake.pages["/server_info"] = {"chat_template": template}
    return fake


def sampling_sent(fake):
    body = fake.asked[-1].body
    return {name: value for name, value in body.get("sampling_params", body).items() if name in SAMPLING}


@pytest.mark.parametrize("kind", ["vllm", "llamacpp"])
def test_only_what_was_set_is_sent_even_if_it_is_neutral(kind, folder):
    with FakeServer(kind, folder) as fake, running_gateway(entry(fake, tokenizer=folder)) as client:
        ask(client)
        assert sampling_sent(fake) == {}
        ask(client, temperature=1, top_k=-1)
        assert sampling_sent(fake) == {"temperature": 1, "top_k": 0}


@pytest.mark.parametrize(
    ("model_info", "server_info", "sent", "limit"),
    [
        ({}, {}, {"temperature": 0.6, "top_k": 20, "min_p": 0.1}, 99),
        ({"preferred_sampling_params": {"temperature": 0.2, "max_new_tokens": 7}}, {}, {"top_k": 20, "min_p": 0.1}, 7),
        ({}, {"speculative_algorithm": "EAGLE"}, {"temperature": 0.6, "top_k": 20}, 99),
        ({}, {"sampling_defaults": "openai", "max_req_input_len": 510}, {}, 500),
    ],
)
def test_sglang_is_sent_the_models_defaults_that_its_chat_route_would_add(folder, model_info, server_info, sent, limit):
    fake = FakeServer("sglang", folder)
    fake.pages = {"/model_info": model_info, "/server_info": server_info}
    with fake, running_gateway(entry(fake)) as client:
        ask(client)
    assert sampling_sent(fake) == sent
    assert fake.asked[0].max_tokens == limit


def test_vllms_defaults_are_echoed_and_are_sent_to_its_token_route(folder):
    fake = FakeServer("vllm", folder, sees=True)
    rendered = {"token_ids": [1], "sampling_params": {"temperature": 0.2, "max_tokens": 150}}
    fake.answers["/v1/chat/completions/render"] = lambda body: rendered
    picture = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": data_url()}}]}]
    with fake, running_gateway(entry(fake, image_placeholder="<think>")) as client:
        assert client.post("/v1/responses", json={"input": "Hi"}).json()["temperature"] == 0.2
        assert fake.asked[0].max_tokens == 150
        ask(client, picture, mm_processor_kwargs={"max_pixels": 9})
    assert sampling_sent(fake) == {"temperature": 0.2}
    assert fake.asked[-1].body["mm_processor_kwargs"] == {"max_pixels": 9}


def test_llama_server_keeps_its_own_limit_and_seed_but_for_other_choices(folder):
    fake = FakeServer("llamacpp", folder)
    fake.pages["/props"] = {"default_generation_settings": {"n_ctx": 4096, "params": {"seed": 7}}}
    with fake, running_gateway(entry(fake)) as client:
        ask_many(client, n=2)
        assert {asked.body.get("seed") for asked in fake.asked} == {None, 8}
        assert "n_predict" not in fake.asked[0].body
        ask(client, max_tokens=5)
        assert fake.asked[-1].body["n_predict"] == 5


@on_each_server
def test_the_template_and_switches_are_adopted_though_the_model_is_named(kind, chat_folder):
    fake = tune(FakeServer(kind, None), TUNED, enable_thinking=False, identity="Otter")
    with fake, running_gateway(entry(fake, tokenizer=chat_folder)) as client:
        ask(client)
        assert fake.last_prompt == (
            f"<|turn|>system\nYou are Otter.{END}\n<|turn|>user\nHello{END}\n<|turn|>assistant\n{NO_THOUGHT}"
        )
        ask(client, chat_template_kwargs={"enable_thinking": True})
        assert NO_THOUGHT not in fake.last_prompt


def test_a_switch_that_shows_only_in_a_history_is_found(tmp_path):
    template = TEMPLATE.replace("if message.reasoning_content", "if message.reasoning_content and not forgets")
    history = [*HELLO, {"role": "assistant", "content": "Hi", "reasoning_content": "A greeting."}, *HELLO]
    fake = tune(FakeServer("vllm", write_folder(tmp_path, template, MARKERS, END)), template, False, forgets=True)
    with fake, running_gateway(entry(fake)) as client:
        ask(client, history)
    assert "A greeting." not in fake.last_prompt


def test_the_config_wins_and_two_entries_share_one_upstream_model(chat_folder, caplog):
    with tune(FakeServer("vllm", chat_folder), enable_thinking=False) as fake:
        upstreams = [{"url": fake.url, "model": "fake"}]
        deep = {"name": "deep", "upstreams": upstreams, "chat_template_kwargs": {"enable_thinking": True}}
        with running_gateway(deep, {"name": "fast", "upstreams": upstreams}) as client:
            ask(client, model="deep")
            assert NO_THOUGHT not in fake.last_prompt
            ask(client, model="fast")
            assert fake.last_prompt.endswith(NO_THOUGHT)
    assert "prompts differ" not in caplog.text


def test_the_configs_template_wins(chat_folder):
    own = chat_folder / "chat_template.jinja"
    with (
        tune(FakeServer("vllm", chat_folder), TUNED) as fake,
        running_gateway(entry(fake, chat_template=own)) as client,
    ):
        ask(client)
    assert "Weir" not in fake.last_prompt


def test_sglangs_template_file_serves_a_model_that_has_none(tmp_path):
    folder = write_chat_folder(tmp_path / "model")
    (folder / "chat_template.jinja").unlink()
    (tmp_path / "tuned.jinja").write_text(TUNED)
    fake = FakeServer("sglang", None)
    told = {"chat_template": str(tmp_path / "tuned.jinja"), "default_chat_template_kwargs": {"identity": "Otter"}}
    fake.pages["/server_info"] = told
    with fake, running_gateway(entry(fake, tokenizer=folder)) as client:
        ask(client)
    assert "You are Otter." in fake.last_prompt


def test_prompts_that_cannot_agree_are_logged_once_and_fail_the_check(chat_folder, caplog):
    words = r"in a chat, after '<|turn|>', we write 'user\nWhat is the weather"
    with tune(FakeServer("vllm", chat_folder), TUNED, tells=False) as fake:
        with running_gateway(entry(fake)) as client:
            fake.faults = [Fault("drop")]  # so that it is examined again
            assert ask(client, tools=[WEATHER]).text == "Hi there."
        ended = subprocess.run([COMMAND, "check", "--upstream", fake.url], capture_output=True, text=True)
    assert caplog.text.count(words) == 1
    assert ended.returncode == 1
    assert "FAILED  the server's own prompts" in ended.stdout


@pytest.mark.parametrize("kind", ["vllm", "llamacpp"])
def test_a_restart_that_no_check_saw_is_noticed(kind, chat_folder):
    with tune(FakeServer(kind, chat_folder)) as fake, running_gateway(entry(fake), health_interval=0.05) as client:
        tune(fake, TUNED)
        wait_until(lambda: ask(client) and "You are Weir." in fake.last_prompt)


def test_a_reply_moves_between_servers_that_are_tuned_differently(chat_folder):
    tuned = tune(FakeServer("vllm", chat_folder), TUNED)
    with tuned, FakeServer("sglang", chat_folder) as plain, running_gateway(entry(plain, tuned)) as client:
        tuned.faults = [Fault(503)] * 9
        assert ask(client).text == "Hi there."
    assert "You are Weir." in plain.last_prompt


@pytest.mark.parametrize(
    ("kind", "root", "settings", "revision"),
    [
        ("sglang", "org/model", {}, "v2"),
        ("sglang", "org/model", {"tokenizer": "org/model"}, "v2"),
        ("sglang", "org/model", {"revision": "mine"}, "mine"),
        ("sglang", "org/model", {"tokenizer": "org/other"}, None),
        ("vllm", "/hub/models--org--model/snapshots/abc123", {"tokenizer": "org/model"}, "abc123"),
    ],
)
def test_the_servers_revision_is_loaded(monkeypatch, tmp_path, kind, root, settings, revision):
    def load(source, revision, **_):
        template = "{{ " + repr(f"at {revision}.") + " }}" + TEMPLATE
        return load_files(str(write_folder(tmp_path / str(revision), template, MARKERS, END)))

    load_files = loading.load_files
    monkeypatch.setattr(loading, "load_files", load)
    fake = FakeServer(kind, root)
    fake.pages["/server_info"] = {"revision": "v2"}
    with fake, running_gateway(entry(fake, **settings)) as client:
        ask(client)
    assert fake.last_prompt.startswith(f"at {revision}.")


def test_llama_servers_aliases_are_names_too(chat_folder):
    fake = FakeServer("llamacpp", None)
    fake.cards[0]["aliases"] = ["fake", "short"]
    with fake, running_gateway(entry(fake, tokenizer=chat_folder)) as client:
        assert ask(client, model="short").text == "Hi there."
        refusal(client, 404, model="other")


def test_an_sglang_adapter_has_both_its_names_and_its_own_embeddings(chat_folder):
    fake = FakeServer("sglang", chat_folder)
    fake.cards.append({"id": "sql", "owned_by": "sglang", "parent": "fake"})
    fake.answers["/v1/embeddings"] = lambda body: {"data": [body.get("lora_path")]}
    with fake, running_gateway(entry(fake)) as client:
        assert client.post(CHAT, json={"model": "fake:sql", "messages": HELLO}).is_success
        assert fake.asked[0].body["lora_path"] == "sql"
        assert client.post("/v1/embeddings", json={"model": "sql", "input": "a"}).json()["data"] == ["sql"]
        assert client.post("/v1/embeddings", json={"model": "fake", "input": "a"}).json()["data"] == [None]
