"""Check every reply of one gateway, and then of three, while things fail. The exit status is 0 if all is well."""

import argparse
import asyncio
import tempfile
from pathlib import Path

import pytest
import uvloop

from benchmarks.faults.fleet import Fleet
from benchmarks.faults.report import Report
from benchmarks.faults.runs import EXAMPLES, SharedRun, SingleRun

RUNS = {"one": "One gateway", "three": "Three gateways on one Valkey, behind nginx"}


async def run(name: str, options: argparse.Namespace) -> Report:
    with tempfile.TemporaryDirectory() as folder:
        fleet = Fleet(Path(folder))
        try:
            async with asyncio.timeout(options.time_limit):
                if name == "one":
                    return await SingleRun(fleet, options.seed, options.clients).carry_out(options.requests)
                return await SharedRun(fleet, options.seed, options.clients).carry_out(options.rounds)
        except TimeoutError:
            raise SystemExit(f"FAILED  the run took over {options.time_limit} s (--time-limit)") from None
        except pytest.skip.Exception as missing_program:
            raise SystemExit(f"FAILED  {missing_program}") from None
        finally:
            await fleet.stop()


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.faults", description=__doc__)
    option = parser.add_argument
    option("--gateways", nargs="+", choices=RUNS, default=list(RUNS), help="which runs to make (both)")
    option("--requests", type=int, default=5000, help="to one gateway (%(default)s)")
    option("--rounds", type=int, default=3, help="of killing one of three gateways, a replica and the store (3)")
    option("--clients", type=int, default=200, help="requests at a time (%(default)s)")
    option("--seed", type=int, default=1, help="decides the replies and the faults (%(default)s)")
    option("--time-limit", type=int, default=600, help="for each run, in seconds (%(default)s)")
    options = parser.parse_args()
    if options.clients < 1 or options.rounds < 1:
        parser.error("--clients and --rounds have to be 1 or more")
    if "one" in options.gateways and options.requests < 5 * options.clients:
        parser.error("the first fifth of the requests warms the gateway up, so it has to keep every client busy")
    return options


def show(report: Report) -> None:
    for entry in report.logged_errors()[:EXAMPLES]:
        print(entry["message"], entry.get("traceback", ""), sep="\n")
    print(report.figures(), end="\n\n")
    for name, has_passed in report.checks().items():
        if has_passed:
            print(f"ok      {name}")
        else:
            print(f"FAILED  {name}")


def main() -> int:
    options = parse_options()
    status = 0
    for name in options.gateways:
        print(f"\n{RUNS[name]}\n", flush=True)
        report = uvloop.run(run(name, options))
        show(report)
        if not all(report.checks().values()):
            status = 1
    return status


if __name__ == "__main__":
    raise SystemExit(main())
