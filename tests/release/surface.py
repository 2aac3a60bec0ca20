"""What a version of tokenweir offers, observed from outside and written down as plain data.

Each release has a folder here. Its `given` holds what a user of that release wrote: requests, a config, formats and a
program. Its `offered` holds what the release made of them, and is never edited. To add a release, write its `given`
(a copy of the last one, plus what is new), and run this file on a checkout of that release:

    PYTHONPATH=CHECKOUT/app:CHECKOUT python tests/release/surface.py tests/release/VERSION
"""

import inspect
import json
import os
import re
import runpy
import sys
import tempfile
from contextlib import redirect_stdout
from importlib.metadata import entry_points
from io import StringIO
from pathlib import Path
from unittest.mock import patch

import typer.main
import yaml
from prometheus_client.parser import text_string_to_metric_families
from typer.testing import CliRunner

import tokenweir
from tests.support.chat_model import write_chat_folder
from tests.support.fake_server import FakeServer, Fault
from tests.support.gateway import gateway_process, wait_until
from tokenweir.config_source import load_config  # not public, but nothing else shows a setting's value

RANDOM_ID = re.compile(r"\b([a-z]+[-_])[0-9A-Za-z]{20,}\b")
CHANGING_NUMBERS = {"created", "created_at", "completed_at", "sequence_number", "seconds"}
CHANGING_HEADERS = {"date", "content-length", "x-request-id", "request-id"}
STREAMED_FIELDS = {"content", "reasoning_content", "reasoning", "arguments", "delta", "text", "thinking"}
STREAMED_FIELDS |= {"partial_json", "token_ids", "tokens", "token_logprobs", "top_logprobs", "text_offset"}


def read_yaml(file):
    return yaml.safe_load(file.read_text(encoding="utf-8"))


def write_json(file, data):
    """One line for each frame, flag or setting, so that a change shows as a small diff."""

    def spell(value, indent):
        line = json.dumps(value, ensure_ascii=False)
        if not isinstance(value, dict | list) or len(line) <= 100 or len(indent) > 4:
            return line
        inner = indent + "  "
        if isinstance(value, list):
            return "[\n" + ",\n".join(inner + spell(item, inner) for item in value) + f"\n{indent}]"
        members = [f"{inner}{json.dumps(key)}: {spell(item, inner)}" for key, item in value.items()]
        return "{\n" + ",\n".join(members) + f"\n{indent}}}"

    file.write_text(spell(data, "") + "\n", encoding="utf-8")


def steady(value):
    """The value, with a star for whatever differs from run to run."""
    if isinstance(value, dict):
        return {key: "*" if key in CHANGING_NUMBERS and item else steady(item) for key, item in value.items()}
    if isinstance(value, list):
        return [steady(item) for item in value]
    return RANDOM_ID.sub(r"\1*", value) if isinstance(value, str) else value


def commands(given, model):
    """The flags of each command, and what `check` and `parse` answer."""
    app = entry_points(group="console_scripts")["tokenweir"].load()
    found = {}
    for name, command in typer.main.get_command(app).commands.items():
        arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
        found[name] = {f"argument {at}": {"required": argument.required} for at, argument in enumerate(arguments, 1)}
        for option in command.params:
            if option not in arguments:
                traits = {"takes a value": not option.is_flag, "repeats": option.multiple, "required": option.required}
                traits |= {"variable": option.envvar} if option.envvar else {}
                found[name] |= dict.fromkeys(option.opts + option.secondary_opts, traits)
    output = '<think>\nHm.\n</think>\n\nSure.\n<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'
    tools = str(given / "tools.json")
    parsed = CliRunner().invoke(app, ["parse", str(model), "--text", "--tools", tools], input=output)
    found["parse"]["prints"] = steady(json.loads(parsed.stdout))
    found["check"]["exits"] = {
        "fully served": CliRunner().invoke(app, ["check", str(model)]).exit_code,
        "no such folder": CliRunner().invoke(app, ["check", str(model / "absent")]).exit_code,
    }
    return found


