"""Kaplan-Meier estimates: their table, and the curves with their numbers at risk."""

from __future__ import annotations

import functools
import math
from typing import Any

import attrs

from fedcomp.analytics.encoding import to_json
from fedcomp.analytics.methods.survival.results import Curve, Curves, Point
from fedcomp.analytics.report import Context, Document, Figure, Table
from fedcomp.analytics.report.charts import DIGIT, LINE
from fedcomp.analytics.report.numbers import (
    HIDDEN,
    NO_VALUE,
    count,
    decimals_for,
    fixed,
    interval,
    p_phrase,
    percent,
)
from fedcomp.analytics.report.pictures import wrapped

# Okabe and Ito's colours, which colour-blind readers can tell apart. Dashes serve print.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_DASHES = ("-", "--", ":")
_MOST_BANDS, _MOST_DOTS = 4, 20
_WIDTH, _HEIGHT, _POINTS_PER_INCH = 5, 2.8, 72


def document(result: Curves, context: Context) -> Document:
    names = context.group_labels(list(result.groups), result.by, result.by_label)
    time = context.label(result.time, result.time_label)
    by = context.label(result.by, result.by_label) if result.by else None
    split = f", by {by}" if by else ""
    notes = [f"Event: {context.label(result.event, result.event_label)}. Time: {time}."]
    if test := result.logrank:
        name = f"{(test.name or 'log-rank').removesuffix(' test')} test"
        statistic = f"χ² = {fixed(test.statistic, 2)} on {test.dof} df"
        notes.append(f"{name[0].upper()}{name[1:]}: {statistic}, {p_phrase(test.p)}.")
    times = list(next(iter(result.groups.values())).at)
    medians = [each for group in result.groups.values() for each in _medians(group) if each]
    decimals = max(1, decimals_for(min(medians))) if any(m % 1 for m in medians) else 0
    rows = [[names[name], *_cells(group, decimals)] for name, group in result.groups.items()]
    header = [by or "Group", "n", "Events", "Median time (95% CI)"]
    header += [f"Event-free at {key}, % (95% CI)" for key in times]
    legend = "CI, confidence interval (Greenwood's, on the log-log scale)."
    reached = ["NR, not reached."] if any("NR" in row[3] for row in rows) else []
    table = Table(f"Kaplan–Meier estimates{split}", header, rows, [*notes, *reached], legend)
    blocks: list[Table | Figure] = [table]
    if drawn := [(names[name], group) for name, group in result.groups.items() if group.curve]:
        p = f"Log-rank {p_phrase(test.p)}" if test else ""
        draw = functools.partial(_draw, drawn, time, p, context.min_cell == 1)
        more = _figure_notes(result, len(drawn), context.min_cell)
        blocks.append(
            Figure(f"Kaplan–Meier curves{split}", draw, [*notes, *more], (_WIDTH, _HEIGHT))
        )
    data = [
        {"group": name, **to_json(point)}
        for name, group in result.groups.items()
        for point in _points(group)
    ]
    return Document(blocks, data=data)


def methods_sentence(result: Curves, context: Context) -> str:
    event = context.label(result.event, result.event_label)
    text = (
        f"We estimated the time to {event} by the Kaplan–Meier method, with Greenwood's intervals"
    )
    if result.by and result.logrank:
        by = context.label(result.by, result.by_label)
        test = (result.logrank.name or "log-rank").removesuffix(" test")
        text += f", and compared the groups of {by} by the {test} test"
    return f"{text}."


def _medians(group: Curve) -> tuple[float | None, ...]:
    return group.median, group.median_low, group.median_high


def _cells(group: Curve, decimals: int) -> list[str]:
    cells = [count(group.rows), count(group.events)]
    if group.suppressed:
        return [*cells, *[HIDDEN] * (1 + len(group.at))]
    cells.append(interval(*("NR" if m is None else fixed(m, decimals) for m in _medians(group))))
    ended = [tick.time for tick in group.at_risk or () if tick.rows == 0]
    for key, survival in group.at.items():
        if survival is None:
            cells.append(NO_VALUE if float(key) in ended else HIDDEN)
        else:
            shares = survival, group.at_low[key], group.at_high[key]
            cells.append(interval(*(NO_VALUE if s is None else percent(100 * s) for s in shares)))
    return cells


