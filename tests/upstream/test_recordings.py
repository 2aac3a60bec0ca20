"""What real servers sent, replayed through each adapter. `docs/servers.md` gives their versions.

To record again, start a server with one of the two models, and a context of at most 8,192 tokens:

    python -m tests.upstream.test_recordings URL MODEL
"""

import asyncio
import sys
from functools import cache
from pathlib import Path

import httpx
import msgspec
import pytest
from msgspec.structs import replace

from tests.support.images import data_url
from tests.support.replay import replay
from tokenweir.codec import Codec
from tokenweir.errors import ContextOverflowError
from tokenweir.model.folder import load_files
from tokenweir.model.images import Vision, read_image
from tokenweir.prompt.conversation import Conversation, Message
from tokenweir.upstream.endpoint import Endpoint
from tokenweir.upstream.interface import Batch, Leg, OneOf
from tokenweir.upstream.registry import KINDS, list_models
from tokenweir.upstream.remote import ModelCard
from tokenweir.upstream.sampling import Sampling
from tokenweir.upstream.transport import Transport

FOLDER = Path(__file__).with_name("recordings")
TEXT_MODEL, IMAGE_MODEL = "ibm-granite/granite-4.0-350m", "HuggingFaceTB/SmolVLM-256M-Instruct"
EMOJI = "a🦜🎉 你好!"
pytestmark = pytest.mark.parametrize("kind", ["vllm", "sglang", "llamacpp"])


@cache
def codec_of(model):
    return Codec(load_files(model))


def legs_for(model):
    codec = codec_of(model)

    def asking(*parts):
        message = Message("user", parts[-1], parts=parts)
        prompt = codec.render(Conversation([message]), None, Vision(None, 1))
        return Leg(prompt.ids, 24, Sampling(temperature=0), codec.end_ids, images=prompt.images)

    if model == IMAGE_MODEL:
        return {"image": asking(read_image(data_url(), "", True), "What colour is this? Answer in one word.")}
    capital = asking("What is the capital of France?")
    return {
        "text": capital,
        "emoji": replace(capital, constraint=OneOf([EMOJI])),
        "logprobs": replace(capital, max_tokens=3, top_logprobs=2),
        "overflow": replace(capital, prompt=[1000] * 9000),
    }


def replayed(kind, name, model=TEXT_MODEL):
    """The text, and all the batches as one."""
    status, _, stream = (FOLDER / f"{kind}-{name}.txt").read_bytes().partition(b"\n")
    vocabulary = codec_of(model).vocabulary
    (whole, *rest), _ = replay(KINDS[kind], ModelCard("m"), vocabulary, legs_for(model)[name], stream, int(status))
    for batch in rest:
        whole.ids += batch.ids
        whole.logprobs = (whole.logprobs or []) + (batch.logprobs or [])
        for field in ("finish", "cached_tokens", "prompt_tokens"):
            setattr(whole, field, getattr(batch, field) or getattr(whole, field))
    return vocabulary.spell(whole.ids), whole


def test_text_ends_with_its_end_token(kind):
    text, batch = replayed(kind, "text")
    assert (text, batch.finish) == ("The capital of France is Paris.<|end_of_text|>", "stop")


@pytest.mark.parametrize("name", ["text", "emoji"])
def test_ids_that_are_read_alone_are_the_same(kind, name):
    _, _, stream = (FOLDER / f"{kind}-{name}.txt").read_bytes().partition(b"\n")
    events = [line[6:] for line in stream.splitlines() if line.startswith(b"data: {")]
    adapter = KINDS[kind](None, ModelCard("m"), codec_of(TEXT_MODEL).files)
    reader = adapter.reader(legs_for(TEXT_MODEL)[name])
    batch = Batch([])
    read_alone = []
    for event in events:
        token = reader.read_lone(event)
        if token is None:
            reader.read([event], batch)
        else:
            read_alone.append(token)
            batch.ids.append(token)
    reader.end(batch)
    _, whole = replayed(kind, name)
    assert read_alone
    assert batch.ids == whole.ids
    assert batch.finish == whole.finish


def test_emoji_come_whole(kind):
    assert replayed(kind, "emoji")[0].removesuffix("<|end_of_text|>") == EMOJI


def test_each_id_has_its_logprobs_up_to_the_limit(kind):
    text, batch = replayed(kind, "logprobs")
    assert (text, batch.finish) == ("The capital of", "length")
    assert [scores.top[0] for scores in batch.logprobs] == [
        (token, scores.logprob) for token, scores in zip(batch.ids, batch.logprobs, strict=True)
    ]
    assert all(-1 < scores.logprob <= 0 for scores in batch.logprobs)


def test_an_overflow_is_known_for_one(kind):
    with pytest.raises(ContextOverflowError):
        replayed(kind, "overflow")


def test_an_image_is_seen_and_counted(kind):
    text, batch = replayed(kind, "image", IMAGE_MODEL)
    assert "red" in text.lower()
    assert batch.prompt_tokens > 64


async def record(url, model):
    async with Transport() as transport, httpx.AsyncClient(base_url=url, timeout=600, trust_env=False) as client:
        endpoint = Endpoint(transport, url)
        listing = await list_models(endpoint, "auto")
        card = await listing.kind.describe(endpoint, listing.cards[0])
        upstream = listing.kind(endpoint, card, codec_of(model).files)
        for name, leg in legs_for(model).items():
            headers = {"content-type": "application/json", "connection": "close"}
            response = await client.post(
                upstream.route_for(leg), content=msgspec.json.encode(upstream.body(leg)), headers=headers
            )
            (FOLDER / f"{upstream.kind}-{name}.txt").write_bytes(b"%d\n%b" % (response.status_code, response.content))


if __name__ == "__main__":
    asyncio.run(record(*sys.argv[1:]))
