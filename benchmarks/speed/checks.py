"""Whether a gateway did the work: a figure counts only if every reply behind it was right."""

import json
from itertools import count

import msgspec

from benchmarks.speed import BenchError
from benchmarks.speed.workload import TOOL_NAME, Reply


class _Function(msgspec.Struct):
    name: str | None = None
    arguments: str | None = None


class _Call(msgspec.Struct):
    function: _Function


class _Delta(msgspec.Struct):
    reasoning_content: str | None = None
    content: str | None = None
    tool_calls: list[_Call] | None = None


class _Choice(msgspec.Struct):
    delta: _Delta
    finish_reason: str | None = None


class _Chunk(msgspec.Struct):
    choices: list[_Choice]


_decode_chunk = msgspec.json.Decoder(_Chunk).decode


def check_ended(body: bytes, reply: Reply) -> None:
    """All that can be asked of a relay, which leaves the upstream's events as they are."""
    if not body.rstrip().endswith(b"data: [DONE]"):
        raise BenchError(f"a reply of {len(reply)} tokens ends without [DONE]: {body[-300:]!r}")


def check_message(body: bytes, reply: Reply) -> None:
    """Gateways differ in the white space that they keep around markers, so that is let pass."""
    check_ended(body, reply)
    choices = _choices(body)
    deltas = [choice.delta for choice in choices]
    functions = [call.function for delta in deltas for call in delta.tool_calls or ()]
    reasoning = "".join(delta.reasoning_content or "" for delta in deltas)
    _expect("reasoning", reasoning.removeprefix("<think>").strip(), reply.reasoning)  # smg leaves that tag in
    _expect("content", "".join(delta.content or "" for delta in deltas).strip(), reply.content)
    _expect("tool name", "".join(function.name or "" for function in functions), TOOL_NAME if reply.arguments else "")
    if reply.arguments:
        arguments = "".join(function.arguments or "" for function in functions)
        _expect("arguments", _respelled(arguments), json.dumps(reply.arguments))
    finish_reason = "".join(choice.finish_reason or "" for choice in choices)
    _expect("finish reason", finish_reason, "tool_calls" if reply.arguments else "stop")


def _choices(body: bytes) -> list[_Choice]:
    payloads = [line.removeprefix(b"data:") for line in body.splitlines() if line.startswith(b"data:")]
    try:
        return [choice for payload in payloads[:-1] for choice in _decode_chunk(payload).choices]
    except msgspec.DecodeError as error:
        raise BenchError(f"not a stream of chat chunks ({error}): {body[-300:]!r}") from error


def _respelled(arguments: str) -> str:
    try:
        return json.dumps(json.loads(arguments))
    except ValueError:
        return arguments


def _expect(what: str, got: str, wanted: str) -> None:
    if got != wanted:
        at = next(at for at in count() if got[at : at + 1] != wanted[at : at + 1])
        raise BenchError(f"wrong {what} from character {at}: {got[at : at + 60]!r}, not {wanted[at : at + 60]!r}")
