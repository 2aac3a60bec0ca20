"""The token view in a terminal: a row for each run of tokens that became one thing."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import TextIO

from rich.console import Console
from rich.table import Table
from rich.text import Text

from tokenweir.inspector.token_view import Reading, Role, Span, Token, legible

_LOOKS: dict[Role, tuple[str, str]] = {
    "reasoning": ("reasoning", "italic magenta"),
    "content": ("content", "green"),
    "name": ("call name", "bold yellow"),
    "arguments": ("arguments", "blue"),
    "structure": ("structure", "dim"),
    "trimmed": ("trimmed", "strike red"),
    "dropped": ("dropped", "strike red"),
}
_KEY = "│ between tokens   ⟦control token⟧   ↵ line feed   ◌ start of a character"
# A model's text must not pass for one of the picture's own signs.
_SIGNS = str.maketrans({sign: ascii(sign)[1:-1] for sign in "│⟦⟧↵◌"} | {"\n": "↵"})


def print_tokens(tokens: Iterable[Token], file: TextIO) -> None:
    table = Table.grid(padding=(0, 2))
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    for role, run in groupby(_spans(tokens), lambda pair: pair[1].role):
        label, style = _LOOKS[role]
        table.add_row(Text(label, style), Text("│", "dim").join(_drawn(token, span, style) for token, span in run))
    console = Console(file=file)
    console.print(table)
    console.print(Text(f"\n{_KEY}\n", "dim"))


def print_findings(reading: Reading, file: TextIO) -> None:
    """They may quote the output, which must not drive the terminal."""
    lines = []
    for remark in reading.remarks:
        if remark.taken_back:
            lines.append(f"{remark.text}; it took back {remark.taken_back!r}.")
        else:
            lines.append(f"{remark.text}.")
    for number, (call, finding) in enumerate(zip(reading.turn.calls, reading.calls, strict=True), 1):
        if finding.fault:
            lines.append(f"Call {number}, to {call.name}: {finding.fault}.")
    for line in lines:
        print(legible(line).translate(_SIGNS), file=file)


def _spans(tokens: Iterable[Token]) -> Iterator[tuple[Token, Span]]:
    return ((token, span) for token in tokens for span in token.spans)


def _drawn(token: Token, span: Span, style: str) -> Text:
    """A `Text` is never read as markup."""
    text = span.text.translate(_SIGNS)
    if token.kind == "unknown":
        return Text(f"⟦unknown id {token.id}⟧", f"not dim {style}")
    if token.kind == "control":
        return Text(f"⟦{text}⟧", f"reverse {style}")
    return Text(text or "◌", f"not dim {style}")
