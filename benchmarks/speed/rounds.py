"""Take every row's figures, with the gateways in turn."""

import asyncio
import sys
import time
from contextlib import AsyncExitStack

from benchmarks.speed import BenchError
from benchmarks.speed.gateways import Gateway
from benchmarks.speed.results import Result, rounded
from benchmarks.speed.rig import Rig, Workshop
from benchmarks.speed.rows import Row
from benchmarks.speed.team import team_rig
from benchmarks.speed.upstream.engine import Wire

TURN_SECONDS = 120


class Rounds:
    def __init__(self, workshop: Workshop, gateways: list[Gateway]) -> None:
        self._workshop, self._gateways = workshop, gateways
        self._running: dict[tuple[Gateway, Wire, bool], Rig] = {}
        self._until_the_end = AsyncExitStack()

    async def run(self, rows: list[Row], rounds: int) -> list[Result]:
        results = [Result(row) for row in rows]
        async with self._until_the_end:
            for number in range(rounds):
                for result in results:
                    for turn in range(result.row.turns):
                        first = (number + turn) % len(self._gateways)  # nobody always goes first
                        order = self._gateways[first:] + self._gateways[:first]
                        await self._take_turns(result, order, f"round {number + 1}/{rounds}")
        return results

    async def _take_turns(self, result: Result, order: list[Gateway], label: str) -> None:
        row = result.row
        for gateway in (gateway for gateway in order if gateway.name in row.wires):
            started = time.monotonic()
            try:
                await self._take_turn(result, gateway)
            except TimeoutError:
                raise BenchError(f"{gateway.name}, {row.name}: not done in {TURN_SECONDS} s") from None
            except (BenchError, OSError) as error:
                raise BenchError(f"{gateway.name}, {row.name}: {error}") from error
            figure = f"{rounded(result.figures[gateway.name][-1]):>8} {row.unit:<8}"
            took = f"(took {time.monotonic() - started:.1f} s)"
            print(f"{label}  {row.name:<20}{gateway.name:<10}{figure}{took}", file=sys.stderr)

    async def _take_turn(self, result: Result, gateway: Gateway) -> None:
        row = result.row
        async with AsyncExitStack() as this_turn, asyncio.timeout(TURN_SECONDS):
            wire = row.wires[gateway.name]
            if row.fresh_process:
                rig = await this_turn.enter_async_context(self._workshop.rig(gateway, wire))
            else:
                rig = await self._lasting_rig(gateway, wire, row.is_for_a_team)
            if row.baseline:
                result.baselines[gateway.name].append(await row.baseline(rig))
            result.figures[gateway.name].append(await row.measure(rig))
            await rig.process.until_idle()  # the next gateway gets the core to itself

    async def _lasting_rig(self, gateway: Gateway, wire: Wire, is_for_a_team: bool) -> Rig:
        key = gateway, wire, is_for_a_team
        if key not in self._running:
            if is_for_a_team:
                rig = team_rig(self._workshop, gateway, wire)
            else:
                rig = self._workshop.rig(gateway, wire)
            self._running[key] = await self._until_the_end.enter_async_context(rig)
        return self._running[key]
