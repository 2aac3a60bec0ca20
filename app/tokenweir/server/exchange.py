"""The way of a request for generation, from its body to the last bytes of its answer. It is the same for every API."""

import asyncio
import logging
import time
from functools import partial

from msgspec.structs import replace

from tokenweir.api.responses.encoder import ResponsesEncoder
from tokenweir.api.responses.request import ResponsesRequest
from tokenweir.api.wire import ApiRequest, Encoder, error_body, error_headers, parse
from tokenweir.errors import ImageRefusedError, RequestError
from tokenweir.generation.job import Job, render_prompts
from tokenweir.generation.request import GenerationRequest
from tokenweir.generation.steps import Step
from tokenweir.memory.turns import Recall, remember
from tokenweir.prompt.conversation import Conversation
from tokenweir.records import records_of
from tokenweir.server.access import Caller
from tokenweir.server.connection import STREAM_HEADERS, ClientLeftError, Connection, Ending, shutting_down
from tokenweir.server.gateway import Gateway
from tokenweir.server.limits import LIGHT_BYTES, LIGHT_MESSAGES
from tokenweir.server.telemetry import Summary
from tokenweir.serving.replicas import Pool

log = logging.getLogger(__name__)

AFFINITY_HEADERS = ("x-session-affinity", "x-session-id", "session_id")


async def exchange(schema: type[ApiRequest], gateway: Gateway, connection: Connection) -> Summary:
    """Read, recall, render, generate and encode, remember, and finish."""
    settings = gateway.settings
    intake = gateway.intake
    store = gateway.store
    caller = connection.caller
    responses = gateway.responses_of(caller)
    asked = pool = job = answer = error = None
    try:
        with connection.work:
            gateway.traffic.enter(connection, settings.max_streams)
            async with intake.body(connection, settings) as body:
                connection.watch(settings.ping_interval, settings.shutdown_grace)

                # Read.
                is_light = len(body) <= LIGHT_BYTES
                asked = await intake.work(is_light, partial(parse, body, schema))
                del body
                pool = (await gateway.catalog.find(asked.model, caller.models)).pool()

                # Recall.
                if isinstance(asked, ResponsesRequest):
                    asked = await responses.completed(asked)
                    is_light = is_light and not responses.bytes_read
                request, recall = await intake.work(is_light, partial(_read, asked, caller, pool, store is not None))
                if store and recall and recall.has_turns:
                    request = await intake.work(is_light, partial(recall.restored, await recall.fetch(store)))

                # Render.
                is_light = is_light and is_quick_to_render(request, pool)
                render = partial(_render, gateway, connection, pool, asked)
                rendering_from = time.monotonic()
                job, encoder = await intake.work(is_light, partial(render, request))
                rendered = rendering_from, time.monotonic()

            # Generate and encode.
            gateway.traffic.admit(connection, job.choices, settings.max_streams)
            await job.score_prompts()
            while True:
                answer = _Stream(connection, encoder, job.choices) if asked.stream else _Whole(encoder, job.choices)
                if request.prompt_logprobs is not None:
                    await intake.work(False, answer.expect_long_start)
                connection.on_ping = answer.ping if isinstance(answer, _Stream) else None
                try:
                    await job.run(answer)
                    break
                except ImageRefusedError as refused:
                    request = job.with_fewer_images(refused, may_retry=not connection.is_streaming)
                finally:
                    connection.on_ping = None  # a ping would overtake the last frames, or start a stream twice
                job, encoder = await intake.work(False, partial(render, request))
            await intake.work(answer.is_light, answer.conclude)

            # Remember, before the client has its last frame and can send the next turn.
            keeping = []
            if store and recall:
                keeping.append(remember(store, await intake.work(is_light, partial(recall.entries, job))))
            if isinstance(asked, ResponsesRequest) and isinstance(encoder, ResponsesEncoder):
                keeping.append(responses.keep(asked, encoder))
            await (keeping[0] if len(keeping) == 1 else asyncio.gather(*keeping))

            # Finish.
            ending: Ending | None = await intake.work(answer.is_light, answer.ending)
    except ClientLeftError:
        ending = None
    except (Exception, asyncio.CancelledError) as failure:
        known = explain(failure, connection)
        error = error_code(known)
        if isinstance(answer, _Stream) and connection.is_streaming:
            ending = Ending(encoder.fail(known))
        elif asked and (frames := asked.refusal_as_stream(known)):
            ending = Ending(frames, headers=STREAM_HEADERS)
        else:
            ending = refusal(known, connection)
        del known  # its traceback holds this frame, and with it the prompt
    finally:
        connection.stop_watching()
        gateway.traffic.leave(connection)
    if job is None or answer is None:
        return Summary(ending, pool.model.name if pool else "", error)
    gateway.records.add(records_of(job, connection.id, caller.name, error), caller.owner, job.codec, settings)
    return _summary(job, ending, error, rendered, has_memory=recall is not None)


