"""Measure tokenweir beside smg and a plain byte relay, each on one core, and print a table of the results."""

import argparse
import asyncio
import gc
import os
import resource
import shlex
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import uvloop

from benchmarks.speed import SCRATCH, BenchError
from benchmarks.speed.chart import svg_chart
from benchmarks.speed.gateways import NAMES, Gateway, Relay, Smg, Tokenweir
from benchmarks.speed.model import prepare_model
from benchmarks.speed.results import Result
from benchmarks.speed.rig import Workshop
from benchmarks.speed.rounds import Rounds
from benchmarks.speed.rows import ROWS
from benchmarks.speed.table import markdown_table
from benchmarks.speed.team import has_valkey
from benchmarks.speed.workload import Workload


def parse_options() -> argparse.Namespace:
    rows = [row.name for row in ROWS]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    option = parser.add_argument
    option("--rows", nargs="+", choices=rows, default=rows, metavar="ROW", help="any of: %(choices)s")
    option("--gateways", nargs="+", choices=NAMES, default=NAMES, metavar="NAME", help="any of: %(choices)s")
    option("--rounds", type=int, choices=range(1, 100), default=3, metavar="N", help="default: %(default)s")
    option("--model", type=Path, metavar="FOLDER", help="a real model in Qwen3's format; no weights are needed")
    option("--wrap", type=shlex.split, default=[], metavar="COMMAND", help="a profiler to start tokenweir under")
    option("--table", type=Path, metavar="FILE", help="write the table here too, without the targets")
    option("--chart", type=Path, metavar="FILE", help="draw the ratios here, as SVG")
    return parser.parse_args()


def choose_gateways(options: argparse.Namespace) -> list[Gateway]:
    names = set(options.gateways)
    if Smg.name in names:
        try:
            Smg.install()
        except BenchError as error:
            print(f"Running without smg, which could not be installed: {error}")
            names.remove(Smg.name)
    return [gateway for gateway in (Tokenweir(options.wrap), Smg(), Relay()) if gateway.name in names]


def claim_machine() -> tuple[int, int]:
    """Move this process to the first core. Return the last for the gateways, and the one before it for a second."""
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) == 1:
        print("There is only one core, so the gateways share it with the load.")
    os.sched_setaffinity(0, cores[:1])
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # each stream takes two sockets
    return cores[-1], cores[-2 % len(cores)]


async def measure(options: argparse.Namespace, gateways: list[Gateway], scratch: Path) -> list[Result]:
    # As Ctrl-C does by itself: unwind, so that every child is ended.
    for number in (signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, asyncio.current_task().cancel)
    model = prepare_model(scratch / "model", options.model)
    workshop = Workshop(model, Workload(model), *claim_machine(), scratch)
    gc.freeze()  # a sweep of the vocabulary would show in the latencies
    rows = [row for row in ROWS if row.name in options.rows]
    if any(row.is_for_a_team for row in rows) and not has_valkey():
        print("Running without the rows that need valkey-server or redis-server, since neither is on PATH.")
        rows = [row for row in rows if not row.is_for_a_team]
    return await Rounds(workshop, gateways).run(rows, options.rounds)


def main() -> None:
    options = parse_options()
    gateways = choose_gateways(options)
    if not gateways:
        sys.exit("There is no gateway to measure.")
    SCRATCH.mkdir(exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix="run-", dir=SCRATCH))
    try:
        results = uvloop.run(measure(options, gateways, scratch))
    except BenchError as error:
        sys.exit(f"{error}\nThe logs are in {scratch}")
    except (KeyboardInterrupt, asyncio.CancelledError):
        sys.exit(f"Interrupted. The logs are in {scratch}")
    shutil.rmtree(scratch)

    names = [gateway.name for gateway in gateways]
    print(f"\n{markdown_table(results, names, with_targets=True)}")
    print("Median (lowest–highest) over the turns. Ratios are tokenweir's, paired turn by turn.")
    table = markdown_table(results, names, with_targets=False)
    for path, text in ((options.table, table), (options.chart, svg_chart(results))):
        if path:
            path.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
