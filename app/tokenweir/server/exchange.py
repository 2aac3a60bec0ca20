"""The way of a request for generation, from its body to the last bytes of its answer. It is the same for every API."""

import asyncio
import time
from collections.abc import Iterator
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from tokenweir.api.defaults import with_default_fields, with_defaults
from tokenweir.api.dialects import Dialect
from tokenweir.api.wire import ApiRequest, Json
from tokenweir.config import ServerConfig
from tokenweir.errors import ContextOverflowError, RequestError, UpstreamError
from tokenweir.generation.choices import Generation
from tokenweir.generation.job import Job, render_job, with_prompt_logprobs
from tokenweir.generation.request import GenerationRequest
from tokenweir.generation.results import Result
from tokenweir.memory.turns import Recall, remember
from tokenweir.records import RequestFacts, lineages_of, records_of
from tokenweir.routing.replicas import Pool, ServedModel
from tokenweir.server.answers import Answer, StreamedAnswer, WholeAnswer
from tokenweir.server.connection import STREAM_HEADERS, ClientLeftError, Connection, Ending
from tokenweir.server.gateway import Gateway
from tokenweir.server.limits import allowed_priority
from tokenweir.server.summary import Summary, explain, refused
from tokenweir.server.workers import Workload
from tokenweir.upstream.sampling import Sampling

AFFINITY_HEADERS = ("x-session-affinity", "x-session-id", "session_id", "session-id", "x-claude-code-session-id")


async def exchange(dialect: Dialect, gateway: Gateway, connection: Connection) -> Summary:
    """The stages of a request. If the client leaves, whichever of them is waiting is interrupted."""
    stages = Stages(dialect, gateway, connection)
    try:
        with connection.work:
            asked = await stages.read()
            for model in stages.models():
                try:
                    recalled = await stages.recall(asked, model)
                    job = await stages.render(recalled)
                    result = await stages.generate(recalled, job)
                    break
                except RequestError as error:
                    if not stages.may_fall_back(error):
                        raise
            answer = await stages.encode(result)
            answer = await stages.remember(recalled, result, answer)
            return await stages.finish(result, answer)
    except (Exception, asyncio.CancelledError) as failure:
        return stages.fail(failure)
    finally:
        stages.close()


class Recalled(Struct, frozen=True):
    """A request with all that is remembered put in."""

    asked: ApiRequest  # in its API's words
    request: GenerationRequest
    pool: Pool
    turns: Recall | None  # None where there is no store, or no conversation


