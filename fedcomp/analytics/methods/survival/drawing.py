"""Draws curves as steps, with their numbers at risk."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from fedcomp.analytics.methods.survival.results import AtRisk
from fedcomp.analytics.report.charts import DIGIT, LINE
from fedcomp.analytics.report.numbers import count
from fedcomp.analytics.report.pictures import wrapped

# Okabe and Ito's colours, which colour-blind readers can tell apart. Dashes serve print.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_DASHES = ("-", "--", ":")
MOST_BANDS, _MOST_DOTS = 4, 20
SIZE = _WIDTH, _HEIGHT = 5, 2.8
_POINTS_PER_INCH = 72


@attrs.frozen
class Steps:
    """Each point is a time, and then a share with the ends of its interval."""

    name: str
    points: list[tuple[float, ...]]
    at_risk: list[AtRisk]


@attrs.frozen
class Chart:
    """If it `is_exact`, the curves have a point at every event."""

    lines: list[Steps]
    time: str
    measure: str
    test: str
    is_exact: bool
    rises: bool


def draw(chart: Chart, axes: Any) -> None:
    lines, last, shown = chart.lines, 0.0, [0.0 if chart.rises else 100.0]
    for index, line in enumerate(lines):
        points = [*line.points]
        if chart.is_exact:  # No event follows the last point, so it runs on while any are left.
            followed = [tick.time for tick in line.at_risk if tick.rows]
            points.append((max([points[-1][0], *followed]), *points[-1][1:]))
        times, shares, low, high = (np.array(points, np.float64) * [1, 100, 100, 100]).T
        colour = _COLOURS[index % len(_COLOURS)]
        look = {"color": colour, "linestyle": _DASHES[index % len(_DASHES)], "clip_on": False}
        if not chart.is_exact and len(points) <= _MOST_DOTS:
            look |= {"marker": "o", "markersize": 3}
        axes.step(times, shares, where="post", **look)
        if len(lines) <= MOST_BANDS:
            axes.fill_between(times, low, high, step="post", color=colour, alpha=0.13, linewidth=0)
            shown += [*low[:-1], *high[:-1]]
        last, shown = max(last, times[-1]), [*shown, *shares]
    lowest, highest = np.nanmin(shown), np.nanmax(shown)
    margin = max((highest - lowest) / 8, 0.1)
    limits = max(0, lowest - margin), min(100, highest + margin)
    axes.set(xlabel=wrapped(chart.time, 70), ylabel=chart.measure, ylim=limits)
    axes.grid(axis="y")
    if len(lines) > 1:
        labels = [wrapped(line.name, 40) for line in lines]
        columns = max(1, 64 // (8 + max(map(len, labels))))
        place = {"loc": "lower left", "bbox_to_anchor": (0, 1), "ncols": columns}
        axes.legend(axes.lines, labels, **place)
    if chart.test:
        look = {"transform": axes.transAxes, "backgroundcolor": "white", "zorder": 0.9}
        axes.text(0.02, 0.92 if chart.rises else 0.04, chart.test, **look)
    _draw_at_risk(lines, last, wrapped(chart.time, 70).count("\n"), axes)


def _draw_at_risk(groups: Sequence[Steps], last: float, lines: int, axes: Any) -> None:
    """`last` is where the longest curve ends, and `lines` the extra lines of the axis's label."""
    at_risk = [{tick.time: tick.rows for tick in group.at_risk} for group in groups]
    times = sorted({time for ticks in at_risk for time, rows in ticks.items() if rows != 0})
    end = max(last, *times, 0) or 1
    widest = max(
        len(f"{value:,.6g}")
        for value in [*times, *(tick.rows or 0 for g in groups for tick in g.at_risk)]
    )
    gap = end * (DIGIT * widest + 8) / (_WIDTH * _POINTS_PER_INCH)
    ticks: list[float] = []
    for time in times:
        if not ticks or time - ticks[-1] >= gap:
            ticks.append(time)
    axes.set_xticks(ticks, [f"{tick:,.6g}" for tick in ticks])
    axes.set_xlim(0, end * 1.02)
    y = -(0.55 + LINE * lines) / _HEIGHT
    place = {"transform": axes.get_xaxis_transform(), "va": "top"}
    axes.text(-gap * 0.85, y, "Number at risk", ha="right", weight="bold", **place)
    y -= 1.2 * LINE / _HEIGHT
    for group, rows in zip(groups, at_risk, strict=True):
        label = wrapped(group.name, 24)
        axes.text(-gap * 0.85, y, label, ha="right", **place)
        for tick in ticks:
            axes.text(tick, y, count(rows[tick]) if tick in rows else "", ha="center", **place)
        y -= (1.1 + label.count("\n")) * LINE / _HEIGHT
