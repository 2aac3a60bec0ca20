"""The engine on a real model."""

import asyncio
from contextlib import aclosing

import pytest
from msgspec.structs import replace

from tests.support.models import SMALL_MODEL
from tests.support.replay import batches_of
from tokenweir.errors import ContextOverflowError, RequestError
from tokenweir.model.folder import load_files
from tokenweir.upstream.embedded import load_engine
from tokenweir.upstream.embedded.engine import PROMPT_CHUNK
from tokenweir.upstream.embedded.llama import Llama
from tokenweir.upstream.interface import Batch, JsonSchema, Leg, OneOf
from tokenweir.upstream.sampling import Sampling

GREEDY = Sampling(temperature=0)
ANSWER = "The capital of France is Paris.<|im_end|>"


@pytest.fixture(scope="module")
def files():
    return load_files(SMALL_MODEL)


@pytest.fixture(scope="module")
def engine(files):
    return load_engine(SMALL_MODEL, files)


@pytest.fixture(scope="module")
def question(files):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = files.vocabulary.tokenizer.encode(files.template.render(messages=messages, add_generation_prompt=True))
    return Leg(prompt, 24, GREEDY, files.end_ids)


@pytest.fixture
def run(engine, question):
    """The batches of the question's leg, with some of its fields changed."""

    async def collect(leg):
        return [batch async for batch in batches_of(engine, leg)]

    return lambda **changes: asyncio.run(collect(replace(question, **changes)))


@pytest.fixture
def reads(monkeypatch):
    """How many ids the network read at each step."""
    lengths, read = [], Llama.read
    monkeypatch.setattr(Llama, "read", lambda self, ids, cache: lengths.append(len(ids)) or read(self, ids, cache))
    return lengths


def ids_of(batches):
    return [token for batch in batches for token in batch.ids]


def test_a_reply_ends_with_its_stop_id(run, files):
    batches = run()
    assert files.vocabulary.spell(ids_of(batches)) == ANSWER
    assert [batch.finish for batch in batches] == [None] * 7 + ["stop"]
    assert batches[0].logprobs is None


def test_limits(run, engine, question, monkeypatch):
    assert [batch.finish for batch in run(max_tokens=2)] == [None, "length"]
    assert run(max_tokens=0) == [Batch([], finish="length")]
    monkeypatch.setattr(engine, "context_length", len(question.prompt) + 1)
    assert [batch.finish for batch in run()] == ["length"]


def test_only_the_legs_stop_ids_end_it(run, files):
    assert files.vocabulary.spell(ids_of(run(stop_ids=files.vocabulary.ids_named(" of")))) == "The capital of"
    batches = run(stop_ids=frozenset(), sampling=GREEDY.replaced(ignore_eos=True), max_tokens=9)
    assert files.vocabulary.spell(ids_of(batches)) == ANSWER + "\n"


def test_logprobs_are_those_of_transformers(run):
    (batch,) = run(max_tokens=1, top_logprobs=2, sampling=Sampling(temperature=0, logit_bias={504: -100}))
    (logprobs,) = batch.logprobs
    assert logprobs.top == [(504, pytest.approx(-0.1849, abs=1e-3)), (38634, pytest.approx(-3.1831, abs=1e-3))]
    assert (batch.ids[0], logprobs.logprob) == logprobs.top[1]


def test_a_seeded_reply_is_the_same_in_one_leg_or_two(run, question):
    seeded = Sampling(temperature=2, top_k=50, seed=-7)
    whole = ids_of(run(sampling=seeded, max_tokens=6))
    second_leg = run(sampling=seeded, max_tokens=3, prompt=[*question.prompt, *whole[:3]])
    assert ids_of(second_leg) == whole[3:]
    assert second_leg[-1].cached_tokens == len(question.prompt) + 2
    assert ids_of(run(sampling=seeded.replaced(seed=8), max_tokens=6)) != whole


def test_greedy_is_asked_only_when_a_token_is_pulled(engine, question, files):
    received, seen_when_asked = [], []

    def greedy():
        seen_when_asked.append(len(received))
        return True

    async def pull_slowly():
        async for batch in batches_of(engine, Leg(question.prompt, 3, Sampling(temperature=100), greedy=greedy)):
            await asyncio.sleep(0.01)
            received.extend(batch.ids)

    asyncio.run(pull_slowly())
    assert (files.vocabulary.spell(received), seen_when_asked) == ("The capital of", [0, 1, 2])