class Stages:
    """The stages of one request. Each takes a value and returns one; what they leave here is for `fail` to report."""

    def __init__(self, dialect: Dialect, gateway: Gateway, connection: Connection) -> None:
        self._dialect = dialect
        self._gateway = gateway
        self._connection = connection
        self._settings = gateway.settings  # a reload does not change them midway
        self._work = gateway.workload(connection)
        self._upload = gateway.uploads.open(connection, self._settings, self._work)
        self._state = dialect.state(
            gateway.store, connection.caller.owner, self._settings.max_body_bytes, gateway.catalog
        )

        self._asked: ApiRequest | None = None
        self._model: ServedModel  # that was asked for, once the request has been read
        self._model_name = ""
        self._is_admitted = False
        self._rendered: tuple[float, float] | None = None
        self._generation: Generation | None = None
        self._answer: Answer | None = None
        self._failures: list[RequestError] = []  # of the models that could not answer
        self._passed_over: list[tuple[str, int]] = []

    async def read(self) -> ApiRequest:
        """Parse the body, and put in the stored items that it names."""
        self._gateway.traffic.enter(self._connection, self._settings.max_streams)
        asked = self._asked = await self._upload.read(self._dialect.request, self._settings.ping_interval)
        await self._gateway.catalog.until_known(asked.model)
        self._model = self._gateway.catalog.look_up(asked.model, self._connection.caller.models)
        self._model_name = self._model.name
        loaded: ApiRequest = await self._state.load(asked)
        self._work.weigh_bytes(self._state.bytes_read)
        return loaded

    def models(self) -> Iterator[ServedModel]:
        """The model asked for, and then its fallbacks. If none answers, the client hears why the first did not."""
        first = self._model
        yield first
        allowed = self._gateway.catalog.models_among(self._connection.caller.models)
        for name in first.config.fallbacks:
            if fallback := allowed.get(name):
                self._pass_over(fallback)
                yield fallback
        self._model_name = first.name
        raise self._failures.pop(0)

    def may_fall_back(self, error: RequestError) -> bool:
        """Whether another model may be tried after this failure. If so, it is kept for `models`."""
        is_unavailable = error.code == "model_unavailable" or (isinstance(error, UpstreamError) and error.status != 429)
        is_excused = is_unavailable or isinstance(error, ContextOverflowError)
        if self._failures and error.status != 429:  # whatever a fallback cannot do is not the client's fault
            is_excused = True
        has_begun = self._connection.is_streaming or (self._generation and self._generation.has_begun)
        if has_begun or not is_excused:
            return False
        self._failures.append(error)
        return True

    async def recall(self, asked: ApiRequest, model: ServedModel) -> Recalled:
        """Read the request for this model, and give its past turns their reasoning and their own ids back."""
        pool = (await self._gateway.catalog.woken(model)).pool()
        asked = with_default_fields(asked, model.config)
        request = await self._work.run(asked.generation)
        await self._work.run_soon(lambda: self._connection.note_ignored(asked.unread()))
        request = with_defaults(request, asked, model.config).with_answer_shown()
        request = for_caller(request, pool, self._gateway, self._connection)
        self._gateway.read_ahead.note_request(request, model.name)
        self._work.weigh_request(request, pool)
        request, turns = await recall_turns(request, pool, self._gateway, self._work)
        return Recalled(asked, request, pool, turns)

    async def render(self, recalled: Recalled) -> Job:
        started_at = time.monotonic()
        job = await self._work.run(_render, recalled, self._settings)
        self._rendered = started_at, time.monotonic()
        self._connection.note_ignored(_not_honoured(recalled.request, recalled.pool))
        self._upload.close()  # what is left of the body is small enough for the context
        return job

    async def generate(self, recalled: Recalled, job: Job) -> Result:
        """A stream is encoded and sent as it comes, all but its last step."""
        if not self._is_admitted:  # a fallback takes the place of the first model
            prompt_tokens = sum(len(prompt.ids) for prompt in job.prompts)
            await self._gateway.traffic.admit(self._connection, job.choices, prompt_tokens, self._settings.max_streams)
            self._is_admitted = True
        job = await with_prompt_logprobs(job)
        new_encoder = partial(self._dialect.encoder, recalled.asked)
        starting = self._gateway.workload(self._connection)  # a long history does not make this heavy
        starting.weigh_job(job)
        if recalled.asked.stream:
            self._answer = StreamedAnswer(new_encoder, self._connection, starting)
        else:
            self._answer = WholeAnswer(new_encoder, self._work)
        generation = await starting.run(Generation, job)
        await starting.run_soon(generation.prepare)
        self._generation = generation  # `fail` reports it, so nothing may be awaited before the answer has begun
        await generation.run(self._answer)
        return generation.result()

    async def encode(self, result: Result) -> Json:
        """The whole answer, or what a stream's last frames are to say."""
        assert self._answer
        return await self._answer.encode(result)

    async def remember(self, recalled: Recalled, result: Result, answer: Json) -> Json:
        """This comes before the client has its last frame, and can send the next turn."""
        assert self._answer
        if not self._gateway.traffic.is_draining:
            self._gateway.read_ahead.note_result(result)
        entries = {}
        if recalled.turns and self._gateway.store:
            entries = await self._work.run(recalled.turns.entries, result, lineages_of(result, self._answer.id))
            await remember(self._gateway.store, entries, recalled.request.owner)
        return await self._state.keep(recalled.asked, answer, list(entries))

    async def finish(self, result: Result, answer: Json) -> Summary:
        assert self._answer
        await self._gateway.traffic.release(self._connection, result.usage.total_tokens)
        return self._report(Summary(await self._answer.ending(answer)), result)

    def fail(self, failure: BaseException) -> Summary:
        """In place of `finish`, for a request that has ended early."""
        self._work.catch_up()
        summary = Summary(None)
        cause = None
        if not isinstance(failure, ClientLeftError):
            error = explain(failure, self._connection)
            summary = self._refusal(error)
            cause = str(error)
        if self._generation is None:
            return self._report(summary, None)
        return self._report(summary, self._generation.result(), cause)

    def close(self) -> None:
        self._upload.close()
        self._connection.stop_watching()
        self._failures.clear()  # their tracebacks lead back here, and to the prompt
        tokens = 0
        if self._generation and self._generation.has_begun:
            tokens = self._generation.usage().total_tokens
        self._gateway.traffic.leave(self._connection, tokens)

    def _pass_over(self, fallback: ServedModel) -> None:
        attempts = 0
        if self._generation:
            attempts = len(self._generation.result().attempts)
        self._passed_over.append((self._model_name, attempts))
        self._model_name = fallback.name
        self._generation = self._answer = self._connection.on_ping = None

    def _refusal(self, error: RequestError) -> Summary:
        summary = refused(error, self._connection)
        if self._answer and (last_frames := self._answer.failure(error)):
            return replace(summary, ending=last_frames)
        if self._asked and (frames := self._dialect.error_frames(self._asked, error)):
            return replace(summary, ending=Ending(frames, headers=STREAM_HEADERS))
        return summary

    def _report(self, summary: Summary, result: Result | None, cause: str | None = None) -> Summary:
        summary = replace(
            summary, model=self._model_name, operation=self._dialect.operation, passed_over=self._passed_over
        )
        if self._asked and self._asked.model and self._model_name:
            summary = replace(summary, asked_model=self._asked.model[:200])
        if result is None:
            return summary
        assert self._answer
        connection = self._connection
        has_left = summary.ending is None
        facts = RequestFacts(
            connection.id, self._answer.id, connection.caller.name, connection.ignored, summary.error, cause, has_left
        )
        records = []
        if self._settings.records_file or self._settings.recent_replies:
            records = list(records_of(result, facts))
        self._gateway.records.add(records, self._settings)
        self._gateway.recent.add(records, result)
        return replace(summary, usage=result.usage, result=result, rendered=self._rendered, response_id=self._answer.id)


