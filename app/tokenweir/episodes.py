"""Episodes: records become samples to train on, and `tokenweir episodes` writes them.

Each record names the one that it continues, so the records of a conversation form a tree, which is an episode. A sample
is a path in that tree along which each prompt starts with all the ids before it. Take a tool loop and a follow-up:

    A  prompt, thought, call
    B  prompt, thought, call, result, thought, answer             continues A, and extends it
    C  prompt, call, result, answer, question, thought, answer    continues B, but the template dropped the thoughts

That gives two samples. The first has B's ids, and trains on the replies of A and B. The second has C's ids, and trains
on C's reply alone. Each record is in one sample only, and a prompt is masked except where it holds the replies of that
sample. So every sampled id is trained on once, however the tree branches and whatever part of it is missing.

Records come in any order, and any conversation may go on in the last line of the last file. So they are first put in a
temporary database, then linked, and then walked. Only one sample is in memory at a time.
"""

import logging
import sqlite3
import sys
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from hashlib import sha256
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer
from rich.console import Console
from rich.progress import Progress

from tokenweir.errors import SetupError
from tokenweir.record_files import Report, TrainingRecord, records_in
from tokenweir.upstream.interface import UNKNOWN_LOGPROB

log = logging.getLogger(__name__)


class Sample(msgspec.Struct, kw_only=True, omit_defaults=True):
    """One sequence to train on. `ids`, `mask` and `logprobs` have the same length."""

    episode: str
    session: str | None = None
    model: str
    request_ids: list[str]  # of the replies that it trains on
    response_ids: list[str]
    weight_versions: list[str]
    finish_reason: str | None  # of the last reply; None if that failed or its client left
    ids: list[int]
    mask: list[int]  # 1 where the model sampled the id
    logprobs: list[float] | None  # 0.0 where the mask is 0


def read_episodes(*files: str | PathLike[str], report: Report = log.warning) -> Iterator[Sample]:
    """The samples in some files of records, episode by episode. `report` is told of whatever is left out."""
    return _samples([Path(file) for file in files], report, Progress(disable=True))


def episodes(
    files: Annotated[
        list[Path] | None,
        typer.Argument(metavar="FILE...", help="Files of records, in any order.", show_default="standard input"),
    ] = None,
) -> None:
    """Turn records into samples to train on, and write one a line as JSON."""
    if not files and sys.stdin.isatty():
        raise typer.BadParameter("name a file of records, or pipe one in")
    console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
    # Samples that go to the same terminal would tear the bar.
    has_bar = sys.stderr.isatty() and not sys.stdout.isatty()
    progress = Progress(console=console, transient=True, redirect_stdout=False, disable=not has_bar)

    def report(message: str) -> None:
        console.print(f"tokenweir: {message}")

    try:
        with ExitStack() as stack:
            if has_bar:
                stack.enter_context(progress)
            for sample in _samples(files or [Path("-")], report, progress):
                sys.stdout.buffer.write(msgspec.json.encode(sample) + b"\n")
            sys.stdout.buffer.flush()
    except BrokenPipeError:
        raise  # typer ends quietly
    except (SetupError, OSError) as error:
        report(str(error))
        raise typer.Exit(2) from None


def _samples(files: Sequence[Path], report: Report, progress: Progress) -> Iterator[Sample]:
    try:
        # With no name, SQLite makes a file that vanishes with the connection.
        with closing(sqlite3.connect("", check_same_thread=False)) as database:
            forest = _Forest(database)
            for file in files:
                for record in records_in(file, report, progress):
                    forest.add(record)
            for what, count in forest.counts.items():
                report(f"{what}: {count}")
            task = progress.add_task("Writing samples", total=forest.usable)
            forest.link()
            for sample in forest.samples():
                yield sample
                progress.advance(task, len(sample.request_ids))
    except sqlite3.OperationalError as error:
        raise SetupError(f"a temporary file cannot be written ({error}): set TMPDIR to a folder with room") from None


class _RecordedTurn(msgspec.Struct, array_like=True):
    """What a record adds to a sample."""

    request_id: str
    response_id: str
    session: str | None
    model: str
    weight_versions: list[str]
    finish_reason: str | None
    ids: bytes  # the prompt and then the reply, as an array
    mask: list[int]  # for the reply, like the logprobs
    logprobs: list[float] | None

    def extends(self, earlier: "_RecordedTurn") -> bool:
        """Whether both can be in one sample."""
        if self.model != earlier.model or self.session != earlier.session:
            return False
        if (self.logprobs is None) != (earlier.logprobs is None):
            return False
        prompt_size = len(self.ids) - len(self.mask) * _ID_SIZE
        return self.ids.startswith(earlier.ids, 0, prompt_size)


