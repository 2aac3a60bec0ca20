"""How often a real model's calls are right and valid: through its server's own chat route, and through tokenweir.

The questions and answers are those of the Berkeley Function Calling Leaderboard (Apache-2.0, by the Gorilla project).
They are read from its `bfcl-eval` package, which is downloaded on first use.
"""

import json
import random
import re
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import permutations
from pathlib import Path
from typing import Annotated

import httpx
import jsonschema
import typer
from typer import Argument, Option

from tests.support.gateway import gateway_process

PACKAGE = "bfcl-eval==2026.3.23"
DOWNLOADS = Path(sys.prefix, "bfcl")
SETS = ("live_simple", "live_multiple", "multiple", "parallel")
MAX_TOKENS = 384
JSON_TYPES = {"dict": "object", "float": "number", "tuple": "array"}


@dataclass(frozen=True)
class Question:
    """`answers` has an entry for each call that is due: its name, and the values that each argument may have."""

    id: str
    messages: list
    functions: list
    answers: list


@dataclass(frozen=True)
class Verdict:
    """What became of one question. A call is a name and its arguments, which stay text if they are not JSON."""

    calls: list
    finish: str
    is_right: bool
    is_invalid: bool


def leaderboard_wheel():
    if not list(DOWNLOADS.glob("*.whl")):
        command = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", DOWNLOADS, PACKAGE]
        subprocess.run(command, check=True)
    return next(DOWNLOADS.glob("*.whl"))


