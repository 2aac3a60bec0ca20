"""The results as a Markdown table, padded so that it also reads well in a terminal."""

from benchmarks.speed.results import Result, Spread, rounded

NOTHING = "-"


def markdown_table(results: list[Result], gateways: list[str], with_targets: bool) -> str:
    header = ["Work", *gateways, "Ratio"]
    body = [_cells(result, gateways) for result in results]
    if with_targets:
        header += ["Must", "Aim", "Verdict"]
        body = [cells + _target_cells(result) for cells, result in zip(body, results, strict=True)]
    widths = [max(map(len, column)) for column in zip(header, *body, strict=True)]
    lines = [header, ["-" * width for width in widths], *body]
    return "".join(f"| {' | '.join(map(str.ljust, line, widths))} |\n" for line in lines)


def _cells(result: Result, gateways: list[str]) -> list[str]:
    row, ratio = result.row, result.ratio
    return [
        f"{row.title} ({row.unit})",
        *(_figure(result, gateway) for gateway in gateways),
        f"{_with_spread(ratio)} × {result.reference}" if ratio else NOTHING,
    ]


def _target_cells(result: Result) -> list[str]:
    target = result.row.target
    if target is None:
        return [NOTHING] * 3
    return [str(target.must), str(target.aim), result.verdict or NOTHING]


def _figure(result: Result, gateway: str) -> str:
    series = (result.baselines[gateway], result.figures[gateway])
    return " → ".join(_with_spread(Spread.of(values)) for values in series if values) or NOTHING


def _with_spread(spread: Spread) -> str:
    if spread.low == spread.high:
        return rounded(spread.median)
    return f"{rounded(spread.median)} ({rounded(spread.low)}–{rounded(spread.high)})"
