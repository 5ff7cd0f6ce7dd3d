"""Table 1, with its correlations and histograms."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import Any

from fedcomp.analytics.encoding import to_json
from fedcomp.analytics.methods.stats.results import (
    Bin,
    Column,
    Correlations,
    Entry,
    GroupTest,
    Level,
    Numbers,
    Summary,
)
from fedcomp.analytics.report import Context, Document, Figure, Row, Table
from fedcomp.analytics.report.numbers import (
    HIDDEN,
    NO_VALUE,
    count,
    decimals_for,
    fixed,
    interval,
    listed,
    p_value,
    percent,
)
from fedcomp.analytics.report.pictures import BLUE, wrapped

# There are more marks than kinds of test.
_MARKS = "ᵃᵇᶜᵈᵉᶠᵍʰⁱʲᵏˡᵐⁿᵒᵖ"
_CENTRES = {"mean": "mean (SD)", "median": "median (IQR)"}


def document(result: Summary, context: Context) -> Document:
    blocks: list[Table | Figure] = [*tables(result, context), *histograms(result, context)]
    return Document(blocks, data=[*_data(result)])


def methods_sentence(result: Summary, context: Context) -> str:
    columns, ways = result.columns.values(), []
    if any(column.overall.levels is None for column in columns):
        ways.append(f"continuous variables by {listed([_CENTRES[c] for c in _centres(context)])}")
    if any(column.overall.levels is not None for column in columns):
        ways.append("categories by counts and percentages")
    text = f"We described {', and '.join(ways) or 'the records'}."
    ways = list(dict.fromkeys(_test_name(test) for test in _tests_shown(result, context)))
    if any(column.difference for column in columns):
        ways.append("standardised mean differences")
    if ways and result.by:
        by = context.label(result.by, result.by_label)
        text += f" We compared the groups of {by} by {listed(ways)}."
    return f"{text} Correlations are Pearson's." if result.correlations else text


def tables(result: Summary, context: Context) -> Iterator[Table]:
    yield _characteristics(result, context)
    if result.correlations and result.correlations.columns:
        yield _correlations(result, result.correlations, context)


def _centres(context: Context) -> list[str]:
    return [name for name in _CENTRES if context.options.get("centre") in (name, "both", None)]


def _tests_of(column: Column, context: Context) -> dict[str, GroupTest]:
    """The tests to show, by the centre that each is beside. A category's is under ""."""
    found = {}
    for test in column.tests or ():
        centre = "mean" if test.exact_ranks is None else "median"
        if column.overall.levels is not None:
            found[""] = test
        elif centre in _centres(context):
            found[centre] = test
    is_wanted = context.options.get("tests", True)
    return {centre: test for centre, test in found.items() if is_wanted and test.p is not None}


def _tests_shown(result: Summary, context: Context) -> list[GroupTest]:
    return [test for each in result.columns.values() for test in _tests_of(each, context).values()]


def _test_name(test: GroupTest) -> str:
    return test.name if test.name.endswith(("ANOVA", "test")) else f"{test.name} test"


def _test_note(test: GroupTest) -> str:
    name = _test_name(test)[0].upper() + _test_name(test)[1:]
    if test.sparse:
        return f"{name}, approximate since an expected count is under 5"
    if test.exact_ranks is False:
        return f"{name}, approximate since close values share a rank"
    return name


def _decimals(numbers: Numbers) -> int:
    spread = numbers.std or abs(numbers.mean or 0)
    if numbers.median is not None and numbers.q1 is not None and numbers.q3 is not None:
        # An outlier's standard deviation would round the quartiles away.
        usual = numbers.q3 - numbers.q1 or abs(numbers.median)
        if 0 < usual < spread / 10:
            spread = usual
    return decimals_for(spread)


def _centre(entry: Entry, centre: str, decimals: int) -> str:
    numbers = entry.numbers or Numbers()
    if getattr(numbers, centre) is None:
        return NO_VALUE if entry.count == 0 else HIDDEN
    if centre == "mean":
        return f"{fixed(numbers.mean, decimals)} ({fixed(numbers.std, decimals)})"
    return interval(*(fixed(each, decimals) for each in (numbers.median, numbers.q1, numbers.q3)))


def _share(entry: Entry, name: str) -> str:
    level = (entry.levels or {}).get(name, Level(None, None))
    return count(level.count) + ("" if level.percent is None else f" ({percent(level.percent)})")


def _entries(column: Column) -> list[Entry]:
    return [column.overall, *(column.groups or {}).values()]


def _lines(name: str, column: Column, context: Context) -> Iterator[tuple[Row, str | None]]:
    """A column's rows, each with the key of the test that goes beside it."""
    entries, label = _entries(column), context.label(name, column.label)
    if column.overall.levels is None:
        decimals = _decimals(column.overall.numbers or Numbers())
        for index, centre in enumerate(_centres(context)):
            cells = [_centre(entry, centre, decimals) for entry in entries]
            words = _CENTRES[centre] if index else f"{label}, {_CENTRES[centre]}"
            yield Row(words, cells, is_indented=index > 0), centre
    elif column.type == "number":
        label = label if context.is_condition(name) else f"{label} = 1"
        yield Row(f"{label}, n (%)", [_share(entry, "1") for entry in entries]), ""
    else:
        yield Row(f"{label}, n (%)", [""] * len(entries)), ""
        for level in column.overall.levels:
            yield Row(level, [_share(entry, level) for entry in entries], True), None
    if column.overall.missing != 0:
        yield Row("missing", [count(entry.missing) for entry in entries], True), None
    if column.overall.withheld:
        yield Row("withheld by small sites", [count(e.withheld) for e in entries], True), None


