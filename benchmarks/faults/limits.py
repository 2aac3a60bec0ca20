"""Three keys that each press against one limit, and what their clients saw.

Only the clients' own view is used, and never the store's accounts. A client can be late in seeing that a stream has
ended, so these streams never end by themselves: from its headers until its client hangs up, one is surely open.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Coroutine
from contextlib import suppress
from dataclasses import dataclass
from random import Random

import httpx

from benchmarks.faults import HOST
from benchmarks.faults.fleet import Fleet
from benchmarks.faults.scenario import ENDLESS_QUESTION, SHORT_QUESTION
from tests.support.chat import CHAT
from tokenweir.server.quotas import LEASE_SECONDS

MAX_STREAMS = 9
PER_MINUTE = {"requests": 30, "tokens": 1000}
KEYS = [
    {"name": "streams", "key": "streams", "max_streams": MAX_STREAMS},
    *({"name": unit, "key": unit, f"{unit}_per_minute": limit} for unit, limit in PER_MINUTE.items()),
]
STREAM_CLIENTS = MAX_STREAMS + 3
RATE_CLIENTS = 5  # of each such key. On a busy machine, one alone is too slow to reach its limit
HOLD_SECONDS = (1, 2, 4, LEASE_SECONDS + 5)  # the longest needs its lease renewed
RETRY_SECONDS = 0.25
LEASE_SLACK_SECONDS = 5  # for a client to come by and take the place
# A reply's own tokens are counted once it has ended, and its client's next may be let in before that.
UNSETTLED_REPLIES = 2 * RATE_CLIENTS


@dataclass
class _Spending:
    """What one key got while the store stayed up."""

    began_at: float
    ended_at: float = 0
    amount: int = 0
    leeway: int = 0

    def share_of(self, per_minute: int) -> float:
        """A key may start with one minute's allowance in hand."""
        minutes = (self.ended_at - self.began_at) / 60
        return (self.amount - self.leeway) / (per_minute * (1 + minutes))


class LimitedClients:
    """They go on until they are cancelled."""

    def __init__(self, fleet: Fleet, port: int, seed: int) -> None:
        self._fleet = fleet
        self._url = f"http://{HOST}:{port}"
        self._dice = Random(seed)
        self._open_streams = 0
        self._most_streams = 0  # at once, while the store was up
        self._full_at: list[float] = []  # the times at which the key had all its streams
        self._orphans = 0  # streams whose gateway was killed, and so left their leases behind
        self._spendings: dict[tuple[str, int], _Spending] = {}  # by the unit and the store's era
        self._refusals: Counter[str] = Counter()
        self._surprises: list[str] = []

    def clients(self) -> list[Coroutine[None, None, None]]:
        return [self._keep_trying(key) for key in [*PER_MINUTE] * RATE_CLIENTS + ["streams"] * STREAM_CLIENTS]

    def figures(self) -> dict[str, int]:
        figures = {
            f"most streams of a key that may have {MAX_STREAMS}": self._most_streams,
            "leases that killed gateways left": self._orphans,
            "most seconds until the key had all again": round(min(self._longest_shortage(), 9999)),
        }
        for unit in PER_MINUTE:
            figures[f"most {unit}, in % of the allowance"] = round(100 * self._largest_share(unit))
        return figures | {"refused with a 429": self._refusals.total()}

    def checks(self) -> dict[str, bool]:
        for surprise in self._surprises[:3]:
            print(surprise)
        return {
            "every limit was pressed against": len(self._refusals) == len(KEYS) and self._orphans > 0,
            "a limited key got a reply or a 429 with Retry-After": not self._surprises,
            "max_streams held": self._most_streams == MAX_STREAMS,
            "no lease outlived its time": self._longest_shortage() <= LEASE_SECONDS + LEASE_SLACK_SECONDS,
            **{f"{unit}_per_minute held": 0 < self._largest_share(unit) <= 1 for unit in PER_MINUTE},
        }

    def _longest_shortage(self) -> float:
        """From a gateway's death until the key had all its streams again."""
        waits = []
        for killed_at in self._fleet.gateway_kills:
            later = [at - killed_at for at in self._full_at if at > killed_at + 1]  # by then its streams are seen gone
            waits.append(min(later, default=float("inf")))
        return max(waits)

    def _largest_share(self, unit: str) -> float:
        spendings = [spending for (its_unit, _), spending in self._spendings.items() if its_unit == unit]
        return max((spending.share_of(PER_MINUTE[unit]) for spending in spendings), default=0)

    async def _keep_trying(self, key: str) -> None:
        headers = {"x-api-key": key}
        async with httpx.AsyncClient(base_url=self._url, headers=headers, timeout=60, trust_env=False) as client:
            while True:
                with suppress(httpx.TransportError):  # its gateway was killed
                    if key == "streams":
                        await self._hold_a_stream(client)
                    else:
                        await self._spend(client, key)
                await asyncio.sleep(RETRY_SECONDS)

    async def _hold_a_stream(self, client: httpx.AsyncClient) -> None:
        era = self._fleet.store_era
        asked_at = time.monotonic()
        request = {"messages": [{"role": "user", "content": ENDLESS_QUESTION}], "stream": True}
        async with client.stream("POST", CHAT, json=request) as response:
            if not self._is_admitted("streams", response, asked_at):
                return
            self._open_streams += 1
            if self._fleet.has_store_been_up(era):
                self._most_streams = max(self._most_streams, self._open_streams)
                if self._open_streams >= MAX_STREAMS:
                    self._full_at.append(time.monotonic())
            try:
                async with asyncio.timeout(self._dice.choice(HOLD_SECONDS)):
                    await response.aread()
            except TimeoutError:
                pass
            except httpx.TransportError:
                self._orphans += 1
            finally:
                self._open_streams -= 1

    async def _spend(self, client: httpx.AsyncClient, unit: str) -> None:
        era = self._fleet.store_era
        asked_at = time.monotonic()
        response = await client.post(CHAT, json={"messages": [{"role": "user", "content": SHORT_QUESTION}]})
        if not (self._is_admitted(unit, response, asked_at) and self._fleet.has_store_been_up(era)):
            return
        spending = self._spendings.setdefault((unit, era), _Spending(asked_at))
        spending.began_at = min(spending.began_at, asked_at)
        spending.ended_at = time.monotonic()
        if unit == "requests":
            spending.amount += 1
        else:
            usage = response.json()["usage"]
            spending.amount += usage["total_tokens"]
            spending.leeway = UNSETTLED_REPLIES * usage["completion_tokens"]

    def _is_admitted(self, key: str, response: httpx.Response, asked_at: float) -> bool:
        status = response.status_code
        has_lost_its_gateway = status == 502 and self._fleet.has_killed_a_gateway_since(asked_at)
        if status == 429 and int(response.headers.get("retry-after", 0)) > 0:
            self._refusals[key] += 1
        elif status != 200 and not has_lost_its_gateway:
            self._surprises.append(f"the key `{key}` got a {status}")
        return status == 200
