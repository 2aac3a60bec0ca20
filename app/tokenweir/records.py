"""Records: what a reply really was, id by id, and the file that they go to."""

import logging
import os
import queue
import stat
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from tokenweir.api.chat.encoder import chat_message
from tokenweir.call_faults import CallFinding, judge_calls
from tokenweir.config import ServerConfig
from tokenweir.decoding.decoder import DecoderSetup, Slip
from tokenweir.decoding.events import CallOutcome, ToolCall
from tokenweir.decoding.readings import PlainReading
from tokenweir.errors import SetupError
from tokenweir.generation.request import Lineage, record_name
from tokenweir.generation.results import Mend, Result

log = logging.getLogger(__name__)

VERSION = 2
MAX_IDS = 4_000_000  # in the records that wait to be written
_LAST_WRITE_SECONDS = 5


class Record(msgspec.Struct, frozen=True, kw_only=True):
    """One reply. Its fields are a stored format, which `docs/records.md` describes."""

    version: int = VERSION
    id: str
    choice: int
    time: float
    model: str
    key: str
    prompt_ids: list[int]
    reused: list[tuple[int, int]]
    output_ids: list[int]
    written: list[int]
    logprobs: list[float] | None
    exact: bool
    message: dict[str, Any]
    finish_reason: str | None
    error: str | None
    slips: list[Slip]
    mends: list[Mend]
    decoder: DecoderSetup
    # Version 1 has none of these.
    response_id: str = ""
    name: str = ""  # no other record has it, whatever ids clients choose
    continues: str | None = None  # the name of the record of the last turn in its history
    episode: str = ""  # the name of the first record of that chain
    session: str | None = None
    weight_versions: list[str] = []
    client_left: bool = False
    error_message: str | None = None
    call_outcomes: list[CallOutcome] = []
    readings: list[PlainReading] = []
    ignored: list[str] = []

    @property
    def size(self) -> int:
        return len(self.prompt_ids) + len(self.output_ids)

    def has_fault(self) -> bool:
        """Whether it failed, had a slip or a mend, or made a call that cannot be run. A plain reading is no fault."""
        was_mended = any(mend.kind != "reading" for mend in self.mends)
        if self.error or self.slips or was_mended:
            return True
        return any(finding.fault for finding in self.judge_calls())

    def judge_calls(self) -> list[CallFinding]:
        """Each call is held against its schema, which is too much work for the event loop."""
        calls = []
        for call in self.message.get("tool_calls", ()):
            function = call["function"]
            calls.append(ToolCall(call["id"], function["name"], function["arguments"]))
        return judge_calls(calls, self.call_outcomes, self.decoder.tools)


class RequestFacts(msgspec.Struct, frozen=True):
    """What a record says of its request, beside the result."""

    id: str
    response_id: str
    key: str  # its name
    ignored: list[str]
    error: str | None = None
    error_message: str | None = None
    client_left: bool = False


def lineages_of(result: Result, response_id: str) -> list[Lineage]:
    """For each reply: the name of its record, its episode, and its replica."""
    lineages = []
    for choice, reply in enumerate(result.replies):
        name = episode = record_name(response_id, choice)
        if earlier := result.job.request.continues:
            episode = earlier.episode
        lineages.append(Lineage(name, episode, getattr(reply.replica, "label", "")))
    return lineages


