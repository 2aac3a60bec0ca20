"""How many of real models' published replies are right as written, and as tokenweir reads them. No model is run.

The replies are those of Llama-3.1-8B-Instruct and Qwen3-8B to the Berkeley Function Calling Leaderboard, published by
aaronwu901225main in a fork of Gorilla (Apache-2.0). The leaderboard's own checker scores them. Both are downloaded on
first use.
"""

import json
import re
import subprocess
import sys
import tempfile
import zipfile
from collections import Counter
from dataclasses import dataclass
from hashlib import sha256
from types import SimpleNamespace
from typing import Annotated

import typer
from typer import Option

from benchmarks.accuracy import DOWNLOADS, leaderboard_wheel, parsed
from tests.formats.reading import reader
from tokenweir.decoding.events import fold

REPOSITORY = "https://github.com/aaronwu901225main/gorilla"
COMMIT = "ef6d9b060e8e3eb7426e77ab860c7719edaa5115"
CATEGORIES = ("simple", "multiple", "parallel", "parallel_multiple")
RESULT_FILE = re.compile(rf"(?P<folder>.*)/BFCL_v\d_(?:live_)?(?:{'|'.join(CATEGORIES)})_result\.json")
NUMBER_IN_ID = re.compile(r"_(\d+)(?:-\d+-\d+)?$")


@dataclass(frozen=True)
class Model:
    """A model whose replies are replayed. `digest` tells those replies from any other run's in the repository."""

    name: str
    format: str
    digest: str
    right_through_vllm: int  # of the same replies, through vLLM 0.36.0's parsers, not streamed


MODELS = (
    Model("Llama-3.1-8B-Instruct", "llama3", "a6d6648b7fe388c7", 808),
    Model("Qwen3-8B", "hermes", "866e2bd44008bdc4", 1018),
)


def digest(outputs):
    answers = {id: output.rpartition("</think>")[2].strip() for id, output in outputs.items()}
    return sha256(json.dumps(answers, sort_keys=True).encode()).hexdigest()[:16]


def download(repository, commit):
    """Each model's outputs by the question's id. Of the repository's files, only those are fetched."""
    with tempfile.TemporaryDirectory() as clone:

        def git(*arguments):
            return subprocess.run(["git", "-C", clone, *arguments], check=True, stdout=subprocess.PIPE).stdout.decode()

        git("init", "--quiet")
        git("remote", "add", "origin", repository)
        git("fetch", "--quiet", "--depth=1", "--filter=blob:none", "origin", commit)
        folders = {}
        for path in git("ls-tree", "-r", "-z", "--name-only", commit).split("\0"):
            if found := RESULT_FILE.fullmatch(path):
                folders.setdefault(found["folder"], []).append(path)

        def runs_of(model):
            for folder, paths in folders.items():
                if model.name.lower() in folder.lower():
                    yield outputs_in(git("show", f"{commit}:{path}") for path in paths)

        return {model.name: measured_run(model, runs_of(model)) for model in MODELS}


def measured_run(model, runs):
    """The run that the documented figures come from or, failing that, the fullest."""
    fullest = {}
    for outputs in runs:
        if digest(outputs) == model.digest:
            return outputs
        fullest = max(fullest, outputs, key=len)
    if not fullest:
        sys.exit(f"the repository has no replies of {model.name}")
    return fullest


def outputs_in(files):
    """The even-numbered replies, as the model wrote them."""
    outputs = {}
    for file in files:
        for row in map(json.loads, filter(str.strip, file.split("\n"))):
            if int(NUMBER_IN_ID.search(row["id"])[1]) % 2:
                continue
            output = row["result"]
            if reasoning := row.get("reasoning_content"):  # which the leaderboard stores apart
                output = f"<think>\n{reasoning}\n</think>\n\n{output}"
            outputs[re.sub(r"^simple_(?=\d)", "simple_python_", row["id"])] = output
    return outputs


def load_outputs(repository, commit):
    file = DOWNLOADS / f"outputs-{commit}.json"
    if not file.exists():
        try:
            outputs = download(repository, commit)
        except (OSError, subprocess.CalledProcessError) as error:
            sys.exit(f"git could not fetch the replies from {repository}: {error}")
        file.write_text(json.dumps(outputs))
    return json.loads(file.read_text())


