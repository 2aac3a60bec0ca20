"""The two runs: one gateway that must not grow, and three that share a store and are killed in turn."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import closing
from itertools import count, takewhile

from benchmarks.faults import limits
from benchmarks.faults.client import API_KEY, Client, Response
from benchmarks.faults.fleet import Fleet
from benchmarks.faults.report import Report
from benchmarks.faults.scenario import Scenario
from benchmarks.faults.verdict import Verdict, first_turn_of, judge, judge_orphaned
from tests.support.fake_wires import KINDS
from tokenweir.server.quotas import LEASE_SECONDS

REQUESTS_PER_KILL = 625
HUNG_SECONDS = 60
EXAMPLES = 3  # of each bad verdict
GATEWAYS = 3
CALM_SECONDS = 5  # before each round, for the limits to be reached with the store up


class Run:
    """Clients that play scenarios, and the verdicts on what they got."""

    def __init__(self, fleet: Fleet, seed: int, clients: int) -> None:
        self._fleet = fleet
        self._seed = seed
        self._clients = clients
        self._report = Report()

    def _start_clients(self, port: int, numbers: Iterator[int], tasks: asyncio.TaskGroup) -> None:
        for _ in range(self._clients):
            tasks.create_task(self._keep_asking(Client(port), numbers))

    async def _keep_asking(self, client: Client, numbers: Iterator[int]) -> None:
        with closing(client):
            for number in numbers:
                self._report.requests += 1
                await self._converse(client, Scenario(self._seed, number))

    async def _converse(self, client: Client, scenario: Scenario) -> None:
        patience = scenario.patience or HUNG_SECONDS
        era = self._fleet.store_era
        asked_at = time.monotonic()
        response = await client.ask(scenario.request(), patience)
        verdict = self._judge(scenario, response, {len(scenario.prompt_ids())}, asked_at)
        if scenario.kind != "loop" or verdict not in (Verdict.RIGHT, Verdict.SPLIT):
            return
        call_ids, tokens = first_turn_of(scenario, response)
        asked_at = time.monotonic()
        response = await client.ask(scenario.request(call_ids), patience)
        lengths = {scenario.second_prompt_length(tokens)}
        if not self._fleet.has_store_been_up(era):  # it may have forgotten the first turn
            lengths.add(scenario.second_prompt_length(None))
        self._judge(scenario, response, lengths, asked_at)

    def _judge(self, scenario: Scenario, response: Response | None, lengths: set[int], asked_at: float) -> Verdict:
        splits = self._fleet.take_splits(scenario.number)
        if response and response.has_lost_its_gateway and self._fleet.has_killed_a_gateway_since(asked_at):
            verdict = judge_orphaned(scenario, response)
        else:
            verdict = judge(scenario, response, lengths, splits)
        self._report.verdicts[verdict] += 1
        if verdict in (Verdict.WRONG, Verdict.TRUNCATED, Verdict.HUNG) and self._report.verdicts[verdict] <= EXAMPLES:
            print(f"{scenario.question} ({scenario.kind}): {verdict.value}")
            if response:
                print(response.body.decode(errors="replace")[-1000:], end="\n\n")
        return verdict

    def _finish(self) -> Report:
        self._report.log = self._fleet.log()
        self._report.counts = self._fleet.counts() | self._report.counts
        return self._report


class SingleRun(Run):
    async def carry_out(self, requests: int) -> Report:
        port = await self._fleet.start()
        self._report.censuses[0] = await self._fleet.census_at_rest()
        for stage in (range(requests // 5), range(requests // 5, requests)):
            async with asyncio.TaskGroup() as tasks:
                self._start_clients(port, self._with_faults(stage, tasks), tasks)
            self._report.censuses[stage.stop] = await self._fleet.census_at_rest()
        return self._finish()

    def _with_faults(self, numbers: range, tasks: asyncio.TaskGroup) -> Iterator[int]:
        """The requests' numbers. To take some of them sets a fault off."""
        for number in numbers:
            turn, place = divmod(number, REQUESTS_PER_KILL)
            if place == REQUESTS_PER_KILL // 2:
                tasks.create_task(self._fleet.kill_and_restart(KINDS[turn % len(KINDS)]))
            if place == 0 and turn % 4 == 2:
                tasks.create_task(self._fleet.freeze(KINDS[turn // 4 % len(KINDS)]))
            if place == 0 and turn % 4 == 3:
                tasks.create_task(self._fleet.kill_and_restart_store())
            yield number


class SharedRun(Run):
    """Its faults go by the clock, since leases do."""

    async def carry_out(self, rounds: int) -> Report:
        port = await self._fleet.start(GATEWAYS, [API_KEY, *limits.KEYS])
        limited = limits.LimitedClients(self._fleet, port, self._seed)
        async with asyncio.TaskGroup() as tasks:
            faults = tasks.create_task(self._kill_in_turn(rounds))
            self._start_clients(port, takewhile(lambda _: not faults.done(), count()), tasks)
            pressing = [tasks.create_task(client) for client in limited.clients()]
            await faults
            for task in pressing:
                task.cancel()
        self._report.counts = limited.figures()
        self._report.limit_checks = limited.checks()
        return self._finish()

    async def _kill_in_turn(self, rounds: int) -> None:
        for turn in range(rounds):
            await asyncio.sleep(CALM_SECONDS)
            # The store stays until the leases have run out, or its death would clear them.
            leases_are_gone = asyncio.create_task(asyncio.sleep(LEASE_SECONDS + limits.LEASE_SLACK_SECONDS))
            await self._fleet.kill_and_restart_gateway(turn % GATEWAYS)
            await self._fleet.kill_and_restart(KINDS[turn % len(KINDS)])
            await leases_are_gone
            await self._fleet.kill_and_restart_store()
        await asyncio.sleep(CALM_SECONDS)
