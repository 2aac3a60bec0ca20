from collections import Counter

import numpy as np
import pytest

from tests.support.models import T5, vocabulary_with
from tokenweir.model.files import ModelFiles
from tokenweir.model.template import ChatTemplate
from tokenweir.upstream.embedded.grammar import TokenMask, grammar_tokenizer
from tokenweir.upstream.embedded.sampler import Sampler, logprobs_of
from tokenweir.upstream.interface import Leg, OneOf
from tokenweir.upstream.sampling import Sampling

SHARES = [0.15, 0.5, 0.05, 0.3]
LOGITS = np.log(SHARES, dtype=np.float32)


def choose(count, logits=LOGITS, prompt=(2,), stop_ids=(), **sampling):
    sampler = Sampler(Leg(prompt, count, Sampling(**sampling), frozenset(stop_ids)), len(logits), grammar=None)
    return [sampler.choose(np.array(logits, np.float32), greedy=False) for _ in range(count)]


@pytest.mark.parametrize(
    ("sampling", "weights"),
    [
        ({}, SHARES),
        ({"temperature": 0.5}, np.square(SHARES)),
        ({"temperature": 1e-30}, [0, 1, 0, 0]),
        ({"top_k": 2}, [0, 5, 0, 3]),
        ({"top_k": 100}, SHARES),
        ({"top_p": 0.85}, [1.5, 5, 0, 3]),
        ({"top_p": 0}, [0, 1, 0, 0]),
        ({"top_k": 2, "top_p": 0.6}, [0, 1, 0, 0]),
        ({"min_p": 0.4}, [0, 5, 0, 3]),
        ({"logit_bias": {1: -100, 2: np.log(3)}}, [1, 0, 1, 2]),
    ],
)
def test_the_distribution(sampling, weights):
    counts = Counter(choose(1000, seed=1, **sampling))
    assert counts.keys() == set(np.flatnonzero(weights))
    assert [counts[token] / 1000 for token in range(4)] == pytest.approx(weights / np.sum(weights), abs=0.04)


@pytest.mark.parametrize(
    ("logits", "settings", "expected"),
    [
        ([3, 2.5, 0], {"presence_penalty": 1}, [0, 1, 0, 0]),
        ([3, 1.5, 0], {"frequency_penalty": 1}, [0, 0, 1, 0]),
        ([3, 2, 0], {"presence_penalty": 2, "prompt": [0]}, [0, 1, 0, 0]),
        ([3, 2, 0], {"repetition_penalty": 2, "prompt": [0]}, [1, 0, 0, 0]),
        ([-2, -3, -9], {"repetition_penalty": 2}, [0, 1, 0, 0]),
        ([3, 2, 0], {"min_tokens": 2, "stop_ids": [0, 99]}, [1, 1, 0, 0]),
    ],
)
def test_penalties_and_min_tokens(logits, settings, expected):
    assert choose(4, logits, temperature=0, **settings) == expected


def test_without_a_seed_replies_differ():
    assert choose(100) != choose(100)


@pytest.mark.parametrize(("top", "expected"), [(0, []), (2, [1, 3]), (20, [1, 3, 0, 2])])
def test_logprobs(top, expected):
    logprobs = logprobs_of(2, LOGITS + 5, top)
    assert logprobs.logprob == pytest.approx(np.log(0.05))
    assert logprobs.top == [(token, pytest.approx(LOGITS[token], abs=1e-6)) for token in expected]


def test_a_constraint_on_a_padded_sentencepiece_vocabulary():
    vocabulary, size, end = vocabulary_with(base=T5), 32128, 1
    files = ModelFiles(vocabulary, ChatTemplate("", {}), frozenset({end}))
    grammar = TokenMask(OneOf(["weather"]), grammar_tokenizer(files, size))
    sampler, ids = Sampler(Leg([0], 10, Sampling(seed=1)), size, grammar), []
    while end not in ids:
        ids.append(sampler.choose(np.arange(size, dtype=np.float32), greedy=False))
    assert vocabulary.spell(ids) == "weather</s>"