def records_of(result: Result, facts: RequestFacts) -> Iterator[Record]:
    """One for each reply, as far as it got."""
    job = result.job
    lineages = lineages_of(result, facts.response_id)
    for choice, reply in enumerate(result.replies):
        prompt = job.prompt_of(choice)
        record = Record(
            id=facts.id,
            choice=choice,
            time=round(time.time(), 3),
            model=job.model.name,
            key=facts.key,
            prompt_ids=list(prompt.ids),
            reused=[(run.start, run.stop) for run in prompt.reused],
            output_ids=reply.ids,
            written=reply.written,
            logprobs=None,
            exact=reply.is_exact and not prompt.images,
            message=chat_message(reply.turn),
            finish_reason=None,
            error=facts.error,
            slips=reply.slips,
            mends=reply.mends,
            decoder=reply.decoder,
            response_id=facts.response_id,
            name=lineages[choice].record,
            episode=lineages[choice].episode,
            session=job.request.session,
            weight_versions=list(reply.weight_versions),
            client_left=facts.client_left,
            error_message=facts.error_message,
            call_outcomes=reply.call_outcomes,
            readings=reply.readings,
            ignored=facts.ignored,
        )
        if job.request.continues:
            record = replace(record, continues=job.request.continues.record)
        if job.request.keeps_logprobs or job.request.top_logprobs is not None:
            record = replace(record, logprobs=[each.logprob for each in reply.logprobs])
        if reply.outcome:
            record = replace(record, finish_reason=reply.outcome.finish_reason, error=None, error_message=None)
        yield record


def read_records(text: str) -> list[Record] | None:
    """The records in some JSON lines, or None if the text is something else."""
    text = text.strip()
    if not (text.startswith("{") and '"output_ids"' in text and '"version"' in text):
        return None
    try:
        records = msgspec.json.Decoder(Record).decode_lines(text)
    except msgspec.DecodeError as error:
        raise SetupError(f"a record cannot be read: {error}") from None
    if newer := next((record for record in records if record.version > VERSION), None):
        raise SetupError(f"a record has version {newer.version}, which needs a newer tokenweir")
    return records


class Records:
    """Takes each request's records, and never waits. `lost` counts those that could not be written."""

    def __init__(self) -> None:
        self._writer: _Writer | None = None

    @property
    def lost(self) -> int:
        if self._writer is None:
            return 0
        return self._writer.lost

    def add(self, records: Iterable[Record], settings: ServerConfig) -> None:
        if not settings.records_file:
            return
        self._writer = self._writer or _Writer()
        for record in records:
            self._writer.add(settings.records_file, record, only_if_faulty=settings.records == "faults")

    def close(self) -> None:
        """Blocks until what waits is written."""
        if self._writer:
            self._writer.close()


class _Writer:
    """A thread that appends records. It opens the file for each, so one that has been moved away is begun again."""

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[tuple[Path, Record, bool] | None] = queue.SimpleQueue()
        # Each counter is changed by one thread only.
        self._ids_given = self._refused = 0
        self._ids_done = self._failed = 0
        self._problem: str | None = None
        self._thread = threading.Thread(target=self._run, name="records", daemon=True)
        self._thread.start()

    @property
    def lost(self) -> int:
        return self._refused + self._failed

    def add(self, file: Path, record: Record, only_if_faulty: bool) -> None:
        if self._ids_given - self._ids_done > MAX_IDS:
            self._refused += 1
            return
        self._ids_given += record.size
        self._queue.put((file, record, only_if_faulty))

    def close(self) -> None:
        self._queue.put(None)
        self._thread.join(_LAST_WRITE_SECONDS)

    def _run(self) -> None:
        for file, record, only_if_faulty in iter(self._queue.get, None):
            try:
                if not only_if_faulty or record.has_fault():
                    _append(file, msgspec.json.encode(record) + b"\n")
                    self._problem = None
            except Exception as error:  # whatever one record does, the thread has to live for the next
                self._failed += 1
                if str(error) != self._problem:
                    log.warning("records are being lost: %s", error)
                self._problem = str(error)
            self._ids_done += record.size


def _append(file: Path, line: bytes) -> None:
    """Only the owner can read the file, and a line that does not fit is taken off again."""
    with open(file, "ab", buffering=0, opener=lambda path, flags: os.open(path, flags, 0o600)) as stream:
        before = os.fstat(stream.fileno())
        if stat.S_ISREG(before.st_mode) and before.st_mode & 0o077:
            file.chmod(0o600)
        if stream.write(line) != len(line):
            with suppress(OSError):
                stream.truncate(before.st_size)
            raise OSError(f"{file} has no room")
