"""The way of a request for generation, from its body to the last bytes of its answer. It is the same for every API."""

import asyncio
import logging
from functools import partial

from msgspec.structs import replace

from tokenweir.api.wire import ApiRequest, Encoder, error_body, error_headers, parse
from tokenweir.errors import RequestError
from tokenweir.generation.job import Job, render_prompts
from tokenweir.generation.request import GenerationRequest
from tokenweir.generation.steps import Step
from tokenweir.server.connection import STREAM_HEADERS, ClientLeftError, Connection, Ending, shutting_down
from tokenweir.server.gateway import Gateway
from tokenweir.server.limits import LIGHT_BYTES, LIGHT_MESSAGES
from tokenweir.server.telemetry import Summary
from tokenweir.serving.replicas import Pool

log = logging.getLogger(__name__)

AFFINITY_HEADERS = ("x-session-affinity", "x-session-id", "session_id")
TRACE_HEADERS = ("traceparent", "tracestate")


async def exchange(schema: type[ApiRequest], gateway: Gateway, connection: Connection) -> Summary:
    """Read, render, generate and encode, and finish."""
    settings = gateway.settings
    intake = gateway.intake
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
                pool = (await gateway.catalog.find(asked.model)).pool()
                request = await intake.work(is_light, asked.generation)

                # Render.
                is_light = is_light and is_quick_to_render(request, pool)
                job, encoder = await intake.work(is_light, partial(_render, gateway, connection, pool, asked, request))

            # Generate and encode.
            gateway.traffic.admit(connection, job.choices, settings.max_streams)
            answer = _Stream(connection, encoder, job.choices) if asked.stream else _Whole(encoder, job.choices)
            await job.run(answer)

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
    summary = Summary(ending, pool.model.name if pool else "", error)
    if job is None or answer is None:
        return summary
    return replace(summary, usage=job.usage, replies=job.summaries(), unenforced=sorted(job.requirements.unenforced))


def is_quick_to_render(request: GenerationRequest, pool: Pool) -> bool:
    conversation = request.conversation
    if request.n > 1 or pool.codec.vocabulary.tokenizer.is_remote:
        return False
    return len(conversation.messages if conversation else request.source) <= LIGHT_MESSAGES  # type: ignore[arg-type]


def _render(
    gateway: Gateway, connection: Connection, pool: Pool, asked: ApiRequest, request: GenerationRequest
) -> tuple[Job, Encoder]:
    headers = connection.headers
    if not request.affinity:
        request = replace(request, affinity=next(filter(None, map(headers.get, AFFINITY_HEADERS)), None))
    trace = {name: headers[name] for name in TRACE_HEADERS if name in headers and headers[name].isascii()}
    prompts = render_prompts(pool.codec, request, pool.context_length)
    job = Job(pool, request, prompts, gateway.settings, trace)
    return job, asked.encoder(job)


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
        connection.on_ping = self._ping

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

    def ending(self) -> Ending:
        assert self._last_step
        frames = self._start() + self._encoder.step(self._last_step) + self._encoder.end()
        return Ending(frames, headers=STREAM_HEADERS)

    def _ping(self) -> bool:
        return self._write(self._start() + self._encoder.ping())

    def _start(self) -> bytes:
        if self._has_started:
            return b""
        self._has_started = True
        return self._encoder.start()


class _Whole:
    """An answer in one piece: the same steps, folded."""

    def __init__(self, encoder: Encoder, choices: int) -> None:
        self._encoder = encoder
        self._replies = [Step(choice, [], []) for choice in range(choices)]

    @property
    def is_light(self) -> bool:
        return sum(len(reply.events) for reply in self._replies) < 1000

    def take(self, step: Step) -> bool:
        self._replies[step.choice].extend(step)
        return True

    async def drain(self) -> None:
        pass

    def ending(self) -> Ending:
        return Ending.json(self._encoder.whole(self._replies))
