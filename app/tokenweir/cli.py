"""The `tokenweir` command."""

import asyncio
import json
import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import entry_points, version
from ipaddress import ip_address
from pathlib import Path
from textwrap import indent
from typing import Annotated, Any

import typer
from typer import Argument, Option

from tokenweir.api.chat.encoder import chat_message
from tokenweir.api.chat.request import ToolList
from tokenweir.api.defaults import check_defaults
from tokenweir.api.wire import parse as parse_json
from tokenweir.checkup import try_models
from tokenweir.codec import Codec
from tokenweir.config import DEFAULT_MODEL, Config, ModelConfig
from tokenweir.config_source import ConfigSource, load_config, model_config
from tokenweir.episodes import episodes
from tokenweir.errors import SetupError, TokenweirError
from tokenweir.formats.definitions import format_as_yaml
from tokenweir.inspector.terminal import print_findings, print_tokens
from tokenweir.inspector.token_view import output_ids, read_output, replay
from tokenweir.launch import launch
from tokenweir.model.source import read_text
from tokenweir.model.template import ChatTemplate as Template
from tokenweir.records import Record, read_records
from tokenweir.routing.loading import codec_from_source
from tokenweir.server.access import Keys, check_lending
from tokenweir.server.telemetry import start_logging

log = logging.getLogger(__name__)

app = typer.Typer(
    help="An OpenAI-compatible streaming gateway: token ids in, exact chat deltas out.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

Source = Annotated[str, Argument(metavar="MODEL", help="A hub id or a folder.")]
ChatTemplate = Annotated[Path | None, Option(help="A template file that replaces the model's own.")]
Revision = Annotated[str | None, Option(help="A branch, tag or commit on the hub.")]
UpstreamKey = Annotated[str | None, Option(envvar="TOKENWEIR_UPSTREAM_KEY", help="The server's API key.")]
C1_CONTROL = re.compile("[\\x7f-\\x9f]")  # JSON lets them stand, and a terminal may obey them


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"tokenweir {version('tokenweir')}")
        raise typer.Exit


@app.callback()
def _common_options(
    _: Annotated[bool, Option("--version", help="Show the version.", callback=_print_version, is_eager=True)] = False,
) -> None:
    pass


@app.command()
def serve(
    model: Annotated[
        str | None, Option(help="A hub id or folder: the model to run, or the upstream's tokenizer.")
    ] = None,
    upstream: Annotated[list[str] | None, Option(help="A model server's URL. Repeat it for replicas.")] = None,
    upstream_key: UpstreamKey = None,
    chat_template: ChatTemplate = None,
    revision: Revision = None,
    config: Annotated[Path | None, Option(help="A YAML file of settings and models.")] = None,
    host: Annotated[str | None, Option(help="The address to listen on.", show_default="127.0.0.1")] = None,
    port: Annotated[int | None, Option(help="The port to listen on.", show_default="8400")] = None,
) -> None:
    """Serve a model server's models, or a small model on the embedded engine."""
    with _one_line_errors():
        if config and (model or upstream or chat_template or revision):
            raise SetupError("with --config, the models are set in that file: leave out the flags that describe one")
        if not model and not upstream:
            model = DEFAULT_MODEL
        entry = None
        if not config:
            entry = {
                "tokenizer": model or None,
                "upstreams": [{"url": url, "api_key": upstream_key} for url in upstream or ()],
                "chat_template": chat_template,
                "revision": revision,
            }
        source = ConfigSource(config, {"host": host, "port": port}, entry)
        start_logging(source.load().server.log_format)
        _drop_missing_propagators()
        from tokenweir.server.process import Process  # only now, since FastAPI loads the propagators on import

        process = Process(source)
    if not process.run():
        raise typer.Exit(2)


def _drop_missing_propagators() -> None:
    """A cluster often names some for all its pods, and OpenTelemetry cannot be imported if one is not installed."""
    installed = entry_points(group="opentelemetry_propagator").names
    kept = []
    for name in os.environ.pop("OTEL_PROPAGATORS", "").lower().replace(",", " ").split():
        if name in installed or name == "none":
            kept.append(name)
        else:
            known = ", ".join(sorted(installed))
            log.warning("OTEL_PROPAGATORS names `%s`, which is not installed. These are: %s", name, known)
    if kept:
        os.environ["OTEL_PROPAGATORS"] = ",".join(kept)


@app.command()
def check(
    model: Annotated[str | None, Argument(metavar="MODEL", help="A hub id or a folder.")] = None,
    chat_template: ChatTemplate = None,
    revision: Revision = None,
    format: Annotated[str, Option(help="A built-in format to try in place of the one that is found.")] = "auto",
    upstream: Annotated[str | None, Option(help="A model server's URL: ask the live model too.")] = None,
    upstream_key: UpstreamKey = None,
    config: Annotated[Path | None, Option(help="Only validate this file of settings.")] = None,
) -> None:
    """Show the format that a model gets, and why. The exit status is 0 if it is fully served.

    With --upstream, it is 0 if an agent can rely on the model's real output.
    """
    entry = {"tokenizer": model, "chat_template": chat_template, "revision": revision, "format": format}
    with _one_line_errors():
        if bool(config) == bool(model or upstream):
            raise SetupError("give a MODEL, --upstream URL or both; or else --config FILE")
        if config:
            is_sound = _check_config(config)
        elif upstream:
            start_logging("text", logging.WARNING)
            live = load_config(model=entry | {"upstreams": [{"url": upstream, "api_key": upstream_key}]})
            is_sound = asyncio.run(_check_live(live))
        else:
            codec = codec_from_source(str(model), model_config(entry))
            _print_recognition(str(model), codec)
            is_sound = codec.recognition.is_fully_served
    if not is_sound:
        raise typer.Exit(1)


