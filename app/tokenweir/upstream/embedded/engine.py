"""Serve legs from a network in this process."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from functools import cached_property
from itertools import takewhile
from typing import TypeVar

from llguidance import LLTokenizer

from tokenweir.errors import ContextOverflowError, RequestError
from tokenweir.model.files import ModelFiles
from tokenweir.model.images import Vision
from tokenweir.upstream.embedded.grammar import TokenMask, grammar_tokenizer
from tokenweir.upstream.embedded.llama import KVCache, Llama
from tokenweir.upstream.embedded.sampler import Sampler, logprobs_of
from tokenweir.upstream.interface import Batch, Leg, TokenLogprobs

Result = TypeVar("Result")

PROMPT_CHUNK = 128  # tokens in one step: bounds its memory, and how long other requests and a cancellation wait
KEPT_CACHES = 2


class Engine:
    """The embedded upstream. One thread does all the work, a step at a time, so concurrent legs take turns."""

    kind = "embedded"
    extensions = frozenset({"min_tokens"})
    constraint_advice = "This is a fault in tokenweir's embedded engine"
    vision = Vision()

    def __init__(self, network: Llama, files: ModelFiles) -> None:
        self.context_length = network.context_length
        self._network = network
        self._files = files
        self._worker = ThreadPoolExecutor(max_workers=1, thread_name_prefix="embedded-engine")
        self._kept: deque[KVCache] = deque(maxlen=KEPT_CACHES)  # only the worker touches it

    async def score(self, prompt: Sequence[int], count: int, salt: str | None) -> list[TokenLogprobs]:
        raise RequestError("the embedded engine cannot score a prompt", param="prompt_logprobs")

    def needs_whole_characters(self, leg: Leg) -> bool:
        return False

    async def generate(self, leg: Leg, take: Callable[[Batch], Result | None]) -> AsyncGenerator[Result, None]:
        async with aclosing(self._batches(leg)) as batches:
            async for batch in batches:
                result = take(batch)
                if result is not None:
                    yield result

    async def _batches(self, leg: Leg) -> AsyncGenerator[Batch, None]:
        """No token is computed before it is asked for, so `leg.greedy` knows of all the earlier ones."""
        self._check(leg)
        limit = min(leg.max_tokens, self.context_length - len(leg.prompt))
        if limit < 1:
            yield Batch([], finish="length")
            return
        sampler = await self._in_turn(self._sampler_for, leg)
        cache = await self._in_turn(self._cache_for, leg.prompt)
        cached_tokens, unread = len(cache.ids), leg.prompt[len(cache.ids) :]
        try:
            while len(unread) > PROMPT_CHUNK:
                await self._in_turn(self._network.read, unread[:PROMPT_CHUNK], cache)
                unread = unread[PROMPT_CHUNK:]
            for count in range(1, limit + 1):
                greedy = leg.greedy is not None and leg.greedy()
                batch = await self._in_turn(self._step, leg, unread, cache, sampler, greedy)
                batch.cached_tokens, unread = cached_tokens, batch.ids[:]
                if batch.finish or count == limit:
                    break
                yield batch
        finally:
            self._worker.submit(self._kept.append, cache)  # in turn too, since a cancelled step may still be running
        batch.finish = batch.finish or "length"
        yield batch

    def _in_turn(self, work: Callable[..., Result], *arguments: object) -> asyncio.Future[Result]:
        return asyncio.wrap_future(self._worker.submit(work, *arguments))

    def _check(self, leg: Leg) -> None:
        if not leg.prompt:
            raise RequestError("the prompt is empty", param="prompt")
        if len(leg.prompt) >= self.context_length:
            raise ContextOverflowError.counted(len(leg.prompt), self.context_length)
        for param, ids in (("prompt", leg.prompt), ("logit_bias", leg.sampling.logit_bias)):
            for token in ids:
                if not 0 <= token < self._network.vocabulary_size:
                    raise RequestError(f"{param} has the token id {token}, which this model lacks", param=param)

    @cached_property
    def _grammar_tokenizer(self) -> LLTokenizer:
        return grammar_tokenizer(self._files, self._network.vocabulary_size)

    def _sampler_for(self, leg: Leg) -> Sampler:
        grammar = TokenMask(leg.constraint, self._grammar_tokenizer) if leg.constraint else None
        return Sampler(leg, self._network.vocabulary_size, grammar)

    def _cache_for(self, prompt: Sequence[int]) -> KVCache:
        """A copy of the longest start of the prompt that is known. The last id is read again, for its logits."""

        def shared_length(cache: KVCache) -> int:
            pairs = zip(cache.ids, prompt[:-1], strict=False)
            return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))

        best = max(self._kept, key=shared_length, default=self._network.empty_cache())
        return best.prefix(shared_length(best))

    def _step(self, leg: Leg, unread: Sequence[int], cache: KVCache, sampler: Sampler, greedy: bool) -> Batch:
        logits = self._network.read(unread, cache)
        token = sampler.choose(logits, greedy)
        logprobs = None if leg.top_logprobs is None else [logprobs_of(token, logits, leg.top_logprobs)]
        ends_constraint = leg.constraint is not None and token in self._files.end_ids
        return Batch([token], logprobs, "stop" if token in leg.stop_ids or ends_constraint else None)
