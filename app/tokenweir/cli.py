"""The `tokenweir` command."""

import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from textwrap import indent
from typing import Annotated, Any

import typer
from typer import Argument, Option

from tokenweir.api.chat.encoder import chat_message
from tokenweir.api.chat.request import ToolList
from tokenweir.api.wire import parse as parse_json
from tokenweir.codec import Codec
from tokenweir.config import DEFAULT_MODEL, ModelConfig, load_config
from tokenweir.errors import SetupError, TokenweirError
from tokenweir.formats.definitions import format_as_yaml
from tokenweir.inspector.terminal import print_tokens
from tokenweir.inspector.token_view import output_ids, read_output
from tokenweir.model.source import read_text
from tokenweir.server.process import Process
from tokenweir.server.telemetry import start_logging
from tokenweir.serving.loading import codec_from_source

app = typer.Typer(
    help="An OpenAI-compatible streaming gateway: token ids in, exact chat deltas out.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

Source = Annotated[str, Argument(metavar="MODEL", help="A hub id or a folder.")]
ChatTemplate = Annotated[Path | None, Option(help="A template file that replaces the model's own.")]
Revision = Annotated[str | None, Option(help="A branch, tag or commit on the hub.")]
C1_CONTROL = re.compile("[\\x7f-\\x9f]")  # JSON lets them stand, and a terminal may obey them


@app.command()
def serve(
    model: Annotated[
        str | None, Option(help="A hub id or folder: the model to run, or the upstream's tokenizer.")
    ] = None,
    upstream: Annotated[list[str] | None, Option(help="A model server's URL. Repeat it for replicas.")] = None,
    upstream_key: Annotated[str | None, Option(envvar="TOKENWEIR_UPSTREAM_KEY", help="The server's API key.")] = None,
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
        entry = {
            "tokenizer": model or (None if upstream else DEFAULT_MODEL),
            "upstreams": [{"url": url, "api_key": upstream_key} for url in upstream or ()],
            "chat_template": chat_template,
            "revision": revision,
        }
        settings = load_config(config, {"host": host, "port": port}, None if config else entry)
        start_logging(settings.server.log_format)
        process = Process(settings)
    raise typer.Exit(0 if process.run() else 2)


@app.command()
def check(model: Source, chat_template: ChatTemplate = None, revision: Revision = None) -> None:
    """Show the format that a model gets, and why. The exit status is 0 if it is fully served."""
    with _one_line_errors():
        recognition = _load(model, chat_template, revision).recognition
    verdict = "fully served" if recognition.is_fully_served else "not fully served"
    print(f"{model} is {verdict}, with the format {recognition.format.name}: {recognition.reason}\n")
    for probe in recognition.probes:
        print(f"  FAILED  {probe.name}: {probe.problem}" if probe.problem else f"  ok      {probe.name}")
    print(f"\nformat:\n{indent(format_as_yaml(recognition.format), '  ')}", end="")
    raise typer.Exit(0 if recognition.is_fully_served else 1)


@app.command()
def parse(
    model: Source,
    file: Annotated[Path | None, Argument(help="The output, as text or ids.", show_default="standard input")] = None,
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
) -> None:
    """Turn a model's raw output into the message that a client would get."""
    with _one_line_errors():
        output = (
            read_text(file) if file and file.name != "-" else sys.stdin.buffer.read().decode("utf-8-sig", "replace")
        )
        declared = _read_tools(tools) if tools else None
        codec = _load(model, chat_template, revision)
        reading = read_output(codec, output_ids(codec, output, ids), declared)
    is_terminal = sys.stdout.isatty()
    if is_terminal if tokens is None else tokens:
        print_tokens(reading.tokens, sys.stdout if is_terminal else sys.stderr)
    message = chat_message(reading.turn) | {"finish_reason": reading.finish_reason}
    print(C1_CONTROL.sub(lambda found: json.dumps(found[0])[1:-1], json.dumps(message, indent=2, ensure_ascii=False)))


def _load(source: str, chat_template: Path | None, revision: str | None) -> Codec:
    return codec_from_source(source, ModelConfig.model_construct(chat_template=chat_template, revision=revision))


def _read_tools(file: Path) -> list[dict[str, Any]]:
    """The file holds the list itself, or a whole request."""
    text = read_text(file).strip()
    return parse_json((f'{{"tools": {text}}}' if text.startswith("[") else text).encode(), ToolList).tools


@contextmanager
def _one_line_errors() -> Iterator[None]:
    try:
        yield
    except TokenweirError as error:
        print(f"tokenweir: {error}", file=sys.stderr)
        raise typer.Exit(2) from None