def _is_inexact(column: Column) -> bool:
    unit = 10.0 ** -_decimals(column.overall.numbers or Numbers())
    errors = [entry.numbers.quantile_error or 0 for entry in _entries(column) if entry.numbers]
    return column.overall.levels is None and max(errors, default=0) > unit / 20


def _characteristics(result: Summary, context: Context) -> Table:
    test_notes = dict.fromkeys(map(_test_note, _tests_shown(result, context)))
    marks = dict(zip(test_notes, _MARKS, strict=False))
    has_smd = any(column.difference for column in result.columns.values())
    rows, inexact = [], []
    for name, column in result.columns.items():
        tests = {
            k: p_value(t.p) + marks[_test_note(t)] for k, t in _tests_of(column, context).items()
        }
        lines = [*_lines(name, column, context)]
        for index, (row, test) in enumerate(lines):
            cells = list(row.cells)
            if marks:
                cells.append("" if test is None else tests.get(test, ""))
            if column.difference and not index:
                smd = column.difference.smd
                is_hidden = smd is None and any(HIDDEN in each.cells for each, _ in lines)
                cells.append(HIDDEN if is_hidden else fixed(smd, 2))
            rows.append(Row(row.label, cells, row.is_indented))
        if "median" in _centres(context) and _is_inexact(column):
            inexact.append(context.label(name, column.label))
    groups = result.groups or {}
    names = context.group_labels(list(groups), result.by, result.by_label)
    everyone = context.patients if result.each_patient_once else context.rows
    header = ["Characteristic", f"All (n = {count(everyone)})"]
    header += [f"{names[name]} (n = {count(group.rows)})" for name, group in groups.items()]
    notes = ["A patient with several records is counted once."] if result.each_patient_once else []
    meanings = {"mean": "SD, standard deviation", "median": "IQR, interquartile range"}
    abbreviations = [meanings[centre] for centre in _centres(context)]
    if marks:
        header.append("P")
        notes.append(" ".join(f"{mark} {note}." for note, mark in marks.items()))
    if has_smd:
        header.append("SMD")
        abbreviations.append("SMD, absolute standardised mean difference")
    if inexact:
        notes.append(f"The last digits of a quartile are approximate for: {', '.join(inexact)}.")
    by = f", by {context.label(result.by, result.by_label)}" if result.by else ""
    legend = f"{'; '.join(abbreviations)}. Percentages are of recorded values."
    return Table(f"Characteristics{by}", header, rows, notes, legend)


def _correlations(result: Summary, found: Correlations, context: Context) -> Table:
    names = [context.label(name, result.columns[name].label) for name in found.columns]
    rows = [
        [name, *(HIDDEN if n is None else fixed(r, 2) for r, n in zip(values, sizes, strict=True))]
        for name, values, sizes in zip(names, found.r, found.rows, strict=True)
    ]
    note = "Pearson's r, over the records that have both values."
    return Table("Correlations", ["Variable", *names], rows, [note])


def histograms(result: Summary, context: Context) -> Iterator[Figure]:
    note = "A bar's area is its count, and a pale bar is open-ended."
    if context.min_cell > 1:
        note += f" A bin with fewer than {context.min_cell} values is merged with a neighbour."
    for name, column in result.columns.items():
        if column.shape and column.shape.histogram:
            label = context.label(name, column.label)
            draw = functools.partial(_draw_histogram, label, column.shape.histogram)
            yield Figure(label, draw, [note], (2, 1.1))


def _draw_histogram(label: str, bins: list[Bin], axes: Any) -> None:
    """An open-ended bin is drawn one usual bin wide."""
    inner = [end for each in bins for end in (each.low, each.high) if end is not None]
    usual = min((b - a for a, b in itertools.pairwise(inner) if b > a), default=1.0)
    bars = []
    for each in bins:
        low = min(inner, default=0) - usual if each.low is None else each.low
        high = max(inner, default=0) + usual if each.high is None else each.high
        width = high - low or usual
        height, alpha = (each.count or 0) / width, 0.45 if None in (each.low, each.high) else 1
        look = {"color": BLUE, "alpha": alpha, "edgecolor": "white", "linewidth": 0.4}
        axes.bar(low, height, width, align="edge", **look)
        bars.append((height, low + width / 2, count(each.count)))
    height, middle, text = max(bars)
    axes.text(middle, height, text, ha="center", va="bottom")
    axes.set(yticks=[], xlabel=wrapped(label, 34))
    axes.spines.left.set_visible(False)
    is_long = any(len(f"{end:g}") > 4 for end in inner)
    # Bars between halves are centred on codes.
    axes.locator_params("x", nbins=3 if is_long else 5, integer=all(e % 1 == 0.5 for e in inner))
    if not inner:
        axes.set_xticks([])


def _data(result: Summary) -> Iterator[dict[str, Any]]:
    """A row for each column, group and level. All the groups together have no `group`."""
    for name, column in result.columns.items():
        for group, entry in [(None, column.overall), *(column.groups or {}).items()]:
            place = {"column": name, "group": group, "level": None}
            yield {**place, "count": entry.count, "missing": entry.missing} | (
                to_json(entry.numbers) or {}
            )
            for level, found in (entry.levels or {}).items():
                yield {**place, "level": level, **to_json(found)}
