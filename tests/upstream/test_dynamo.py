"""Dynamo's front end. The events have the shape of those that its version 1.6.1 sent."""

import pytest

from tests.support.chat_model import chat_vocabulary
from tests.support.replay import replay
from tests.upstream.test_adapters import ids_of, sse
from tokenweir.errors import UpstreamError
from tokenweir.upstream.dynamo import Dynamo
from tokenweir.upstream.interface import Leg, OneOf
from tokenweir.upstream.remote import ModelCard
from tokenweir.upstream.sampling import Sampling

LEG = Leg([1, 2], 9, Sampling(top_k=3, cache_salt="s"), frozenset(range(40)), OneOf(["a"]), top_logprobs=1)


def generate(*events):
    return replay(Dynamo, ModelCard("m"), chat_vocabulary(), LEG, sse(*events) + b"data: [DONE]\n\n")


def test_ids_come_in_its_extension_and_fields_go_under_its_names():
    logprobs = {"token_logprobs": [-0.5], "top_logprobs": [{"token_id:9": -0.5}]}
    batches, body = generate(
        {"choices": [{"text": "a", "logprobs": logprobs}], "usage": None, "nvext": {"completion_token_ids": [9]}},
        {"choices": [{"text": "", "finish_reason": "stop"}], "usage": None, "nvext": {"completion_token_ids": [7]}},
        {"choices": [], "usage": {"prompt_tokens": 2}},
    )
    assert ids_of(batches) == [9, 7]
    assert batches[0].logprobs[0].top == [(9, -0.5)]
    assert batches[-1].finish == "stop"
    assert body["nvext"] == {"extra_fields": ["completion_token_ids"], "cache_salt": "s"}
    assert body["guided_choice"] == ["a"]
    assert body["top_k"] == 3
    assert len(body["stop_token_ids"]) == 32


def test_a_version_that_streams_no_ids_is_an_error():
    with pytest.raises(UpstreamError, match="without token ids"):
        generate({"choices": [{"text": "a", "finish_reason": "stop"}]})
