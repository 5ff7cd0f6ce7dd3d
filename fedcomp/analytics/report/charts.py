"""Charts that any method may use."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import attrs

from fedcomp.analytics.report.document import Figure, legible
from fedcomp.analytics.report.pictures import BLUE, GREY, wrapped

DASHED = {"color": GREY, "linestyle": "--", "linewidth": 0.8}
# The height of a line of text, in inches, and the width of a digit, in points.
LINE, DIGIT = 0.15, 5.5
_LABEL_LETTERS = 32


@attrs.frozen
class Line:
    """A line of a forest plot. `span` is (low, estimate, high), and ratios are given as logs."""

    label: str
    cells: Sequence[str] = ()
    span: tuple[float, float, float] | None = None
    is_indented: bool = False
    is_reference: bool = False


def ratio_ticks(axis: Any, low: float, high: float) -> None:
    """Names round ratios on an axis that runs from `low` to `high` in logarithms."""
    from matplotlib.ticker import MaxNLocator

    if high - low > 4.2:
        locator = MaxNLocator(5, integer=True)
        powers = locator.tick_values(low / math.log(10), high / math.log(10))
        ticks = {p * math.log(10): f"{10.0**p:g}" if abs(p) < 4 else f"1e{p:g}" for p in powers}
    else:
        ratios = [digit * 10.0**power for power in range(-3, 3) for digit in (1, 2, 5)]
        if high - low < 1.7:
            ratios = [*MaxNLocator(4, steps=[1, 2, 5]).tick_values(math.exp(low), math.exp(high))]
        ticks = {math.log(ratio): f"{ratio:g}" for ratio in ratios if ratio > 0}
    shown = {place: name for place, name in ticks.items() if low <= place <= high}
    axis.set_ticks(list(shown), list(shown.values()))


def padded(values: Sequence[float]) -> tuple[float, float]:
    """The ends of an axis that holds `values` and zero."""
    low, high = min(0, *values), max(0, *values)
    margin = (high - low) / 14 or 1
    return low - margin, high + margin


def beside(axes: Any, edge: int, points: float, y: float, text: str, **look: Any) -> None:
    """Writes at the height `y`, so many `points` right of the axes' left (0) or right (1) edge."""
    place = {"xycoords": ("axes fraction", "data"), "textcoords": "offset points"}
    axes.annotate(text, (edge, y), (points, 0), va="center", annotation_clip=False, **place, **look)


class Stack:
    """Labels, one under another, left of axes that count inches from the top."""

    def __init__(self, labels: Sequence[str]) -> None:
        self._labels = [wrapped(label, _LABEL_LETTERS) for label in labels]
        self.middles: list[float] = []
        self.height = 0.0
        for label in self._labels:
            size = LINE * (label.count("\n") + 1.45)
            self.middles.append(self.height + size / 2)
            self.height += size

    def draw(self, axes: Any, indented: Sequence[int] = ()) -> None:
        axes.set(ylim=(self.height, 0), yticks=[])
        axes.spines.left.set_visible(False)
        widest = max(len(line) for label in self._labels for line in label.split("\n"))
        for index, (label, y) in enumerate(zip(self._labels, self.middles, strict=True)):
            beside(axes, 0, -5 * widest - 20 + 10 * (index in indented), y, label)


def forest(
    title: str,
    header: Sequence[str],
    lines: Sequence[Line],
    measure: str,
    is_ratio: bool,
    notes: Sequence[str] = (),
) -> Figure:
    """`header` names the lines' cells, which stand right of the plot."""
    stack = Stack([line.label for line in lines])

    def draw(axes: Any) -> None:
        stack.draw(axes, [index for index, line in enumerate(lines) if line.is_indented])
        ends = padded([end for line in lines for end in line.span or ()])
        axes.set(xlim=ends, xlabel=f"{measure} (log scale)" if is_ratio else measure)
        if is_ratio:
            ratio_ticks(axes.xaxis, *ends)
        else:
            axes.locator_params("x", nbins=4)
        axes.grid(axis="x")
        axes.axvline(0, **DASHED)
        for line, y in zip(lines, stack.middles, strict=True):
            if line.span:
                axes.plot(line.span, [y] * 3, "o-", color=BLUE, markevery=[1], markersize=4.5)
            elif line.is_reference:
                axes.plot(0, y, "s", color=BLUE, markerfacecolor="white", markersize=4.5)
        right = 0.0
        for index, name in enumerate(header):
            cells = [line.cells[index] if index < len(line.cells) else "" for line in lines]
            right += 9 + 5.1 * max(len(name), *map(len, cells))
            beside(axes, 1, right, -LINE * 0.7, name, ha="right", weight="bold")
            for cell, y in zip(cells, stack.middles, strict=True):
                beside(axes, 1, right, y, legible(cell), ha="right")

    return Figure(title, draw, notes, (2.1, stack.height))