def settings(given, model):
    """The defaults, and what is read from a file with every key and from every variable."""

    def read(file, variables):
        with patch.dict(os.environ, variables):
            dumped = load_config(file).model_dump_json()
        return json.loads(dumped.replace(str(given), "GIVEN"))

    places = {"MODEL": "some/model", "UPSTREAM": "http://127.0.0.1:8000"}
    return {
        "no file": read(None, {})["models"][0]["tokenizer"],
        "defaults": read(given / "least.yaml", {}),
        "every key": read(given / "config.yaml", places),
        "every variable": read(given / "least.yaml", read_yaml(given / "variables.yaml"))["server"],
    }


def exports(given, model):
    """How each exported name and each documented member can be called."""

    def parameters(function):
        found = {}
        for position, parameter in enumerate(inspect.signature(function).parameters.values()):
            if parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
                found[parameter.kind.description] = {}
                continue
            found[parameter.name] = {} if parameter.kind is parameter.KEYWORD_ONLY else {"position": position}
            if parameter.default is not parameter.empty:
                found[parameter.name]["default"] = repr(parameter.default)
        required = [name for name, traits in found.items() if "default" not in traits and "variadic" not in name]
        return {"parameters": found, "required": required}

    found = {name: {} for name in tokenweir.__all__}
    for path in read_yaml(given / "callables.yaml"):
        owner, _, member = path.partition(".")
        exported = getattr(tokenweir, owner)
        found[path] = parameters(getattr(exported, member) if member else exported)
    return found


def program(given, model):
    """What a program that uses the Python API prints."""
    with patch.object(sys, "argv", ["program.py", str(model)]), redirect_stdout(StringIO()) as printed:
        runpy.run_path(str(given / "program.py"), run_name="__main__")
    return printed.getvalue().splitlines()


def formats(given, model):
    """What is read from an output in each format that an operator wrote."""
    tools = json.loads((given / "tools.json").read_text())
    found = {}
    for name, case in read_yaml(given / "formats.yaml").items():
        loaded = tokenweir.load_model(model, format=case["format"])
        decoder = loaded.decoder(loaded.render([{"role": "user", "content": "Hello"}], tools))
        parts = []
        for event in decoder.feed(loaded.encode(case["output"])) + decoder.finish():
            kind = type(event).__name__
            if not parts or parts[-1][0] != kind:
                parts.append([kind, ""])
            parts[-1][1] += getattr(event, "text", "") + getattr(event, "name", "") + getattr(event, "outcome", "")
        found[name] = [[kind, json.loads(text) if kind == "CallArguments" else text] for kind, text in parts]
    return found


def http(given, model):
    """The routes, answers and metrics of a gateway that is started with flags."""
    with FakeServer("vllm", model) as server:
        flags = ["--model", model, "--upstream", server.url, "--upstream-key", "secret", "--host", "127.0.0.1"]
        server.api_key = "secret"
        with gateway_process(*flags) as client:
            found = _answers(client, server, read_yaml(given / "requests.yaml")["with flags"])
            return found | {"routes": _routes(client), "metrics": _metrics(client)}


def configured(given, model):
    """The answers and the log of a gateway that is started from a file with every key."""
    with FakeServer("vllm", model) as server:
        server.api_key = "secret"
        variables = os.environ | {"MODEL": str(model), "UPSTREAM": server.url}
        with gateway_process("--config", given / "config.yaml", env=variables) as client:
            found = _answers(client, server, read_yaml(given / "requests.yaml")["with every key"])
            line = wait_until(lambda: re.search(r'.*"logged".*\n', client.output()))
            return found | {"log": dict.fromkeys(json.loads(line[0]), "*")}


def _answers(client, server, cases):
    return {name: _answer(client, server, case) for name, case in cases.items()}