def test_concurrent_legs_take_turns(engine, question, files):
    turns = []

    async def follow(name):
        async for batch in batches_of(engine, replace(question, max_tokens=3)):
            turns.append(name + files.vocabulary.spell(batch.ids))

    async def both():
        await asyncio.gather(follow("a:"), follow("b:"))

    asyncio.run(both())
    assert turns == ["a:The", "b:The", "a: capital", "b: capital", "a: of", "b: of"]


def test_a_prompt_is_found_only_under_its_own_salt(run):
    def cached_tokens(salt):
        return run(prompt=[200, 201, 202], max_tokens=1, sampling=GREEDY.replaced(cache_salt=salt))[0].cached_tokens

    cached_tokens("ann")
    assert cached_tokens("bob") == 0
    assert cached_tokens("ann") == 2


def test_a_leg_that_is_closed_early_leaves_its_cache(engine, run):
    prompt = [100, 101, 102]

    async def take_one():
        async with aclosing(batches_of(engine, Leg(prompt, 100, GREEDY))) as batches:
            return await anext(batches)

    assert asyncio.run(take_one()).cached_tokens == 0
    assert run(prompt=[*prompt, 5, 6], max_tokens=1)[0].cached_tokens == 3


def test_a_long_prompt_is_read_in_chunks_and_can_be_cancelled(engine, run, reads):
    prompt = list(range(1000, 6000))

    async def cancel_during_the_first_chunk():
        pull = asyncio.ensure_future(anext(batches_of(engine, Leg(prompt, 1))))
        while not reads:
            await asyncio.sleep(0.001)
        pull.cancel()

    asyncio.run(cancel_during_the_first_chunk())
    assert run(prompt=prompt[: PROMPT_CHUNK + 2], max_tokens=1)[0].cached_tokens == PROMPT_CHUNK
    assert reads == [PROMPT_CHUNK, 2]


def test_json_has_no_spare_whitespace_and_ends_with_an_end_id(run, files):
    properties = {"city": {"enum": ["Rome", "Paris"]}, "<|im_end|>": {"type": "boolean"}}
    schema = {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
    batches = run(constraint=JsonSchema(schema))
    text = files.vocabulary.spell(ids_of(batches[:-1]))
    assert text in ('{"city": "Paris", "<|im_end|>": true}', '{"city": "Paris", "<|im_end|>": false}')
    assert 2 not in ids_of(batches[:-1])
    assert (batches[-1].ids, batches[-1].finish) == ([2], "stop")


@pytest.mark.parametrize("choice", ["Paris", 'a "🦜"\n\\'])
def test_a_complete_choice_ends_the_leg_whatever_else_is_set(run, files, choice):
    unending = Sampling(temperature=0, min_tokens=20, ignore_eos=True)
    for stop_ids in (frozenset(), files.end_ids):
        batches = run(constraint=OneOf([choice]), sampling=unending, stop_ids=stop_ids)
        assert (files.vocabulary.spell(ids_of(batches)), batches[-1].finish) == (choice + "<|im_end|>", "stop")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"constraint": JsonSchema({"type": "colour"})}, "the schema cannot be enforced: .*colour"),
        ({"constraint": JsonSchema({"$ref": "#/$defs/missing"})}, "the schema cannot be enforced"),
        ({"prompt": []}, "the prompt is empty"),
        ({"prompt": [1, 49152]}, "prompt has the token id 49152"),
        ({"sampling": Sampling(logit_bias={-1: 5})}, "logit_bias has the token id -1"),
    ],
)
def test_a_bad_leg_is_refused_before_any_work(run, reads, changes, message):
    with pytest.raises(RequestError, match=message) as caught:
        run(**changes)
    assert (caught.value.status, reads) == (400, [])


def test_a_prompt_that_fills_the_context(run):
    with pytest.raises(ContextOverflowError, match="8192"):
        run(prompt=[1] * 8192)


@pytest.mark.parametrize(("extra", "is_closed"), [({}, True), ({"additionalProperties": True}, False)])
def test_an_object_that_lists_its_keys_gets_no_others_unless_it_says_so(run, files, extra, is_closed):
    inner = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"], **extra}
    wants_more = Sampling(temperature=0, logit_bias={files.vocabulary.tokenizer.encode(",")[0]: 100})
    batches = run(constraint=JsonSchema({"type": "array", "items": inner, "minItems": 1}), sampling=wants_more)
    assert files.vocabulary.spell(ids_of(batches)).startswith('[{"a": 1}' if is_closed else '[{"a": 1,')
