"""Reading files of records for training. They may be huge, compressed, joined, or cut short by a crash."""

import codecs
import gzip
import re
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, BinaryIO

import msgspec
from rich.progress import Progress

from tokenweir.errors import SetupError
from tokenweir.records import VERSION

Report = Callable[[str], None]
_Index = Annotated[int, msgspec.Meta(ge=0, lt=2**32)]
_RECORD_START = re.compile(rb'(?=\{"version": ?\d+, ?"id":)')


class _RecordedCall(msgspec.Struct):
    id: str = ""


class _RecordedMessage(msgspec.Struct):
    tool_calls: list[_RecordedCall] | None = None


class _Versioned(msgspec.Struct):
    version: int


class TrainingRecord(_Versioned, kw_only=True):
    """Those fields of a `Record` that training needs."""

    id: str
    choice: int = 0
    time: float = 0
    model: str = ""
    key: str = ""
    prompt_ids: list[_Index]
    reused: list[tuple[_Index, _Index]] = []
    output_ids: list[_Index]
    written: list[_Index]
    logprobs: list[float | None] | None = None
    exact: bool
    message: _RecordedMessage | None = None
    finish_reason: str | None = None
    response_id: str = ""
    name: str = ""
    continues: str | None = None
    episode: str = ""
    session: str | None = None
    weight_versions: list[str] = []


_decode_record = msgspec.json.Decoder(TrainingRecord).decode


def records_in(file: Path, report: Report, progress: Progress) -> Iterator[TrainingRecord]:
    """The records in a file, or for `-` in standard input. `report` is told of each that is left out."""
    name = str(file)
    if name == "-":
        name = "standard input"
    try:
        for number, line in enumerate(_lines_of(file, progress), 1):
            # A machine that loses power may leave zeros in place of what it had not written yet.
            line = line.removeprefix(codecs.BOM_UTF8).strip(b"\0 \t\r\n")
            if line:
                yield from _read_line(line, f"{name}, line {number}", report)
    except EOFError:
        report(f"{name} was cut short, so its last line is left out")
    except (OSError, zlib.error) as error:
        raise SetupError(f"{name} cannot be read: {getattr(error, 'strerror', None) or error}") from None


def _lines_of(file: Path, progress: Progress) -> Iterator[bytes]:
    with ExitStack() as stack:
        stream: BinaryIO = sys.stdin.buffer
        size = None  # a pipe has none
        if str(file) != "-":
            stream = stack.enter_context(file.open("rb"))
            size = file.stat().st_size or None
        lines: Iterable[bytes] = stream
        if file.suffix == ".gz":
            lines = stack.enter_context(gzip.open(stream))
        task = progress.add_task("Reading records", total=size)
        for line in lines:
            yield line
            if size:
                progress.update(task, completed=stream.tell())
        progress.remove_task(task)


def _read_line(line: bytes, place: str, report: Report) -> Iterator[TrainingRecord]:
    """A record that was cut is reported. A line that never was one is an error."""
    try:
        yield _read_record(line, place)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        # Two braces are what a record makes of one that was cut after its first byte.
        looks_like_one = line == b"{" or line.startswith((b'{"', b'{{"'))
        if not looks_like_one or _is_json(line):
            raise SetupError(f"{place} is not a record, which is one line of JSON in UTF-8: {error}") from None
        # After a crash, the next record is appended to what there is of the last. `cat` may join two lines as well.
        parts = list(filter(None, _RECORD_START.split(line)))
        if len(parts) == 1:
            report(f"{place} was cut or damaged, so a record is left out ({error})")
            return
        for part in parts:
            yield from _read_line(part, place, report)


def _is_json(line: bytes) -> bool:
    try:
        msgspec.json.decode(line)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return False
    return True


def _read_record(line: bytes, place: str) -> TrainingRecord:
    try:
        record = _decode_record(line)
    except msgspec.ValidationError:
        _check_version(msgspec.json.decode(line, type=_Versioned), place)
        raise
    _check_version(record, place)
    return record


def _check_version(record: _Versioned, place: str) -> None:
    if record.version > VERSION:
        raise SetupError(f"{place} has a record of version {record.version}, which needs a newer tokenweir")
