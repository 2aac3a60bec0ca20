"""The ratios to smg, as one SVG bar chart."""

import math
from collections.abc import Iterator
from html import escape

from benchmarks.speed.results import Result, Spread, rounded

WIDTH, MARGIN = 920, 20
BARS_LEFT, BARS_RIGHT = 370, 740
TOP, ROW_HEIGHT, BAR_HEIGHT = 76, 34, 16
LONGEST_AXIS = 4  # a longer bar is cut off, so that one outlier does not flatten the rest

# The chart paints its own background: a page's theme need not be the one that the browser reports.
STYLE = """
text { font: 13px system-ui, sans-serif; fill: #1f2328 }
.heading { font-size: 16px; font-weight: 600 }
.note { fill: #59636e }
.paper { fill: #ffffff }
.grid { stroke: #d1d9e0 }
.bar { fill: #54aeff }
.spread { stroke: #1f2328 }
.level { stroke: #cf222e; stroke-width: 2 }
@media (prefers-color-scheme: dark) {
  text { fill: #f0f6fc }
  .note { fill: #9198a1 }
  .paper { fill: #0d1117 }
  .grid { stroke: #3d444d }
  .bar { fill: #1f6feb }
  .spread { stroke: #f0f6fc }
  .level { stroke: #ff7b72 }
}
"""


class Axis:
    def __init__(self, largest: float) -> None:
        self._end = min(math.ceil(largest * 2) / 2, LONGEST_AXIS)
        self.ticks = [half / 2 for half in range(int(self._end * 2) + 1)]

    def x(self, ratio: float) -> float:
        return round(BARS_LEFT + (BARS_RIGHT - BARS_LEFT) * min(ratio / self._end, 1), 1)


def svg_chart(results: list[Result]) -> str:
    bars = [(result, result.ratio) for result in results if result.ratio and not result.row.baseline]
    axis = Axis(max([1, *(ratio.high for _, ratio in bars)]))
    bottom = TOP + ROW_HEIGHT * len(bars)
    height = bottom + 40
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}" role="img">',
        "<title>tokenweir's cost as a multiple of smg's</title>",
        f"<style>{STYLE}</style>",
        f'<rect class="paper" width="{WIDTH}" height="{height}" rx="6"/>',
        *_heading(),
        *_grid(axis, bottom),
    ]
    for number, (result, ratio) in enumerate(bars):
        y = TOP + ROW_HEIGHT * (number + 0.5)
        parts.append(_text(MARGIN, y, result.row.title))
        parts.extend(_bar(axis, y, ratio))
        parts.append(_text(BARS_RIGHT + 14, y, f"{rounded(ratio.median)} × {result.reference}"))
    return "\n".join([*parts, "</svg>\n"])


def _heading() -> Iterator[str]:
    yield _text(MARGIN, 26, "What tokenweir costs on one core", "heading")
    yield _text(MARGIN, 50, "Median and range of the turns. Shorter is better, and the red line is smg.", "note")


def _grid(axis: Axis, bottom: float) -> Iterator[str]:
    for tick in axis.ticks:
        yield _line(axis.x(tick), TOP, axis.x(tick), bottom, "grid")
        yield _text(axis.x(tick), bottom + 14, f"{tick:g} ×", "note", anchor="middle")
    yield _line(axis.x(1), TOP, axis.x(1), bottom, "level")


def _bar(axis: Axis, y: float, ratio: Spread) -> Iterator[str]:
    width = axis.x(ratio.median) - BARS_LEFT
    yield f'<rect class="bar" x="{BARS_LEFT}" y="{y - BAR_HEIGHT / 2}" width="{width:.1f}" height="{BAR_HEIGHT}"/>'
    yield _line(axis.x(ratio.low), y, axis.x(ratio.high), y, "spread")


def _line(x1: float, y1: float, x2: float, y2: float, style: str) -> str:
    return f'<line class="{style}" x1="{x1}" y1="{y1}" x2="{x2}" y2="{y2}"/>'


def _text(x: float, y: float, words: str, style: str = "", anchor: str = "start") -> str:
    return f'<text class="{style}" x="{x}" y="{y}" dy="0.35em" text-anchor="{anchor}">{escape(words)}</text>'