def _read(asked: ApiRequest, caller: Caller, pool: Pool, has_memory: bool) -> tuple[GenerationRequest, Recall | None]:
    request = asked.generation()
    conversation = request.conversation
    return request, Recall(caller.owner, pool, request, conversation) if has_memory and conversation else None


def is_quick_to_render(request: GenerationRequest, pool: Pool) -> bool:
    conversation = request.conversation
    if request.n > 1 or pool.codec.vocabulary.tokenizer.is_remote:
        return False
    return len(conversation.messages if conversation else request.source) <= LIGHT_MESSAGES  # type: ignore[arg-type]


def _render(
    gateway: Gateway, connection: Connection, pool: Pool, asked: ApiRequest, request: GenerationRequest
) -> tuple[Job, Encoder]:
    session = next(filter(None, map(connection.headers.get, AFFINITY_HEADERS)), None)
    if session and not request.affinity:
        request = replace(request, affinity=session)
    prompts = render_prompts(pool.codec, request, pool.context_length, pool.vision)
    job = Job(pool, request, prompts, gateway.settings, connection.trace_headers)
    return job, asked.encoder(job)


def _summary(
    job: Job, ending: Ending | None, error: str | None, rendered: tuple[float, float], has_memory: bool
) -> Summary:
    conversation = job.request.conversation or Conversation(())
    prompt = job.prompts[0]
    turns = [message.is_recalled for message in conversation.messages if message.role == "assistant"]
    exact = len(prompt.reused)
    counts = {"exact": exact, "recalled": sum(turns) - exact, "missed": len(turns) - sum(turns)}
    return Summary(
        ending,
        job.model.name,
        error,
        job.usage,
        job.summaries(),
        sorted(job.requirements.unenforced),
        rendered,
        counts if has_memory and turns else {},
        len(conversation.images) - len(prompt.images),
    )


def explain(failure: BaseException, connection: Connection) -> RequestError:
    """A failure as the client is told it."""
    if isinstance(failure, RequestError):
        return failure
    if isinstance(failure, asyncio.CancelledError):  # the ASGI server will wait no longer
        return shutting_down()
    log.error("request %s failed", connection.id, exc_info=failure)
    return RequestError("tokenweir failed unexpectedly; its log has the details", status=500, code="internal_error")


def error_code(error: RequestError) -> str:
    return error.code or "invalid_request"


def refusal(error: RequestError, connection: Connection) -> Ending:
    return Ending.json(error_body(error, connection.path), error.status, error_headers(error))


class _Stream:
    """A streamed answer. It starts once the upstream has spoken or a ping is due, so most failures get a status."""

    is_light = True

    def __init__(self, connection: Connection, encoder: Encoder, choices: int) -> None:
        self.drain = connection.drain
        self._write = connection.write
        self._encoder = encoder
        self._unfinished = choices
        self._has_started = False
        self._last_step: Step | None = None
        self._first_frames = b""
        self._last_frames = b""

    def expect_long_start(self) -> None:
        self._first_frames = self._encoder.start()

    def take(self, step: Step) -> bool:
        if step.outcome:
            self._unfinished -= 1
            if not self._unfinished:  # it waits for `ending`, since a client may act as soon as it has it
                self._last_step = step
                return True
        if not self._has_started:
            return self._write(self._start() + self._encoder.step(step))
        frames = self._encoder.step(step)
        return self._write(frames) if frames else True

    def conclude(self) -> None:
        assert self._last_step
        self._last_frames = self._start() + self._encoder.step(self._last_step)

    def ending(self) -> Ending:
        return Ending(self._last_frames + self._encoder.end(), headers=STREAM_HEADERS)

    def ping(self) -> bool:
        return self._write(self._start() + self._encoder.ping())

    def _start(self) -> bytes:
        if self._has_started:
            return b""
        self._has_started = True
        return self._first_frames or self._encoder.start()


class _Whole:
    """An answer in one piece: the same steps, folded."""

    def __init__(self, encoder: Encoder, choices: int) -> None:
        self._encoder = encoder
        self._replies = [Step(choice, [], []) for choice in range(choices)]
        self._body: object = None
        self._has_long_start = False

    @property
    def is_light(self) -> bool:
        return not self._has_long_start and sum(len(reply.events) for reply in self._replies) < 1000

    def expect_long_start(self) -> None:
        self._has_long_start = True

    def take(self, step: Step) -> bool:
        self._replies[step.choice].extend(step)
        return True

    async def drain(self) -> None:
        pass

    def conclude(self) -> None:
        self._body = self._encoder.whole(self._replies)

    def ending(self) -> Ending:
        return Ending.json(self._body)
