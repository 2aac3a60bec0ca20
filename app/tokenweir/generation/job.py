"""A job: a request that has been rendered, and held against what its model can do. It is a value, and never changes."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from hashlib import blake2b

from msgspec import Struct
from msgspec.structs import replace

from tokenweir.codec import Codec
from tokenweir.config import ServerConfig
from tokenweir.errors import ContextOverflowError, RequestError
from tokenweir.generation.request import GenerationRequest, Requirements, check_ids
from tokenweir.model.ids import Ids
from tokenweir.prompt.conversation import Conversation
from tokenweir.prompt.infill import Infill
from tokenweir.prompt.masking import well_formed
from tokenweir.prompt.renderer import RenderedPrompt
from tokenweir.routing.failover import ask
from tokenweir.routing.replicas import Pool, Preference, Replica, ServedModel
from tokenweir.upstream.interface import Native, ScoredToken, TokenLogprobs, Upstream
from tokenweir.upstream.sampling import FIELD_NAMED, MAX_BIAS, Sampling

TOKENS_IF_CONTEXT_UNKNOWN = 32_768
# Routers keep the requests that share a key on one worker. These are the headers of vLLM's, SGLang's and Dynamo's.
ROUTING_HEADERS = ("x-session-id", "x-smg-routing-key", "x-dynamo-session-id")


class Job(Struct, frozen=True):
    """All that is settled before the first token. Each prompt gets `request.n` replies, which are called choices."""

    pool: Pool
    request: GenerationRequest
    settings: ServerConfig
    prompts: Sequence[RenderedPrompt]
    token_limits: Sequence[int]  # for the replies to each prompt
    affinities: Sequence[bytes]  # for each prompt, the key that keeps it on one replica, worker and rank
    requirements: Requirements
    sent_sampling: Sampling  # only what the request or the config has set
    sampling: Sampling  # that, over what the server is known to use by default
    prompt_logprobs: Sequence[Sequence[TokenLogprobs]] = ()  # for each prompt, once `with_prompt_logprobs` has them

    @property
    def model(self) -> ServedModel:
        return self.pool.model

    @property
    def codec(self) -> Codec:
        return self.pool.codec

    @property
    def choices(self) -> int:
        return len(self.prompts) * self.request.n

    @property
    def reasoning_field(self) -> str:
        return self.model.config.reasoning_field or self.settings.reasoning_field

    @property
    def has_usage_on_steps(self) -> bool:
        """It is asked for, or only the server can count the prompt."""
        return self.request.reports_usage or bool(self.prompts[0].images)

    @property
    def images_left_out(self) -> int:
        """How many of the history's images became a note."""
        if self.request.conversation is None:
            return 0
        return len(self.request.conversation.images) - len(self.prompts[0].images)

    def prompt_of(self, choice: int) -> RenderedPrompt:
        return self.prompts[choice // self.request.n]

    def scored_prompt(self, choice: int) -> list[ScoredToken]:
        logprobs = self.prompt_logprobs[choice // self.request.n]
        return list(zip(self.prompt_of(choice).ids, logprobs, strict=True))

    def headers_of(self, index: int) -> dict[str, str]:
        """For the legs of one of its prompts."""
        return {**dict.fromkeys(ROUTING_HEADERS, self.affinities[index].hex()), **self.request.headers}

    def preference_of(self, index: int) -> Preference:
        """For the replies to one of its prompts."""
        request = self.request
        home = None
        is_new = False
        if request.continues:
            home = request.continues.replica
        elif isinstance(request.source, Conversation) and not request.affinity and self.settings.store != "off":
            is_new = "assistant" not in [message.role for message in request.source.messages]
        return Preference(self.affinities[index], home=home, is_new=is_new, prompt=Ids.of(self.prompts[index].ids))


def render_job(pool: Pool, request: GenerationRequest, settings: ServerConfig) -> Job:
    """The slow part of a request. It does no I/O, and raises what the model cannot serve."""
    context = pool.context_length
    prompts = render_prompts(pool, request, context)
    requirements = Requirements(request, pool.codec, pool.model.config)
    upstreams = pool.upstreams()
    sent = _checked_sampling(request, pool.codec, upstreams)
    sampling = sent
    if upstreams:
        sampling = Sampling(upstreams[0].sampling_defaults, **sent)
    limits = [_token_limit(prompt, request, pool, context) for prompt in prompts]
    affinities = [_affinity(prompt, request) for prompt in prompts]
    return Job(pool, request, settings, prompts, limits, affinities, requirements, sent, sampling)


async def with_prompt_logprobs(job: Job) -> Job:
    """Have a replica score the prompts, if the request asks for that."""
    count = job.request.prompt_logprobs
    if count is None:
        return job
    if any(prompt.images for prompt in job.prompts):
        raise RequestError("a prompt with images cannot be scored", param="prompt_logprobs")

    async def score(ids: Sequence[int], replica: Replica) -> list[TokenLogprobs]:
        assert replica.upstream
        return await replica.upstream.score(ids, count, job.sampling["cache_salt"])

    scores = [await ask(job.model, partial(score, prompt.ids), job.settings, job.codec) for prompt in job.prompts]
    return replace(job, prompt_logprobs=scores)


def render_prompts(pool: Pool, request: GenerationRequest, context: int | None) -> list[RenderedPrompt]:
    codec = pool.codec
    if isinstance(request.source, Conversation):
        conversation = replace(request.source, cache_scope=request.cache_scope)
        if conversation.images:
            return [codec.render(conversation, context, pool.vision)]
        return [codec.render(conversation, context)]
    for given in request.source:
        if not isinstance(given, str | Infill):
            check_ids(codec, given, "prompt")
    return [codec.raw_prompt(given, context=context) for given in request.source]


def _checked_sampling(request: GenerationRequest, codec: Codec, upstreams: Sequence[Upstream]) -> Sampling:
    """The request's sampling. Any of the upstreams may have to honour it."""
    sampling = Sampling(request.sampling)
    if "logit_bias" in sampling:
        if isinstance(sampling["logit_bias"], list):
            sampling["logit_bias"] = _biases_by_id(sampling["logit_bias"], codec)
        check_ids(codec, list(sampling["logit_bias"]), "logit_bias")
    features = []
    if request.prompt_logprobs is not None:
        features.append("prompt_logprobs")
    if isinstance(request.answer, Native):
        features.append(request.answer.field)
    if sampling or features:
        for upstream in upstreams:
            _check_honoured(sampling, features, upstream)
    if request.has_private_cache and can_keep_caches_apart(upstreams):
        sampling["cache_salt"] = private_salt(request.owner, request.cache_salt)
    return sampling


def _check_honoured(sampling: Sampling, features: Sequence[str], upstream: Upstream) -> None:
    rows = sampling.lacking_on(upstream.kind, upstream.dropped_fields)
    lacking = [row.name for row in rows if not row.is_optional]
    lacking += [name for name in features if name not in upstream.features]
    if lacking and lacking[0] in upstream.dropped_fields:
        raise RequestError(f"`{lacking[0]}` cannot be honoured: the model's router would drop it", param=lacking[0])
    if lacking:
        raise RequestError(f"`{lacking[0]}` cannot be honoured by {upstream.kind}", param=lacking[0])


def _biases_by_id(pairs: Sequence[tuple[int | str, float]], codec: Codec) -> dict[int, float]:
    """As in llama.cpp, a text stands for each of its tokens, and the biases of one token add up."""
    biases: defaultdict[int, float] = defaultdict(float)
    for subject, bias in pairs:
        if isinstance(subject, str):
            tokens = codec.vocabulary.tokenizer.encode(well_formed(subject))
        else:
            tokens = [subject]
        for token in tokens:
            biases[token] += bias
    return {token: max(-MAX_BIAS, min(bias, MAX_BIAS)) for token, bias in biases.items()}


def private_salt(owner: bytes, asked: str | None) -> str:
    """The salt under which a server caches one key's prompts. No other key can ask for it."""
    return blake2b(f"{owner.hex()}/{asked or ''}".encode(), digest_size=16).hexdigest()


def can_keep_caches_apart(upstreams: Sequence[Upstream]) -> bool:
    return all(upstream.kind in FIELD_NAMED["cache_salt"].servers for upstream in upstreams)


def _token_limit(prompt: RenderedPrompt, request: GenerationRequest, pool: Pool, context: int | None) -> int:
    length = len(prompt.ids)
    if not length and request.conversation:
        raise RequestError("the prompt is empty", param="messages")
    if not length:
        raise RequestError("the prompt is empty", param="prompt")
    wanted = request.max_tokens
    if wanted is None:
        wanted = pool.default_max_tokens
    if context is None:
        if wanted is None:
            return TOKENS_IF_CONTEXT_UNKNOWN
        return wanted
    if length >= context:
        raise ContextOverflowError.counted(length, context)
    if wanted is None:
        return context - length
    return min(wanted, context - length)


def _affinity(prompt: RenderedPrompt, request: GenerationRequest) -> bytes:
    """A key that is the same for every turn of a conversation, and differs between those with one system prompt."""
    key = request.affinity
    if not key and isinstance(request.source, Conversation):
        key = _opening_of(request.source)
    elif not key:
        key = prompt.text[:1024]
    return blake2b(key.encode(errors="replace"), digest_size=16).digest()


def _opening_of(conversation: Conversation) -> str:
    """The texts before the model's first turn, and a sample of each image there."""
    pieces = []
    for message in conversation.messages:
        if message.role == "assistant":
            break
        pieces.append(message.text)
        pieces += [part.base64[-256:] for part in message.parts if not isinstance(part, str)]
    return "".join(pieces)
