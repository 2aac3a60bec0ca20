"""A run's figures, and whether they pass."""

from collections import Counter
from dataclasses import dataclass, field, fields

from benchmarks.faults.census import Census
from benchmarks.faults.verdict import Verdict

MAX_UNLUCKY_SHARE = 0.01  # or a gateway that only ever sent errors would pass
MAX_RESIDENT_GROWTH = 1.05


@dataclass
class Report:
    verdicts: Counter[Verdict] = field(default_factory=Counter)
    censuses: dict[int, Census] = field(default_factory=dict)  # by the number of requests before it
    log: list[dict] = field(default_factory=list)
    requests: int = 0
    counts: dict[str, int] = field(default_factory=dict)
    limit_checks: dict[str, bool] = field(default_factory=dict)

    def figures(self) -> str:
        counts = {"requests": self.requests} | {verdict.value: self.verdicts[verdict] for verdict in Verdict}
        counts["failovers"] = sum(entry.get("failovers", 0) for entry in self.log)
        rows = [[name, count] for name, count in (counts | self.counts).items()]
        if self.censuses:
            rows += [[""], ["the gateway at rest, after so many requests", *self.censuses]]
            for name in (column.name for column in fields(Census)):
                rows.append([name.replace("_", " "), *(getattr(census, name) for census in self.censuses.values())])
        return "\n".join(f"{name:<44}" + "".join(f"{cell:>10,}" for cell in cells) for name, *cells in rows)

    def checks(self) -> dict[str, bool]:
        checks = {
            "no wrong reply": not self.verdicts[Verdict.WRONG],
            "no silent truncation": not self.verdicts[Verdict.TRUNCATED],
            "every reply ended": not self.verdicts[Verdict.HUNG],
            "failover saved what it could": self.verdicts[Verdict.UNLUCKY] <= MAX_UNLUCKY_SHARE * self.requests,
            "no error in the log": not self.logged_errors(),
        }
        if self.censuses:
            checks |= self._leak_checks()
        return checks | self.limit_checks

    def _leak_checks(self) -> dict[str, bool]:
        """The first stage fills caches and the allocator's pools, and starts sse-starlette's one lasting task."""
        (_, cold), (warm_at, warm), (total, last) = self.censuses.items()
        return {
            "no leaked task": last.tasks <= warm.tasks <= cold.tasks + 1,
            "no leaked socket": last.sockets <= cold.sockets,
            "no leaked request": last.jobs == 0,
            "under one new Python block a request": last.python_blocks - warm.python_blocks < total - warm_at,
            "flat resident memory": last.resident_mib <= MAX_RESIDENT_GROWTH * warm.resident_mib,
        }

    def logged_errors(self) -> list[dict]:
        return [entry for entry in self.log if entry["level"] not in ("info", "warning")]
