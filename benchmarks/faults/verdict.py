"""What a client got, held against what its scenario says."""

import json
import re
from enum import Enum
from itertools import product

from benchmarks.faults.client import Response
from benchmarks.faults.scenario import Scenario
from tests.support.chat import Answer, fold_stream, fold_whole


class Verdict(Enum):
    RIGHT = "exactly right"
    SPLIT = "right, with a token split for llama.cpp"
    LEFT = "client left"
    DOOMED = "explicit error, every attempt made to fail"
    UNLUCKY = "explicit error, out of attempts by chance"
    ORPHANED = "visibly cut, as its gateway was killed"
    WRONG = "wrong"
    TRUNCATED = "silently truncated"
    HUNG = "never ended"


def judge(scenario: Scenario, response: Response | None, prompt_lengths: set[int], splits: list[int]) -> Verdict:
    """`splits` are what the replicas saw: see `Fleet.take_splits`."""
    if response is None:
        return Verdict.HUNG if scenario.patience is None else Verdict.LEFT
    if not response.is_complete:
        return Verdict.TRUNCATED
    try:
        if response.status != 200:
            return _judge_error(scenario, json.loads(response.body)["error"])
        answers = (fold_stream if scenario.is_streamed else fold_whole)(response.body)
    except (AssertionError, LookupError, ValueError):  # not the shape that clients need
        return Verdict.WRONG
    return _judge_answers(scenario, answers, prompt_lengths, splits)


def judge_orphaned(scenario: Scenario, response: Response) -> Verdict:
    """A killed gateway takes its replies with it, but what had come of a stream has to be right."""
    whole_frames, end, _ = response.body.rpartition(b"\n\n")
    if response.status != 200 or not scenario.is_streamed:
        return Verdict.ORPHANED
    frames = (whole_frames + end).replace(b"data: [DONE]\n\n", b"")
    if b'data: {"error"' not in frames:
        frames += b'data: {"error": {"code": "cut"}}\n\n'
    try:
        answers = fold_stream(frames + b"data: [DONE]\n\n")
    except (AssertionError, LookupError, ValueError):
        return Verdict.WRONG
    whole = _parts(scenario.reasoning, scenario.text, _raw_calls(scenario))
    if all(_is_start_of(whole, _parts(answer.reasoning, answer.text, answer.raw_calls)) for answer in answers):
        return Verdict.ORPHANED
    return Verdict.WRONG


def first_turn_of(scenario: Scenario, response: Response) -> tuple[list[str], int]:
    """The ids of a right reply's calls, and its number of tokens."""
    (answer,) = (fold_stream if scenario.is_streamed else fold_whole)(response.body)
    return re.findall(r'"id":"(call_\w+)"', response.body.decode()), answer.usage["completion_tokens"]


def _judge_answers(scenario: Scenario, answers: list[Answer], prompt_lengths: set[int], splits: list[int]) -> Verdict:
    whole = _parts(scenario.reasoning, scenario.text, _raw_calls(scenario))
    given = [_parts(answer.reasoning, answer.text, answer.raw_calls) for answer in answers]
    if len(given) != scenario.choices or not all(_is_start_of(whole, parts) for parts in given):
        return Verdict.WRONG
    if error := answers[0].error:
        return _judge_error(scenario, error)
    if any(parts != whole for parts in given):
        return Verdict.TRUNCATED
    usage = answers[0].usage
    finishes = {answer.finish for answer in answers}
    if finishes != {"tool_calls" if scenario.calls else "stop"} or usage["prompt_tokens"] not in prompt_lengths:
        return Verdict.WRONG
    tokens = len(scenario.reply_ids()) - (scenario.kind == "json")  # such an answer ends with its value
    extra_tokens = usage["completion_tokens"] - tokens * scenario.choices
    if extra_tokens == 0:
        return Verdict.RIGHT
    possible = {sum(each) for each in product([0, *splits], repeat=scenario.choices)}
    return Verdict.SPLIT if extra_tokens in possible else Verdict.WRONG


def _judge_error(scenario: Scenario, error: dict) -> Verdict:
    if error["code"] != "upstream_error":
        return Verdict.WRONG
    return Verdict.DOOMED if scenario.is_doomed else Verdict.UNLUCKY


def _raw_calls(scenario: Scenario) -> list[list[str]]:
    return [[name, json.dumps(arguments, ensure_ascii=False)] for name, arguments in scenario.calls]


def _parts(reasoning: str, text: str, calls: list[list[str]]) -> list[str]:
    return [reasoning, text, *(part for call in calls for part in call)]


def _is_start_of(whole: list[str], parts: list[str]) -> bool:
    """Whether nothing is changed or missing, except at the end."""
    return "\0".join(whole).startswith("\0".join(parts).rstrip("\0"))