def _points(group: Curve) -> list[Point]:
    """The curve's points, and those of the times asked for."""
    by_time = {point.time: point for point in group.curve or ()}
    for key, survival in group.at.items():
        low, high = group.at_low[key], group.at_high[key]
        if survival is not None and low is not None and high is not None:
            by_time[float(key)] = Point(float(key), survival, low, high)
    return [by_time[time] for time in sorted(by_time)]


def _figure_notes(result: Curves, curves: int, min_cell: int) -> list[str]:
    notes = ["Bands are pointwise 95% confidence intervals."] if curves <= _MOST_BANDS else []
    if min_cell > 1:
        notes.append(
            "To protect patients, a curve is published at some times only. It is exact where it "
            "steps, and can be too high in between."
        )
    ticks = [tick for group in result.groups.values() for tick in group.at_risk or ()]
    if any(tick.rows is None for tick in ticks):
        notes.append(f"{HIDDEN} Suppressed.")
    if curves < len(result.groups):
        notes.append("A suppressed group has no curve.")
    return notes


def _draw(groups: list[tuple[str, Curve]], time: str, test: str, is_exact: bool, axes: Any) -> None:
    last, lowest = 0.0, 100.0
    for index, (_, group) in enumerate(groups):
        points = _points(group)
        if is_exact:  # No event follows the last point, so the curve runs on while any are left.
            followed = [tick.time for tick in group.at_risk or () if tick.rows]
            points.append(attrs.evolve(points[-1], time=max([points[-1].time, *followed])))
        times = [point.time for point in points]
        survival, low, high = (
            [math.nan if (share := getattr(p, key)) is None else 100 * share for p in points]
            for key in ("survival", "low", "high")
        )
        colour = _COLOURS[index % len(_COLOURS)]
        look = {"color": colour, "linestyle": _DASHES[index % len(_DASHES)], "clip_on": False}
        if not is_exact and len(points) <= _MOST_DOTS:
            look |= {"marker": "o", "markersize": 3}
        axes.step(times, survival, where="post", **look)
        if len(groups) <= _MOST_BANDS:
            axes.fill_between(times, low, high, step="post", color=colour, alpha=0.13, linewidth=0)
            lowest = min(lowest, *low[:-1], 100)
        last, lowest = max(last, times[-1]), min(lowest, *survival)
    floor = max(0, lowest - max((100 - lowest) / 8, 0.1))
    axes.set(xlabel=wrapped(time, 70), ylabel="Event-free (%)", ylim=(floor, 100))
    axes.grid(axis="y")
    if len(groups) > 1:
        labels = [wrapped(name, 40) for name, _ in groups]
        columns = max(1, 64 // (8 + max(map(len, labels))))
        place = {"loc": "lower left", "bbox_to_anchor": (0, 1), "ncols": columns}
        axes.legend(axes.lines, labels, **place)
    if test:
        axes.text(0.02, 0.04, test, transform=axes.transAxes, backgroundcolor="white", zorder=0.9)
    _draw_at_risk(groups, last, wrapped(time, 70).count("\n"), axes)


def _draw_at_risk(groups: list[tuple[str, Curve]], last: float, lines: int, axes: Any) -> None:
    """`last` is where the longest curve ends, and `lines` the extra lines of the axis's label."""
    at_risk = [{tick.time: tick.rows for tick in group.at_risk or ()} for _, group in groups]
    times = sorted({time for ticks in at_risk for time, rows in ticks.items() if rows != 0})
    end = max(last, *times, 0) or 1
    widest = max(len(f"{value:,.6g}") for value in [*times, *(g.rows or 0 for _, g in groups)])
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
    for (name, _), rows in zip(groups, at_risk, strict=True):
        label = wrapped(name, 24)
        axes.text(-gap * 0.85, y, label, ha="right", **place)
        for tick in ticks:
            axes.text(tick, y, count(rows[tick]) if tick in rows else "", ha="center", **place)
        y -= (1.1 + label.count("\n")) * LINE / _HEIGHT
