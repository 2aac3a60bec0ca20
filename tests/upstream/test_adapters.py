"""What each adapter sends, and what it makes of answers that the fake servers do not give."""

import asyncio
import json
from functools import partial

import httpx
import pytest
import respx

from tests.support.chat_model import chat_vocabulary
from tests.support.replay import replay
from tokenweir.errors import ContextOverflowError, SetupError, UpstreamError
from tokenweir.upstream.endpoint import Endpoint
from tokenweir.upstream.interface import Batch, Leg
from tokenweir.upstream.llamacpp.adapter import LlamaCpp, fill_gap
from tokenweir.upstream.registry import list_models
from tokenweir.upstream.remote import ModelCard
from tokenweir.upstream.sampling import Sampling
from tokenweir.upstream.sglang import Sglang
from tokenweir.upstream.vllm import CompletionReader, Vllm

URL = "http://server.test/base"
LEG = Leg([1, 2], 9, Sampling(seed=-1, logit_bias={5: 2.0}), frozenset({7}))


def encode(text):
    return chat_vocabulary().tokenizer.encode(text)


def sse(*events):
    return b"".join(b"data: %b\r\n\r\n" % json.dumps(event, ensure_ascii=False).encode() for event in events)


def generate(adapter, stream, card=None):
    return replay(adapter, card or ModelCard("m", context_length=8), chat_vocabulary(), LEG, stream)


def ids_of(batches):
    return [token for batch in batches for token in batch.ids]


def test_vllm_is_sent_only_what_was_set_and_may_end_in_the_event_of_its_last_id():
    last = {"choices": [{"text": "a\u2028b", "token_ids": [3, 4], "finish_reason": "length", "logprobs": None}]}
    batches, body = generate(Vllm, b": ping\n\n" + sse(last) + b"data: [DONE]\n\n")
    assert (ids_of(batches), batches[-1].finish) == ([3, 4], "length")
    assert body == {
        **{"model": "m", "prompt": [1, 2], "max_tokens": 9, "stop_token_ids": [7], "seed": -1, "logit_bias": {"5": 2}},
        **{"return_token_ids": True, "stream": True, "stream_options": {"include_usage": True}},
    }


def test_vllms_cached_count_is_awaited_when_every_event_has_a_usage():
    last = {"choices": [{"token_ids": [3], "finish_reason": "stop"}], "usage": {"prompt_tokens": 2}}
    usage = {"choices": [], "usage": {"prompt_tokens": 2, "prompt_tokens_details": {"cached_tokens": 1}}}
    batches, _ = generate(Vllm, sse(last, usage))
    assert batches[-1].cached_tokens == 1


@pytest.mark.parametrize("token", [{"token": "token_id:4"}, {"token_id": 4}])
def test_the_logprobs_of_vllms_token_route_are_read_in_both_shapes(token):
    scored = {**token, "logprob": -1, "top_logprobs": [{**token, "logprob": -1}]}
    stream = sse({"choices": [{"token_ids": [4], "finish_reason": "stop", "logprobs": {"content": [scored]}}]})
    batches, _ = replay(Vllm, ModelCard("m"), chat_vocabulary(), Leg([1], 9, top_logprobs=1), stream)
    assert batches[0].logprobs[0].top == [(4, -1)]


def test_sglang_gets_its_own_spellings_and_an_adapters_name():
    meta = {"completion_tokens": 1, "finish_reason": {"type": "stop"}}
    _, body = generate(Sglang, sse({"output_ids": [7], "meta_info": meta}), ModelCard("sql", is_adapter=True))
    given = body["sampling_params"]
    assert body["lora_path"] == "sql"
    assert given == {"sampling_seed": -1, "max_new_tokens": 9, "logit_bias": {"5": 2}, "stop_token_ids": [7]}


def test_llamacpp_keeps_an_end_token_of_its_own_out_of_the_ids():
    (turn,) = encode("<|turn|>")
    events = [{"content": "", "tokens": [turn], "tokens_predicted": count} for count in (1, 2)]
    batches, body = generate(LlamaCpp, sse(*events, {"stop": True, "stop_type": "eos", "tokens_predicted": 2}))
    assert (ids_of(batches), batches[-1].uncounted_tokens, batches[-1].finish) == ([turn], 1, "stop")
    assert body["seed"] == 2**32 - 2
    assert body["logit_bias"] == [[5, 2]]


@pytest.mark.parametrize("text", ["🦜", "龘", "👩", "수"])
def test_the_ids_that_llamacpp_drops_are_recovered(text):
    *dropped, reported = encode(text)
    assert dropped
    assert fill_gap(chat_vocabulary(), text, [reported], len(dropped)) == encode(text)


