"""What may stand between the gateway and a model: a router, a proxy, or several ranks behind one URL."""

import subprocess

import pytest

from tests.support.chat import ask, refusal
from tests.support.chat_model import HELLO, WEATHER, call
from tests.support.fake_server import FakeServer, Fault
from tests.support.gateway import COMMAND, entry, running_gateway, wait_until
from tests.upstream.test_tuning import NO_THOUGHT, tune

TOO_LONG = (
    "Requested token count exceeds the model's maximum context length. This model's maximum context length is 1000 "
    "tokens on this server. You requested a total of 5000 tokens: 40 tokens from the input messages and 4960 tokens "
    "for the completion."
)
RANKS = b"".join(b'vllm:num_requests_running{engine="%d",model_name="fake"} 0.0\n' % rank for rank in range(4))
NOT_LOADED = Fault(400, message="model is not loaded")


def saying(text):
    return [{"role": "user", "content": text}]


def state(client, fake):
    return client.replicas()[fake.url]["health"]


def test_sglangs_router_is_recognised_and_what_it_hides_is_found_out(chat_folder):
    fake = tune(FakeServer("sglang", None), tells=False, enable_thinking=False)
    tokenize = fake.answers.pop("/tokenize")
    fake.answers["/v1/chat/completions"] = lambda body: {"usage": {"prompt_tokens": len(tokenize(body)["tokens"])}}
    fake.answers["/generate"] = lambda body: not body.get("stream") and {"error": {"message": TOO_LONG}}
    fake.cards = [{"id": "fake", "owned_by": "local", "root": None, "max_model_len": None}]
    fake.pages = {"/model_info": None, "/ready": None, "/get_model_info": {"tokenizer_path": str(chat_folder)}}
    fake.statuses["/tokenize"] = 404
    with fake, running_gateway(entry(fake)) as client:
        ask(client, seed=-2)
        assert refusal(client, logit_bias={"5": 1})["param"] == "logit_bias"
        assert client.post("/v1/embeddings", json={"input": "a", "priority": 1}).json()["error"]["param"] == "priority"
    (asked,) = fake.asked
    assert fake.last_prompt.endswith(NO_THOUGHT)
    assert asked.max_tokens == 1000 - len(asked.prompt)
    assert asked.body["sampling_params"]["sampling_seed"] >= 0


@pytest.mark.parametrize("kind", ["sglang"])
@pytest.mark.parametrize(("words", "limit"), [(TOO_LONG, 959), ("it exceeds the maximum context length", 3830)])
def test_a_limit_that_sglang_refuses_is_lowered_for_that_request_alone(fake, client, words, limit):
    fake.faults = [Fault(400, message=words)]
    assert ask(client).text == "Hi there."
    ask(client)
    assert [asked.max_tokens for asked in fake.asked] == [4086, limit, 4086]


@pytest.mark.parametrize("kind", ["sglang"])
def test_a_default_min_p_that_is_refused_is_left_out_and_a_clients_is_not(fake, client):
    fake.faults = [Fault(400, message="min_p is not supported with EAGLE speculative decoding")] * 2
    refusal(client, min_p=0.1)
    ask(client)
    assert fake.asked[-1].body["sampling_params"]["min_p"] == 0


@pytest.mark.parametrize("header", ["x-session-id", "x-smg-routing-key", "x-dynamo-session-id"])
def test_routers_get_one_key_for_each_conversation(fake, client, header):
    ask(client)
    ask(client, [*HELLO, {"role": "assistant", "content": "Hi"}, *saying("More")])
    ask(client, saying("Another"))
    first, second, other = (asked.headers[header] for asked in fake.asked)
    assert first == second != other


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_a_conversation_and_its_legs_stay_on_one_rank(kind, chat_folder):
    def rank(asked):
        return int(asked.headers.get("x-data-parallel-rank") or asked.body["routed_dp_rank"])

    fake = FakeServer(kind, chat_folder)
    fake.pages = {"/metrics": RANKS, "/server_info": {"dp_size": 4}}
    with fake, running_gateway(entry(fake)) as client:
        for number in range(20):
            ask(client, saying(f"Question {number}"))
        assert {rank(asked) for asked in fake.asked} == {0, 1, 2, 3}
        fake.asked.clear()
        fake.says(call("get_weather", city="Oslo"))
        ask(client, tools=[WEATHER], tool_choice="required")
        ask(client, [*HELLO, {"role": "assistant", "content": "Hi"}, *saying("More")])
    assert len(fake.asked) > 2
    assert len({rank(asked) for asked in fake.asked}) == 1


def test_vllms_router_picks_the_rank_and_a_field_that_it_drops_is_refused(chat_folder):
    fake = FakeServer("vllm", chat_folder)
    fake.pages = {"/metrics": RANKS, "/list_workers": {"urls": ["a"]}}
    with fake, running_gateway(entry(fake)) as client:
        ask(client)
        error = client.post("/v1/embeddings", json={"input": "a", "cache_salt": "s"}).json()["error"]
    assert "x-data-parallel-rank" not in fake.asked[0].headers
    assert error["param"] == "cache_salt"