def _answer(client, server, case):
    server.says(case.get("model writes", "Hi there."))
    server.pause = case.get("pause", 0)
    server.faults = [Fault(*fault) for fault in case.get("faults", ())]
    method, path = case["ask"].split()
    server.answers = {path: lambda _: case["server answers"]} if "server answers" in case else {}
    response = client.request(method, path, json=case.get("body"), headers=case.get("headers"))
    headers = {name: "*" if name in CHANGING_HEADERS else value for name, value in response.headers.items()}
    found = {"status": response.status_code, "headers": {name: headers[name] for name in headers if name != "server"}}
    if case.get("only headers"):
        return found | {"headers": {name: response.headers.get(name) for name in case["only headers"]}}
    if response.headers["content-type"].startswith("text/event-stream"):
        return found | {"frames": _frames(response.text)}
    return found | {"body": _without_wording(steady(response.json()))}


def _without_wording(value):
    """An error's message may get better."""
    if not isinstance(value, dict):
        return value
    is_error = isinstance(value.get("message"), str)
    return {key: "*" if is_error and key == "message" else _without_wording(item) for key, item in value.items()}


def _frames(stream):
    """A stream's frames, with each run of deltas as one, since timing decides where they are cut."""
    frames = []
    for text in stream.removesuffix("\n\n").split("\n\n"):
        frame = dict(line.split(": ", 1) for line in text.split("\n"))
        if "" in frame:  # a ping
            continue
        if frame["data"] != "[DONE]":
            frame["data"] = _without_wording(steady(json.loads(frame["data"])))
        if frames and _outline(frames[-1]) == _outline(frame):
            frames[-1] = _joined(frames[-1], frame)
        elif frames and (ids := _ids_without_text(frame)):
            frames[-1]["data"]["choices"][0].setdefault("token_ids", []).extend(ids)
        else:
            frames.append(frame)
    return frames


def _ids_without_text(frame):
    """Such ids have a frame of their own only if they came in a later read than the text before them."""
    match frame["data"]:
        case {"choices": [{"delta": delta, "finish_reason": None, "token_ids": ids}]} if not delta:
            return ids
    return None


def _is_streamed(key, value):
    return key in STREAMED_FIELDS and isinstance(value, str | list)


def _outline(value):
    if isinstance(value, dict):
        return {key: "" if _is_streamed(key, item) else _outline(item) for key, item in value.items()}
    return [_outline(item) for item in value] if isinstance(value, list) else value


def _joined(first, second, key=None):
    if _is_streamed(key, first):
        return first + second
    if isinstance(first, dict):
        return {key: _joined(item, second[key], key) for key, item in first.items()}
    return list(map(_joined, first, second)) if isinstance(first, list) else first


def _routes(client):
    """Each route in `/openapi.json`, with the fields of its body."""
    document = client.get("/openapi.json").json()
    found = {}
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            schema = operation["requestBody"]["content"]["application/json"]["schema"] if method == "post" else {}
            if "$ref" in schema:
                schema = document["components"]["schemas"][schema["$ref"].rpartition("/")[2]]
            found[f"{method.upper()} {path}"] = dict.fromkeys(schema.get("properties", ()), "*")
    return found


def _metrics(client):
    """Each metric's type and labels, and the values that its labels have taken."""
    found = {}
    for family in text_string_to_metric_families(client.get("/metrics").text):
        if family.name.startswith("tokenweir_") and not family.name.endswith("_created"):
            labels = {}
            for sample in family.samples:
                for label, value in sample.labels.items():
                    labels.setdefault(label, {})[re.sub(r":\d+$", ":*", value)] = "*"
            found[family.name] = {"type": family.type, "labels": labels}
    return found


SUBJECTS = (commands, settings, exports, program, formats, http, configured)

if __name__ == "__main__":
    release = Path(sys.argv[1]).resolve()
    print(f"observing {Path(tokenweir.__file__).parent}")
    with tempfile.TemporaryDirectory() as folder:
        write_chat_folder(Path(folder))
        for subject in SUBJECTS:
            write_json(release / "offered" / f"{subject.__name__}.json", subject(release / "given", Path(folder)))