_ID_SIZE = array("I").itemsize
_decode_turn = msgspec.msgpack.Decoder(_RecordedTurn).decode
_TABLES = """
    PRAGMA journal_mode = OFF;
    CREATE TABLE records (
        number INTEGER PRIMARY KEY, name TEXT UNIQUE, time REAL, continues TEXT, episode TEXT, session TEXT,
        likeness BLOB,  -- twins have the same
        follows BLOB,  -- the likeness of its parent, as far as its own prompt tells that
        parent INTEGER, has_child INTEGER DEFAULT 0, is_walked INTEGER DEFAULT 0
    );
    CREATE INDEX twins ON records (likeness, session, has_child, time);
    CREATE INDEX children ON records (parent, time);
    CREATE TABLE turns (number INTEGER PRIMARY KEY, turn BLOB);  -- only of the records that can be trained on
"""


class _Forest:
    """All the records, on disk. One that cannot be trained on still holds its episode together."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self.counts: Counter[str] = Counter()  # of the records that the user is to hear of
        self.usable = 0
        database.executescript(_TABLES)
        self._run = database.execute

    def add(self, record: TrainingRecord) -> None:
        ids = array("I", record.prompt_ids + record.output_ids).tobytes()
        likeness = _likeness(record, ids, record.continues, _call_ids(record))
        follows = None
        if record.reused:
            stop = record.reused[-1][1] + 1  # the id that ends a turn is not among those that are reused
            follows = _likeness(record, ids[: stop * _ID_SIZE], None, [])
        name = record.name
        if not name:  # version 1 has only the request's id, which a client may use twice
            mark = sha256(likeness + str(record.time).encode()).hexdigest()[:12]
            name = f"{record.id}:{record.choice}:{mark}"

        added = self._run(
            "INSERT OR IGNORE INTO records (name, time, continues, episode, session, likeness, follows)"
            " VALUES (?, ?, ?, ?, ?, ?, ?)",
            (name, record.time, record.continues, record.episode or name, record.session, likeness, follows),
        )
        turn = _turn_of(record, ids)
        if not added.rowcount:
            self.counts["repeated records left out"] += 1
        elif not record.exact:
            self.counts["inexact records left out"] += 1
        elif not any(turn.mask):
            self.counts["records with no sampled id left out"] += 1
        else:
            self._run("INSERT INTO turns VALUES (?, ?)", (added.lastrowid, msgspec.msgpack.encode(turn)))
            self.usable += 1
            if record.logprobs is not None and turn.logprobs is None:
                self.counts["records kept without logprobs, because theirs have gaps"] += 1

    def link(self) -> None:
        """Give each record its parent."""
        waiting = self._run("SELECT number, continues, follows, session FROM records ORDER BY time, name")
        for number, continues, follows, session in waiting:
            if parent := self._parent(continues, follows, session):
                self._run("UPDATE records SET parent = ? WHERE number = ?", (parent, number))
                self._run("UPDATE records SET has_child = 1 WHERE number = ?", (parent,))

    def samples(self) -> Iterator[Sample]:
        """Episode by episode. An episode whose first records are missing may have several roots."""
        roots = self._run(
            "SELECT number, episode FROM records WHERE parent IS NULL"
            " ORDER BY min(time) OVER (PARTITION BY episode), episode, time, name"
        )
        for number, episode in roots:
            starts = [number]
            while starts:
                yield from self._walk(starts.pop(), episode, starts)
        if self._value("SELECT 1 FROM records WHERE NOT is_walked"):
            raise SetupError("some records continue each other in a circle, so they are not as a gateway wrote them")

    def _parent(self, continues: str | None, follows: bytes | None, session: str | None) -> int | None:
        """The record that is named, or a twin of it.

        Rollouts that have said the very same so far, with no call, are twins. Memory cannot tell them apart, and names
        the first for them all. Each is given a child of its own here, so that they stay separate episodes. Where no
        record is named or that one is missing, the prompt's own ids may still find the parent.
        """
        likeness = self._value("SELECT likeness FROM records WHERE name = ?", continues) or follows
        for condition, *values in (  # the best first
            ("name = ? AND session IS ? AND has_child = 0", continues, session),
            ("likeness = ? AND session IS ? AND has_child = 0 ORDER BY time", likeness, session),
            ("likeness = ? AND session = ?", likeness, session),
            ("name = ?", continues),
            ("likeness = ?", likeness),
        ):
            if number := self._value(f"SELECT number FROM records WHERE {condition}", *values):
                return int(number)
        return None

    def _walk(self, start: int, episode: str, starts: list[int]) -> Iterator[Sample]:
        """The sample that starts at a record, if any does. The children that it does not take go to `starts`."""
        sample = None
        number: int | None = start
        turn = self._turn(start)
        while number:
            self._run("UPDATE records SET is_walked = 1 WHERE number = ?", (number,))
            if turn:
                sample = sample or _empty_sample(episode, turn)
                _extend(sample, turn)
            children = self._run("SELECT number FROM records WHERE parent = ? ORDER BY time, name", (number,))
            others = list(chain.from_iterable(children))
            number, turn = self._heir(turn, others)
            starts += [child for child in reversed(others) if child != number]
        if sample:
            yield sample

    def _heir(self, parent: _RecordedTurn | None, children: list[int]) -> tuple[int | None, _RecordedTurn | None]:
        """The first child that can go on in its parent's sample."""
        if parent:
            for child in children:
                turn = self._turn(child)
                if turn and turn.extends(parent):
                    return child, turn
        return None, None

    def _turn(self, number: int) -> _RecordedTurn | None:
        if stored := self._value("SELECT turn FROM turns WHERE number = ?", number):
            return _decode_turn(stored)
        return None

    def _value(self, query: str, *parameters: object) -> Any:
        if row := self._run(f"{query} LIMIT 1", parameters).fetchone():
            return row[0]
        return None