def _check_config(file: Path) -> bool:
    config = load_config(file)
    Keys(config.server)
    check_defaults(config)
    if not _is_loopback(config.server.host):
        check_lending(config)
    for model in config.models:
        if model.chat_template:
            Template(read_text(model.chat_template), {})
    print(f"{file} is valid")
    return True


def _is_loopback(host: str) -> bool:
    """By its spelling alone, since the file may be meant for another machine."""
    try:
        return ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _print_recognition(name: str, codec: Codec) -> None:
    recognition = codec.recognition
    verdict = "not fully served"
    if recognition.is_fully_served:
        verdict = "fully served"
    print(f"{name} is {verdict}, with the format {recognition.format.name}: {recognition.reason}\n")
    for probe in recognition.probes:
        if probe.problem:
            print(f"  FAILED  {probe.name}: {probe.problem}")
        else:
            print(f"  ok      {probe.name}")
    for doubt in recognition.doubts:
        print(f"  UNSURE  {doubt}")
    print(f"\nformat:\n{indent(format_as_yaml(recognition.format), '  ')}", end="")


async def _check_live(config: Config) -> bool:
    def introduce(name: str, codec: Codec) -> None:
        print(f"{name} has the format {codec.format.name}: {codec.recognition.reason}\n")

    is_sound = True
    async for finding in try_models(config, introduce):
        is_sound = is_sound and not finding.problems
        turn = finding.turn
        lines = [f"wrote      {finding.output!r}"]
        lines += [f"{kind:<10} {text!r}" for kind, text in (("reasoning", turn.reasoning), ("text", turn.text)) if text]
        lines += [f"call       {call.name!r} {call.arguments!r}" for call in turn.calls]
        lines += [f"slip       {slip!r}" for slip in finding.slips]
        lines += [f"note       {remark}" for remark in finding.remarks]
        lines += [f"PROBLEM    {problem!r}" for problem in finding.problems]
        verdict = "ok"
        if finding.problems:
            verdict = "FAILED"
        print(f"{verdict:<7} {finding.question}", *lines, sep="\n        ", flush=True)
    if is_sound:
        print("\nAn agent can rely on this model and server.")
    else:
        print("\nAn agent cannot rely on this model and server.")
    return is_sound


@app.command()
def parse(
    model: Source,
    file: Annotated[
        Path | None, Argument(help="The output, as text or ids, or a file of records.", show_default="standard input")
    ] = None,
    ids: Annotated[
        bool | None, Option("--ids/--text", help="Which it is.", show_default="ids, if it is a list")
    ] = None,
    tools: Annotated[
        Path | None, Option(help="The request's `tools`, as JSON: they give arguments their types.")
    ] = None,
    tokens: Annotated[
        bool | None, Option(help="Also show what each token became.", show_default="in a terminal")
    ] = None,
    chat_template: ChatTemplate = None,
    revision: Revision = None,
    request_id: Annotated[str | None, Option(help="Any id of the record to replay.", show_default="the last")] = None,
) -> None:
    """Turn a model's raw output into the message that a client would get."""
    with _one_line_errors():
        if file and file.name != "-":
            output = read_text(file)
        else:
            output = sys.stdin.buffer.read().decode("utf-8-sig", "replace")
        declared = None
        if tools:
            declared = _read_tools(tools)
        codec = _load(model, chat_template, revision)
        if ids is None and (records := read_records(output)):
            reading = replay(codec, _chosen(records, request_id))
        else:
            reading = read_output(codec, output_ids(codec, output, ids), declared)
    is_terminal = sys.stdout.isatty()
    if tokens is None:
        tokens = is_terminal
    if tokens and is_terminal:
        print_tokens(reading.tokens, sys.stdout)
    elif tokens:
        print_tokens(reading.tokens, sys.stderr)  # so that a pipe gets only the message
    print_findings(reading, sys.stderr)
    message = chat_message(reading.turn) | {"finish_reason": reading.finish_reason}
    print(C1_CONTROL.sub(lambda found: json.dumps(found[0])[1:-1], json.dumps(message, indent=2, ensure_ascii=False)))


app.command()(launch)
app.command()(episodes)


def _chosen(records: list[Record], request_id: str | None) -> Record:
    matching = [record for record in records if request_id in (None, record.id, record.response_id, record.name)]
    if not matching:
        raise SetupError(f"no record has the request id {request_id!r}")
    return matching[-1]


def _load(source: str, chat_template: Path | None, revision: str | None) -> Codec:
    return codec_from_source(source, ModelConfig.model_construct(chat_template=chat_template, revision=revision))


def _read_tools(file: Path) -> list[dict[str, Any]]:
    """The file holds the list itself, or a whole request."""
    text = read_text(file).strip()
    if text.startswith("["):
        text = f'{{"tools": {text}}}'
    return parse_json(text.encode(), ToolList).tools


@contextmanager
def _one_line_errors() -> Iterator[None]:
    try:
        yield
    except TokenweirError as error:
        print(f"tokenweir: {error}", file=sys.stderr)
        raise typer.Exit(2) from None