def load_questions(count):
    questions = []
    with zipfile.ZipFile(leaderboard_wheel()) as wheel:

        def rows(path):
            return [json.loads(line) for line in wheel.read(f"bfcl_eval/data/{path}").splitlines() if line.strip()]

        for name in SETS:
            answers = {row["id"]: row["ground_truth"] for row in rows(f"possible_answer/BFCL_v4_{name}.json")}
            for row in random.Random(0).sample(rows(f"BFCL_v4_{name}.json"), count // len(SETS)):
                due = [(plain_name(key), values) for call in answers[row["id"]] for key, values in call.items()]
                questions.append(Question(row["id"], row["question"][0], list(map(as_function, row["function"])), due))
    return questions


def plain_name(name):
    return name.replace(".", "_")


def as_function(given):
    return {**given, "name": plain_name(given["name"]), "parameters": as_json_schema(given["parameters"])}


def as_json_schema(schema):
    """The leaderboard names its types as Python does."""
    converted = {key: value for key, value in schema.items() if (key, value) != ("type", "any")}
    if "type" in converted:
        converted["type"] = JSON_TYPES.get(schema["type"], schema["type"])
    if "items" in schema:
        converted["items"] = as_json_schema(schema["items"])
    if "properties" in schema:
        converted["properties"] = {key: as_json_schema(value) for key, value in schema["properties"].items()}
    return converted


def is_same(value, wanted):
    """As on the leaderboard, strings are compared without their case, spaces and punctuation."""
    if isinstance(wanted, dict):
        return has_allowed_values(value, wanted)
    if isinstance(wanted, list):
        return isinstance(value, list) and len(value) == len(wanted) and all(map(is_same, value, wanted))
    if isinstance(wanted, str) and isinstance(value, str):
        return re.sub(r"[ ,./\-_*^]", "", value).lower() == re.sub(r"[ ,./\-_*^]", "", wanted).lower()
    return value == wanted and isinstance(value, bool) == isinstance(wanted, bool)


def has_allowed_values(arguments, allowed):
    """An empty string among the allowed values means that the argument may be left out."""
    if not isinstance(arguments, dict) or arguments.keys() - allowed.keys():
        return False
    options = {key: values if isinstance(values, list) else [values] for key, values in allowed.items()}
    return all(any(is_same(arguments.get(key, ""), value) for value in values) for key, values in options.items())


def is_right(calls, answers):
    def matches(call, answer):
        return call[0] == answer[0] and has_allowed_values(call[1], answer[1])

    return len(calls) == len(answers) and any(all(map(matches, order, answers)) for order in permutations(calls))


def is_valid(call, functions):
    schemas = [function["parameters"] for function in functions if function["name"] == call[0]]
    return bool(schemas) and jsonschema.Draft202012Validator(schemas[0]).is_valid(call[1])


def parsed(arguments):
    try:
        return json.loads(arguments)
    except ValueError:
        return arguments


def ask(url, model, is_strict, question):
    flag = {"strict": True} if is_strict else {}
    tools = [{"type": "function", "function": function | flag} for function in question.functions]
    body = {"model": model, "messages": question.messages, "tools": tools, "parallel_tool_calls": True}
    body |= {"temperature": 0, "max_tokens": MAX_TOKENS}
    response = httpx.post(f"{url}/v1/chat/completions", json=body, timeout=3600, trust_env=False)
    if not response.is_success:
        return Verdict([], f"HTTP {response.status_code}: {response.text[:200]}", False, False)
    choice = response.json()["choices"][0]
    made = [call["function"] for call in choice["message"].get("tool_calls") or ()]
    calls = [(call["name"], parsed(call["arguments"])) for call in made]
    is_finished = choice["finish_reason"] != "length"
    is_invalid = is_finished and not all(is_valid(call, question.functions) for call in calls)
    return Verdict(calls, choice["finish_reason"], is_finished and is_right(calls, question.answers), is_invalid)


def main(
    url: Annotated[str, Argument(help="The model server. Its own chat route has to parse calls.")],
    tokenizer: Annotated[str | None, Option(help="A hub id or folder, if the server does not name one.")] = None,
    questions: Annotated[int, Option(help="How many, evenly from four sets.")] = 200,
    parallel: Annotated[int, Option(help="Questions in progress at once.")] = 1,
    details: Annotated[Path | None, Option(help="A file for each question's calls, as JSON lines.")] = None,
):
    """Ask each question three ways, and print a table."""
    asked = load_questions(questions)
    url = url.rstrip("/").removesuffix("/v1")
    options = ["--upstream", url, *(["--model", tokenizer] if tokenizer else [])]
    with gateway_process(*options) as plain, gateway_process(*options) as strict, ThreadPoolExecutor(parallel) as pool:
        model = plain.get("/v1/models").json()["data"][0]["id"]
        ways = {
            "The server's own route": (partial(ask, url, model, False), None),
            "tokenweir": (partial(ask, plain.url, model, False), plain),
            "tokenweir, strict": (partial(ask, strict.url, model, True), strict),
        }
        # One question goes all three ways in a row, so that the server has its prompt cached.
        rows = list(pool.map(lambda question: {way: put(question) for way, (put, _) in ways.items()}, asked))
        print("| Way | Right | Valid, of replies with calls | Cut off | Errors | Upstream requests per reply |")
        print("|---|---|---|---|---|---|")
        for way, (_, gateway) in ways.items():
            requests = gateway.metric("upstream_requests_total") if gateway else len(rows)
            print(table_row(way, [row[way] for row in rows], requests))
    if details:
        lines = (
            {"id": question.id, "due": question.answers, **{way: vars(verdict) for way, verdict in row.items()}}
            for question, row in zip(asked, rows, strict=True)
        )
        details.write_text("".join(f"{json.dumps(line)}\n" for line in lines))


def table_row(way, verdicts, requests):
    def share(count, total):
        return f"{count} of {total} ({count / max(total, 1):.1%})"

    with_calls = [verdict for verdict in verdicts if verdict.calls and verdict.finish != "length"]
    cells = [
        way,
        share(sum(verdict.is_right for verdict in verdicts), len(verdicts)),
        share(sum(not verdict.is_invalid for verdict in with_calls), len(with_calls)),
        sum(verdict.finish == "length" for verdict in verdicts),
        sum(verdict.finish.startswith("HTTP") for verdict in verdicts),
        f"{requests / len(verdicts):.2f}",
    ]
    return f"| {' | '.join(map(str, cells))} |"


if __name__ == "__main__":
    typer.run(main)