def _render(recalled: Recalled, settings: ServerConfig) -> Job:
    return render_job(recalled.pool, recalled.asked.fitted(recalled.request, recalled.pool), settings)


def _not_honoured(request: GenerationRequest, pool: Pool) -> list[str]:
    """The request's samplers that only another kind of server has."""
    if not request.sampling:
        return []
    sampling = Sampling(request.sampling)
    return sorted({row.name for upstream in pool.upstreams() for row in sampling.lacking_on(upstream.kind)})


def for_caller(request: GenerationRequest, pool: Pool, gateway: Gateway, connection: Connection) -> GenerationRequest:
    """The request with what its key and its headers add."""
    session = next(filter(None, map(connection.headers.get, AFFINITY_HEADERS)), None)
    sampling = request.sampling
    priority = priority_for(sampling.get("priority"), [each.kind for each in pool.upstreams()], gateway, connection)
    if priority is not None:
        sampling = {**sampling, "priority": priority}
    return replace(
        request,
        sampling=sampling,
        affinity=request.affinity or session,
        session=session,
        keeps_logprobs=gateway.settings.record_logprobs and gateway.settings.records_file is not None,
        owner=connection.caller.owner,
        has_private_cache=gateway.has_private_caches,
        headers=connection.upstream_headers(gateway.settings.forward_headers),
    )


def priority_for(asked: int | None, servers: list[str], gateway: Gateway, connection: Connection) -> int | None:
    """What is sent in place of the priority that a request has `asked` for, if its key has a say in that."""
    own = gateway.keys.priority_of(connection.caller)
    if own is None or not (own or asked):
        return None
    priority = allowed_priority(own, asked, servers)
    if None not in (asked, priority) and priority != asked:
        connection.note_ignored(["priority"])
    return priority


async def recall_turns(
    request: GenerationRequest, pool: Pool, gateway: Gateway, work: Workload
) -> tuple[GenerationRequest, Recall | None]:
    """The request with its remembered turns, and what will remember the next."""
    if gateway.memory is None or request.conversation is None:
        return request, None
    turns = await work.run(Recall, gateway.memory, pool, request, request.conversation)
    if turns.has_turns and (fetched := await turns.fetch()):
        request = await work.run(turns.restored, fetched)
    return request, turns