def _likeness(record: TrainingRecord, ids: bytes, continues: str | None, call_ids: list[str]) -> bytes:
    return sha256(msgspec.msgpack.encode((record.model, record.key, continues, call_ids, ids))).digest()[:16]


def _call_ids(record: TrainingRecord) -> list[str]:
    """Those that tell a record from its twins. One of version 1 has to be found by its token ids alone."""
    if record.version == 1 or record.message is None:
        return []
    return [call.id for call in record.message.tool_calls or ()]


def _turn_of(record: TrainingRecord, ids: bytes) -> _RecordedTurn:
    written = set(record.written)
    mask = [int(position not in written) for position in range(len(record.output_ids))]
    return _RecordedTurn(
        request_id=record.id,
        response_id=record.response_id,
        session=record.session,
        model=record.model,
        weight_versions=record.weight_versions,
        finish_reason=record.finish_reason,
        ids=ids,
        mask=mask,
        logprobs=_masked_logprobs(record.logprobs, mask),
    )


def _masked_logprobs(recorded: list[float | None] | None, mask: list[int]) -> list[float] | None:
    """None unless every sampled id has one, since a trainer would take a stand-in for the truth."""
    if recorded is None or len(recorded) != len(mask):
        return None
    logprobs = []
    for logprob, is_sampled in zip(recorded, mask, strict=True):
        if not is_sampled:
            logprob = 0.0
        if logprob is None or logprob == UNKNOWN_LOGPROB:
            return None
        logprobs.append(logprob)
    return logprobs


def _empty_sample(episode: str, first: _RecordedTurn) -> Sample:
    return Sample(
        episode=episode,
        session=first.session,
        model=first.model,
        request_ids=[],
        response_ids=[],
        weight_versions=[],
        finish_reason=None,
        ids=[],
        mask=[],
        logprobs=None,
    )


def _extend(sample: Sample, turn: _RecordedTurn) -> None:
    new_ids = array("I", turn.ids[len(sample.ids) * _ID_SIZE :])
    unsampled = len(new_ids) - len(turn.mask)
    sample.ids += new_ids
    sample.mask += [0] * unsampled + turn.mask
    if turn.logprobs is not None:
        sample.logprobs = sample.logprobs or []
        sample.logprobs += [0.0] * unsampled + turn.logprobs
    sample.request_ids.append(turn.request_id)
    sample.response_ids.append(turn.response_id)
    sample.weight_versions += [version for version in turn.weight_versions if version not in sample.weight_versions]
    sample.finish_reason = turn.finish_reason