class Leaderboard:
    """The leaderboard's questions and checker, straight from its wheel, whose dependencies are not needed."""

    def __init__(self):
        wheel = leaderboard_wheel()
        sys.path.append(str(wheel))
        # Its table of models imports every vendor's client. The checker only asks it whether names keep their dots.
        models = {"any": SimpleNamespace(underscore_to_dot=False)}
        sys.modules["bfcl_eval.constants.model_config"] = SimpleNamespace(MODEL_CONFIG_MAPPING=models)
        from bfcl_eval.constants.enums import Language
        from bfcl_eval.constants.type_mappings import GORILLA_TO_OPENAPI
        from bfcl_eval.eval_checker.ast_eval.ast_checker import ast_checker

        self._check = ast_checker
        self._language = Language.PYTHON
        self._types = GORILLA_TO_OPENAPI
        self._questions = {}
        with zipfile.ZipFile(wheel) as files:
            for path in files.namelist():
                if re.search(r"data/(possible_answer/)?BFCL_v4_(live_)?(simple|multiple|parallel)\w*\.json", path):
                    for row in map(json.loads, files.read(path).splitlines()):
                        self._questions.setdefault(row["id"], {}).update(row)

    def tools(self, id):
        functions = self._questions[id]["function"]
        return [function | {"parameters": self._json_schema(function["parameters"])} for function in functions]

    def is_right(self, id, calls):
        if not all(isinstance(arguments, dict) for _, arguments in calls):
            return False
        question = self._questions[id]
        given = [{name: arguments} for name, arguments in calls]
        category = id.rpartition("_")[0]
        verdict = self._check(question["function"], given, question["ground_truth"], self._language, category, "any")
        return verdict["valid"]

    def _json_schema(self, schema):
        schema = dict(schema)
        if "type" in schema:
            schema["type"] = self._types[schema["type"]]
        if "items" in schema:
            schema["items"] = self._json_schema(schema["items"])
        if "properties" in schema:
            schema["properties"] = {key: self._json_schema(value) for key, value in schema["properties"].items()}
        return schema


def as_written(output):
    """The calls that a JSON parser finds between Hermes' tags, or between Llama's semicolons."""
    text = output.rpartition("</think>")[2].removeprefix("<|python_tag|>").strip()
    try:
        objects = [json.loads(body) for body in re.findall(r"<tool_call>(.*?)(?:</tool_call>|\Z)", text, re.DOTALL)]
        if text.startswith("{"):
            while text:
                found, end = json.JSONDecoder().raw_decode(text)
                objects.append(found)
                text = text[end:].lstrip().removeprefix(";").lstrip()
        return [(call["name"], call.get("arguments", call.get("parameters"))) for call in objects]
    except (ValueError, LookupError, TypeError):
        return []


def as_decoded(output, format, tools):
    """The calls that the gateway's decoder gives by default. Nothing is mended, since there is no model to ask."""
    decoder = reader(format).decoder(tools=tools)
    turn = fold(decoder.feed(reader(format).encode(output)) + decoder.finish())
    return [(call.name, parsed(call.arguments)) for call in turn.calls]


def score(model, outputs, leaderboard):
    counts = Counter(replies=len(outputs))
    for id, output in outputs.items():
        was_right = leaderboard.is_right(id, as_written(output))
        is_right = leaderboard.is_right(id, as_decoded(output, model.format, leaderboard.tools(id)))
        counts.update(written=int(was_right), decoded=int(is_right), harmed=int(was_right and not is_right))
    return counts


def main(
    repository: Annotated[str, Option(help="Where the replies are: a URL, or the path of a clone.")] = REPOSITORY,
    commit: Annotated[str, Option(help="The commit that holds them.")] = COMMIT,
):
    """Read each published reply, and print a table. The exit status is 1 if a right reply was made wrong."""
    leaderboard = Leaderboard()
    outputs = load_outputs(repository, commit)
    print("| Model | Replies | Right as written | Through vLLM's parsers | Through tokenweir | Made wrong |")
    print("|---|---|---|---|---|---|")
    harmed = 0
    for model in MODELS:
        counts = score(model, outputs[model.name], leaderboard)
        vllm = "not measured on these replies"
        if digest(outputs[model.name]) == model.digest:
            vllm = model.right_through_vllm
        cells = [model.name, counts["replies"], counts["written"], vllm, counts["decoded"], counts["harmed"]]
        print(f"| {' | '.join(map(str, cells))} |")
        harmed += counts["harmed"]
    raise typer.Exit(int(harmed > 0))


if __name__ == "__main__":
    typer.run(main)