def test_a_prefill_worker_is_refused_at_the_start(chat_folder):
    fake = FakeServer("sglang", chat_folder)
    fake.pages["/model_info"] = {"disaggregation_mode": "prefill"}
    with fake:
        ended = subprocess.run(
            [COMMAND, "serve", "--upstream", fake.url, "--port", "0"], capture_output=True, timeout=60
        )
    assert b"is a prefill worker, which cannot answer alone: give its router's URL" in ended.stderr + ended.stdout


def test_a_proxy_may_want_headers_and_forbid_routes(chat_folder, caplog):
    caplog.set_level("INFO")
    fake = FakeServer("vllm", chat_folder)
    fake.api_key = "secret"
    fake.statuses = {"/tokenize": 403, "/health": 403, "/metrics": 401}
    upstream = {"url": fake.url, "headers": {"Authorization": "Bearer secret", "X-Session-ID": "mine"}}
    with fake, running_gateway({"upstreams": [upstream]}) as client:
        ask(client)
    assert fake.asked[0].headers.get_all("x-session-id") == ["mine"]
    assert "the tokenizer is unchecked" in caplog.text


def test_only_a_400_says_that_vllm_cannot_see(chat_folder):
    def modalities():
        return client.get("/v1/models").json()["data"][0]["input_modalities"]

    fake = FakeServer("vllm", chat_folder)
    fake.statuses["/tokenize"] = 404
    with fake, running_gateway(entry(fake, image_placeholder="<think>"), health_interval=0.02) as client:
        assert "image" in modalities()
        fake.statuses.clear()
        wait_until(lambda: "image" not in modalities())


@pytest.mark.parametrize("fault", [Fault(503), Fault("stall")])
def test_a_paused_vllm_is_left_out_until_it_generates_again(chat_folder, fault):
    paused, other = FakeServer("vllm", chat_folder), FakeServer("vllm", chat_folder)
    with paused, other, running_gateway(entry(paused, other), health_interval=0.1) as client:
        paused.faults = [fault]
        paused.statuses["/health_generate"] = 503
        for number in range(20):
            assert ask(client, saying(f"Question {number}")).text == "Hi there."
        wait_until(lambda: state(client, paused) == "unhealthy")
        assert fault.kind == 503 or paused.asked[0].was_abandoned.wait(5)
        paused.statuses.clear()
        wait_until(lambda: state(client, paused) == "healthy")


def test_a_refused_dimensions_is_named(fake, client):
    words = "Model 'fake' does not support Matryoshka embeddings; dimensions must be unset"
    fake.answers["/v1/embeddings"] = lambda body: Fault(400, message=words)
    error = client.post("/v1/embeddings", json={"input": "a", "dimensions": 8}).json()["error"]
    assert error["param"] == "dimensions"
    assert "cannot embed" not in error["message"]


def llama_router(folder, loaded, is_busy=True):
    """One with room for a single model, of `fake` and `other`."""
    fake = FakeServer("llamacpp", folder)
    values = {"fake": "unloaded", "other": "unloaded", loaded: "loaded"}
    fake.cards = [fake.cards[0] | {"id": name, "status": {"value": value}} for name, value in values.items()]
    fake.pages["/props"] = {"default_generation_settings": {"n_ctx": 4096}, "max_instances": 1}
    fake.pages["/slots"] = [{"is_processing": is_busy}]
    return fake


def was_made_to_load(router):
    return "/props?model=fake" in router.visits or "/completion" in router.visits


def test_a_failover_makes_no_llama_router_unload_a_model(chat_folder):
    first, full = llama_router(chat_folder, "fake"), llama_router(chat_folder, "other", is_busy=False)
    with first, full, running_gateway(entry(first, full, name="fake")) as client:

        def die(asked):
            first.is_healthy = False
            return Fault("cut", 1)

        first.fault_for = die
        client.post("/v1/chat/completions", json={"messages": HELLO})
        assert len(first.asked) == 1
    assert not was_made_to_load(full)


def test_while_a_llama_router_is_down_its_requests_displace_only_idle_models(chat_folder):
    first, full = llama_router(chat_folder, "fake"), llama_router(chat_folder, "other")
    with first, full, running_gateway(entry(first, full, name="fake"), health_interval=0.05) as client:
        first.is_healthy = False
        wait_until(lambda: state(client, first) == "down")
        refusal(client, 503)
        assert not was_made_to_load(full)
        full.pages["/slots"] = [{"is_processing": False}]
        assert ask(client).text == "Hi there."


def test_a_request_makes_a_lone_llama_router_swap_as_it_would_directly(chat_folder):
    with llama_router(chat_folder, "other") as full, running_gateway(entry(full)) as client:
        assert not was_made_to_load(full)
        assert ask(client, model="fake").text == "Hi there."


def test_a_llama_router_that_refuses_once_is_passed_over_and_then_used_again(chat_folder):
    one, other = llama_router(chat_folder, "fake"), llama_router(chat_folder, "fake")
    with one, other, running_gateway(entry(one, other, name="fake")) as client:
        one.faults = [NOT_LOADED]
        for number in range(20):
            assert ask(client, saying(f"Question {number}")).text == "Hi there."
        wait_until(lambda: state(client, one) == "healthy")
    assert other.visits.count("/completion?autoload=false") == 1
