"""`logit_bias` in llama.cpp's form."""

import pytest

from tests.support.chat import ask, refusal
from tests.support.chat_model import HELLO


def test_pairs_of_ids_texts_and_bans_become_a_mapping(fake, client):
    (word,) = fake.encode(" the")
    ask(client, HELLO, logit_bias=[[13, 1.5], [14, False], [" the", -2], [13, 1], [15, 1000]])
    assert fake.asked[0].body["logit_bias"] == {"13": 2.5, "14": -100, str(word): -2, "15": 100}


@pytest.mark.parametrize("pairs", [[[13]], [13, 1], [[13, "much"]], [[-1, 1]], [[2**30, 1]]])
def test_a_bad_pair_is_refused_by_name(client, pairs):
    assert refusal(client, messages=HELLO, logit_bias=pairs)["param"].startswith("logit_bias")