def test_a_gap_that_the_server_garbled_keeps_its_text():
    assert chat_vocabulary().spell(fill_gap(chat_vocabulary(), "\ufffd?", encode("?"), 1)) == "\ufffd?"


@pytest.mark.parametrize(
    ("adapter", "stream", "error"),
    [
        (Vllm, sse({"choices": [{"token_ids": [], "finish_reason": "abort"}]}), UpstreamError),
        (Vllm, sse({"choices": [{"text": "no ids"}]}), UpstreamError),
        (Vllm, sse({"choices": [{"text": "no ids", "finish_reason": "stop"}]}), UpstreamError),
        (Vllm, sse({"choices": [{"text": "no ids", "token_ids": [], "finish_reason": "stop"}]}), UpstreamError),
        (Sglang, sse({"text": "no ids", "meta_info": {"finish_reason": {"type": "stop"}}}), UpstreamError),
        (LlamaCpp, sse({"content": "no ids", "stop": False}, {"content": "", "stop": True}), UpstreamError),
        (LlamaCpp, sse({"content": "no ids", "stop": True}), UpstreamError),
        (Vllm, b"<html>a proxy's page</html>\n", UpstreamError),
        (Sglang, sse({"error": {"message": "over the maximum context length", "code": 400}}), ContextOverflowError),
        (Sglang, sse({"output_ids": [], "meta_info": {"finish_reason": {"type": "abort"}}}), UpstreamError),
        (Sglang, sse({"output_ids": [1], "meta_info": {"completion_tokens": 2}}), UpstreamError),
        (LlamaCpp, sse({"error": {"code": 500, "message": "Failed to parse input"}}), UpstreamError),
    ],
)
def test_a_failure_inside_a_200_is_an_error(adapter, stream, error):
    with pytest.raises(error):
        generate(adapter, stream)


@pytest.mark.parametrize(
    ("answer", "advice"),
    [
        (partial(httpx.Response, 404), "check the upstream's URL"),
        (partial(httpx.Response, 200, text="<html>"), "check the upstream's URL"),
        (partial(httpx.Response, 401), "api_key"),
        (partial(httpx.Response, 200, json={"data": [{"id": "m", "owned_by": "me"}]}), "set its `kind`"),
        (partial(httpx.Response, 200, json={"data": [{"id": "m", "owned_by": "library"}]}), "is Ollama.*llama-server"),
    ],
)
def test_a_server_that_cannot_be_used_gets_advice(answer, advice):
    async def run():
        async with httpx.AsyncHTTPTransport() as transport:
            await list_models(Endpoint(transport, URL), "auto")

    with respx.mock, pytest.raises(SetupError, match=advice):
        respx.get(f"{URL}/v1/models").mock(answer())
        asyncio.run(run())


@pytest.mark.parametrize("separators", [(",", ":"), (", ", ": ")])
@pytest.mark.parametrize("order", [("text", "output_ids", "meta_info"), ("output_ids", "text", "meta_info")])
def test_a_long_cumulative_event_is_read_from_its_end(order, separators):
    def event(count):
        parts = {"text": '"meta_info":[1]' * count, "output_ids": list(range(count))}
        parts["meta_info"] = {"completion_tokens": count}
        return json.dumps({key: parts[key] for key in order}, separators=separators).encode()

    batch = Batch([])
    Sglang.reader(None, None).read([event(500), event(502)], batch)
    assert batch.ids == list(range(502))


PLAIN_END = '"finish_reason":null,"stop_reason":null,"token_ids":[5]}]}'


def vllm_event(**choice):
    choice = {"text": "a", "finish_reason": None, "stop_reason": None, "token_ids": [7]} | choice
    return json.dumps({"id": "cmpl-1", "choices": [choice]}, separators=(",", ":")).encode() + b"\n"


@pytest.mark.parametrize(
    ("event", "token"),
    [
        (vllm_event(token_ids=[151_644]), 151_644),
        (vllm_event(text=PLAIN_END), 7),
        (vllm_event(text=PLAIN_END, finish_reason="length"), None),
        (vllm_event(token_ids=[7, 8]), None),
        (vllm_event(token_ids=[]), None),
        (vllm_event(token_ids=[279])[:-6] + b"\n", None),
        (vllm_event()[:-2] + b',"error":"it broke"}\n', None),
        (json.dumps({"error": PLAIN_END}).encode() + b"\n", None),
    ],
    ids=range(8),
)
def test_a_vllm_event_is_plain_only_if_it_ends_like_the_one_before(event, token):
    reader = CompletionReader(None)
    assert reader.read_lone(event) is None
    reader.read([vllm_event()], Batch([]))
    assert reader.read_lone(event) == token
