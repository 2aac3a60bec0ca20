"""From logits to one token."""

import numpy as np
from numpy.typing import NDArray

from tokenweir.errors import RequestError
from tokenweir.upstream.embedded.grammar import TokenMask
from tokenweir.upstream.embedded.llama import Floats
from tokenweir.upstream.interface import Leg, TokenLogprobs
from tokenweir.upstream.sampling import Sampling

Scores = NDArray[np.float64]
GREEDY_BELOW = 1e-5  # a lower temperature would only overflow


class Sampler:
    """Chooses the tokens of one leg. As on vLLM, only the repetition penalty counts the prompt's tokens too."""

    def __init__(self, leg: Leg, vocabulary_size: int, grammar: TokenMask | None) -> None:
        self._leg = leg
        self._grammar = grammar
        self._chosen = 0
        self._counts = np.zeros(vocabulary_size)
        self._seen = np.zeros(vocabulary_size, bool)
        self._seen[list(leg.prompt)] = True
        self._stop_ids = [token for token in leg.stop_ids if 0 <= token < vocabulary_size]

    def choose(self, logits: Floats, greedy: bool) -> int:
        sampling = self._leg.sampling
        scores = np.where(self._allowed(), self._adjust(logits), -np.inf)
        if scores.max() == -np.inf:
            raise RequestError("logit_bias rules out every token that could come next", param="logit_bias")
        greedy = greedy or sampling["temperature"] < GREEDY_BELOW
        if greedy:
            token = int(scores.argmax())
        else:
            token = _draw(scores, sampling, self._dice())
        self._chosen += 1
        self._counts[token] += 1
        self._seen[token] = True
        if self._grammar:
            self._grammar.advance(token)
        return token

    def _adjust(self, logits: Floats) -> Scores:
        sampling, scores = self._leg.sampling, logits.astype(np.float64)
        scores[list(sampling["logit_bias"])] += list(sampling["logit_bias"].values())
        seen = scores[self._seen]
        penalty = sampling["repetition_penalty"]
        scores[self._seen] = np.where(seen > 0, seen / penalty, seen * penalty)
        scores -= sampling["frequency_penalty"] * self._counts + sampling["presence_penalty"] * (self._counts > 0)
        return scores

    def _allowed(self) -> NDArray[np.bool_]:
        allowed = np.ones_like(self._seen)
        if self._grammar:
            allowed = self._grammar.allowed()
        if self._chosen >= self._leg.sampling["min_tokens"]:
            return allowed
        going_on = allowed.copy()
        going_on[self._stop_ids] = False
        if going_on.any():
            return going_on
        return allowed  # a complete constraint ends the leg, however short

    def _dice(self) -> np.random.Generator:
        """Seeded by position, so that a reply is the same however it is cut into legs."""
        seed = self._leg.sampling["seed"]
        if seed is None:
            return np.random.default_rng()
        return np.random.default_rng([seed % 2**64, len(self._leg.prompt) + self._chosen])


def _draw(scores: Scores, sampling: Sampling, dice: np.random.Generator) -> int:
    weights = np.exp((scores - scores.max()) / sampling["temperature"])  # the likeliest token weighs 1
    tokens = np.flatnonzero(weights >= sampling["min_p"])
    if sampling["top_k"] > 0 or sampling["top_p"] < 1:
        tokens = tokens[_largest(weights[tokens], max(sampling["top_k"], 0) or len(tokens))]
        running_total = np.cumsum(weights[tokens])
        tokens = tokens[: np.searchsorted(running_total, sampling["top_p"] * running_total[-1]) + 1]
    return int(dice.choice(tokens, p=weights[tokens] / weights[tokens].sum()))


def logprobs_of(token: int, logits: Floats, top: int) -> TokenLogprobs:
    """The model's own values, from before any setting or constraint."""
    shifted = logits.astype(np.float64) - logits.max()
    logprobs = shifted - np.log(np.exp(shifted).sum())
    likeliest = [(int(other), float(logprobs[other])) for other in _largest(logprobs, top)]
    return TokenLogprobs(float(logprobs[token]), likeliest)


def _largest(values: Scores, count: int) -> NDArray[np.intp]:
    """The indices of the `count` largest values, largest first."""
    indices = np.argpartition(-values, min(count, len(values) - 1))[:count]
    return indices[np.argsort(-values[indices])]
