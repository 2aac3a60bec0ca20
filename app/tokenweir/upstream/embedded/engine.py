"""Serve legs from a network in this process."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import takewhile
from typing import TypeVar

from llguidance import LLTokenizer
from msgspec.structs import replace

from tokenweir.errors import ContextOverflowError, RequestError
from tokenweir.model.files import ModelFiles
from tokenweir.model.images import Vision
from tokenweir.upstream.embedded.grammar import TokenMask, grammar_tokenizer
from tokenweir.upstream.embedded.llama import KVCache, Llama
from tokenweir.upstream.embedded.sampler import Sampler, logprobs_of
from tokenweir.upstream.interface import Batch, Leg, LegRequest, ShortWay, TokenLogprobs
from tokenweir.upstream.sampling import Sampling

Result = TypeVar("Result")

PROMPT_CHUNK = 128  # tokens in one step: bounds its memory, and how long other requests and a cancellation wait
KEPT_CACHES = 2


class Engine:
    """The embedded upstream. One thread does all the work, a step at a time, so concurrent legs take turns."""

    kind = "embedded"
    features: frozenset[str] = frozenset()
    constraint_advice = "This is a fault in tokenweir's embedded engine"
    vision = Vision()
    dropped_fields: frozenset[str] = frozenset()
    ranks = 1

    def __init__(self, network: Llama, files: ModelFiles) -> None:
        self.context_length = network.context_length
        self.sampling_defaults = files.sampling_defaults
        self.default_max_tokens = files.max_new_tokens
        self._network = network
        self._files = files
        self._worker = ThreadPoolExecutor(max_workers=1, thread_name_prefix="embedded-engine")
        self._kept: deque[tuple[str, KVCache]] = deque(maxlen=KEPT_CACHES)  # with its salt. Only the worker touches it

    async def score(self, prompt: Sequence[int], count: int, salt: str | None) -> list[TokenLogprobs]:
        raise RequestError("the embedded engine cannot score a prompt", param="prompt_logprobs")

    async def is_awake(self) -> bool:
        return True

    def needs_whole_characters(self, leg: Leg) -> bool:
        return False

    def request(self, leg: Leg) -> LegRequest:
        return _EngineRequest(self, replace(leg, sampling=Sampling(self.sampling_defaults, **leg.sampling)))

    async def begin(self, leg: Leg) -> tuple[Sampler, KVCache]:
        """A sampler for the leg, and a cache that holds as much of its prompt as is known."""
        self._check(leg)
        sampler = await self._in_turn(self._sampler_for, leg)
        return sampler, await self._in_turn(self._cache_for, leg.prompt, leg.sampling["cache_salt"])

    async def next_token(self, leg: Leg, unread: Sequence[int], cache: KVCache, sampler: Sampler) -> Batch:
        while len(unread) > PROMPT_CHUNK:
            await self._in_turn(self._network.read, unread[:PROMPT_CHUNK], cache)
            unread = unread[PROMPT_CHUNK:]
        greedy = leg.greedy is not None and leg.greedy()
        return await self._in_turn(self._step, leg, unread, cache, sampler, greedy)

    def keep(self, cache: KVCache, salt: str) -> None:
        self._worker.submit(self._kept.append, (salt, cache))  # in turn, since a cancelled step may still be running

    def _in_turn(self, work: Callable[..., Result], *arguments: object) -> asyncio.Future[Result]:
        return asyncio.wrap_future(self._worker.submit(work, *arguments))

    def _check(self, leg: Leg) -> None:
        if not leg.prompt:
            raise RequestError("the prompt is empty", param="prompt")
        if len(leg.prompt) >= self.context_length:
            raise ContextOverflowError.counted(len(leg.prompt), self.context_length)
        for param, ids in (("prompt", leg.prompt), ("logit_bias", leg.sampling["logit_bias"])):
            for token in ids:
                if not 0 <= token < self._network.vocabulary_size:
                    raise RequestError(f"{param} has the token id {token}, which this model lacks", param=param)

    @cached_property
    def _grammar_tokenizer(self) -> LLTokenizer:
        return grammar_tokenizer(self._files, self._network.vocabulary_size)

    def _sampler_for(self, leg: Leg) -> Sampler:
        grammar = None
        if leg.constraint:
            grammar = TokenMask(leg.constraint, self._grammar_tokenizer)
        return Sampler(leg, self._network.vocabulary_size, grammar)

    def _cache_for(self, prompt: Sequence[int], salt: str) -> KVCache:
        """A copy of the longest start of the prompt that is known. The last id is read again, for its logits."""

        def shared_length(cache: KVCache) -> int:
            pairs = zip(cache.ids, prompt[:-1], strict=False)
            return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))

        own = [cache for its_salt, cache in self._kept if its_salt == salt]
        best = max(own, key=shared_length, default=self._network.empty_cache())
        return best.prefix(shared_length(best))

    def _step(self, leg: Leg, unread: Sequence[int], cache: KVCache, sampler: Sampler, greedy: bool) -> Batch:
        logits = self._network.read(unread, cache)
        token = sampler.choose(logits, greedy)
        batch = Batch([token])
        if leg.top_logprobs is not None:
            batch.logprobs = [logprobs_of(token, logits, leg.top_logprobs)]
        ends_constraint = leg.constraint is not None and token in self._files.end_ids
        if token in leg.stop_ids or ends_constraint:
            batch.finish = "stop"
        return batch


class _EngineRequest:
    """A `LegRequest` to the engine. No token is computed before it is asked for, so `leg.greedy` knows the last."""

    def __init__(self, engine: Engine, leg: Leg) -> None:
        self._engine = engine
        self._leg = leg
        self._room = min(leg.max_tokens, engine.context_length - len(leg.prompt))
        self._cache: KVCache | None = None
        self._is_finished = False

    async def read(self, take: Callable[[Batch], Result | None], lane: ShortWay | None = None) -> Result | None:
        while not self._is_finished:
            batch = await self._next_batch()
            self._is_finished = batch.finish is not None
            result = take(batch)
            if result is not None:
                return result
        return None

    async def halt(self) -> None:
        self.close()

    def close(self) -> None:
        if self._cache:
            self._engine.keep(self._cache, self._leg.sampling["cache_salt"])
            self._cache = None

    async def _next_batch(self) -> Batch:
        if self._cache is None:
            self._sampler, self._cache = await self._engine.begin(self._leg)
            self._cached_tokens = len(self._cache.ids)
            self._unread = self._leg.prompt[self._cached_tokens :]
        if self._room < 1:
            return Batch([], finish="length")
        batch = await self._engine.next_token(self._leg, self._unread, self._cache, self._sampler)
        batch.cached_tokens = self._cached_tokens
        self._unread = batch.ids[:]
        self._room -= 1
        if not (self._room or batch.finish):
            batch.finish = "length"
        return batch
