"""The figures of a run, turn by turn, and the ratios that follow from them."""

import statistics
from collections import defaultdict
from dataclasses import dataclass, field

from benchmarks.speed.gateways import Smg, Tokenweir
from benchmarks.speed.rows import Row


@dataclass(frozen=True)
class Spread:
    median: float
    low: float
    high: float

    @classmethod
    def of(cls, values: list[float]) -> "Spread":
        return cls(statistics.median(values), min(values), max(values))


@dataclass
class Result:
    """One row's figures by gateway, one for each turn."""

    row: Row
    figures: defaultdict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    baselines: defaultdict[str, list[float]] = field(default_factory=lambda: defaultdict(list))

    @property
    def reference(self) -> str:
        if self.row.baseline:
            return "the first figure"
        return Smg.name

    @property
    def ratio(self) -> Spread | None:
        """Paired turn by turn, which cancels most of a machine's drift."""
        references = self.baselines[Tokenweir.name] if self.row.baseline else self.figures[Smg.name]
        ratios = [ours / theirs for ours, theirs in zip(self.figures[Tokenweir.name], references, strict=False)]
        return Spread.of(ratios) if ratios else None

    @property
    def verdict(self) -> str:
        ratio, target = self.ratio, self.row.target
        if not (ratio and target):
            return ""
        if ratio.median > target.must:
            return "missed"
        return "aim met" if ratio.median <= target.aim else "must met"


def rounded(value: float) -> str:
    """About three digits, which is more than a run can tell apart."""
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"
