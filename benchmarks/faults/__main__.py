"""Check every reply of a gateway whose replicas fail and whose clients leave. The exit status is 0 if all is well."""

import argparse
import asyncio
import tempfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import uvloop

from benchmarks.faults.client import Client, Response
from benchmarks.faults.fleet import Fleet
from benchmarks.faults.report import Report
from benchmarks.faults.scenario import Scenario
from benchmarks.faults.verdict import Verdict, first_turn_of, judge
from tests.support.fake_wires import KINDS

REQUESTS_PER_KILL = 625
HUNG_SECONDS = 60
EXAMPLES = 3  # of each bad verdict


class Run:
    def __init__(self, fleet: Fleet, seed: int, clients: int) -> None:
        self._fleet, self._seed, self._clients = fleet, seed, clients
        self._report = Report()

    async def carry_out(self, requests: int) -> Report:
        fleet, report = self._fleet, self._report
        port = await fleet.start()
        report.censuses[0] = await fleet.census_at_rest()
        for stage in (range(requests // 5), range(requests // 5, requests)):
            numbers = iter(stage)
            async with asyncio.TaskGroup() as tasks:
                for _ in range(self._clients):
                    tasks.create_task(self._keep_asking(Client(port), numbers, tasks))
            report.censuses[stage.stop] = await fleet.census_at_rest()
        report.log, report.kills = fleet.log(), fleet.kills
        return report

    async def _keep_asking(self, client: Client, numbers: Iterator[int], tasks: asyncio.TaskGroup) -> None:
        with closing(client):
            for number in numbers:
                turn, place = divmod(number, REQUESTS_PER_KILL)
                if place == REQUESTS_PER_KILL // 2:
                    tasks.create_task(self._fleet.kill_and_restart(KINDS[turn % len(KINDS)]))
                if place == 0 and turn % 4 == 2:
                    tasks.create_task(self._fleet.freeze(KINDS[turn // 4 % len(KINDS)]))
                if place == 0 and turn % 4 == 3:
                    tasks.create_task(self._fleet.kill_and_restart_store())
                await self._converse(client, Scenario(self._seed, number))

    async def _converse(self, client: Client, scenario: Scenario) -> None:
        patience = scenario.patience or HUNG_SECONDS
        era = self._fleet.store_era
        response = await client.ask(scenario.request(), patience)
        verdict = self._judge(scenario, response, {len(scenario.prompt_ids())})
        if scenario.kind != "loop" or verdict not in (Verdict.RIGHT, Verdict.SPLIT):
            return
        call_ids, tokens = first_turn_of(scenario, response)
        response = await client.ask(scenario.request(call_ids), patience)
        lengths = {scenario.second_prompt_length(tokens)}
        if era % 2 or era != self._fleet.store_era:  # it may have forgotten the first turn
            lengths.add(scenario.second_prompt_length(None))
        self._judge(scenario, response, lengths)

    def _judge(self, scenario: Scenario, response: Response | None, prompt_lengths: set[int]) -> Verdict:
        verdict = judge(scenario, response, prompt_lengths, self._fleet.take_splits(scenario.number))
        self._report.verdicts[verdict] += 1
        if verdict in (Verdict.WRONG, Verdict.TRUNCATED, Verdict.HUNG) and self._report.verdicts[verdict] <= EXAMPLES:
            ending = response.body.decode(errors="replace")[-1000:] if response else ""
            print(f"{scenario.question} ({scenario.kind}): {verdict.value}\n{ending}\n")
        return verdict


async def run(options: argparse.Namespace) -> Report:
    with tempfile.TemporaryDirectory() as folder:
        fleet = Fleet(Path(folder))
        try:
            async with asyncio.timeout(options.time_limit):
                return await Run(fleet, options.seed, options.clients).carry_out(options.requests)
        except TimeoutError:
            raise SystemExit(f"FAILED  the run took over {options.time_limit} s (--time-limit)") from None
        finally:
            await fleet.stop()


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.faults", description=__doc__)
    parser.add_argument("--requests", type=int, default=5000, help="in all (%(default)s)")
    parser.add_argument("--clients", type=int, default=200, help="requests at a time (%(default)s)")
    parser.add_argument("--seed", type=int, default=1, help="decides the replies and the faults (%(default)s)")
    parser.add_argument("--time-limit", type=int, default=600, help="in seconds (%(default)s)")
    options = parser.parse_args()
    if options.requests < 5 * options.clients or options.clients < 1:
        parser.error("the first fifth of the requests warms the gateway up, so it has to keep every client busy")
    report = uvloop.run(run(options))
    for entry in report.logged_errors()[:EXAMPLES]:
        print(entry["message"], entry.get("traceback", ""), sep="\n")
    print(report.figures(), end="\n\n")
    for name, has_passed in report.checks().items():
        print(f"{'ok' if has_passed else 'FAILED':<8}{name}")
    return 0 if all(report.checks().values()) else 1


if __name__ == "__main__":
    raise SystemExit(main())
