"""The tables and the forest plot of a model's subgroups, and of its standardised risks or means."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from fedcomp.analytics.methods.regress.effects import (
    Effects,
    effect_decimals,
    effect_text,
    has_ratios,
    measure,
    span,
)
from fedcomp.analytics.methods.regress.results import LevelSize, Marginal, Subgroups
from fedcomp.analytics.report import Figure, Row, Table
from fedcomp.analytics.report.charts import Line, forest
from fedcomp.analytics.report.numbers import (
    HIDDEN,
    NO_VALUE,
    count,
    decimals_for,
    fixed,
    interval,
    p_value,
)


def subgroups(found: Mapping[str, Subgroups | None], effects: Effects) -> Iterator[Table | Figure]:
    """A table and a plot for each column of the first term."""
    result, context = effects.result, effects.context
    splits = {name: own for name, own in found.items() if own}
    levels = [level for own in splits.values() for level in own.levels.values()]
    for name in levels[0].terms if levels else ():
        term, words = result.terms[name], measure(result)
        pair = [term.level, result.references.get(term.variable)] if term.level else ["1", "0"]
        arms = [arm for arm in pair if arm in levels[0].arms]
        variable = effects.variable_label(term.variable)
        sizes = "events/n" if any(a.events for own in levels for a in own.arms.values()) else "n"
        header = [f"{arm if term.level else f'{variable} = {arm}'} ({sizes})" for arm in arms]
        header = [*(header or ["n"]), f"{words} (95% CI)", "P for interaction"]
        decimals = effect_decimals(level.terms[name] for level in levels)

        def size(own: LevelSize, sizes: str = sizes) -> str:
            return count(own.rows) if sizes == "n" else f"{count(own.events)}/{count(own.rows)}"

        blank = [""] * (len(header) - 2)
        lines = [Line("All", [*blank, effect_text(term.estimate, decimals)], span(term.estimate))]
        for column, own in splits.items():
            lines.append(Line(context.label(column, own.label), [*blank, "", p_value(own.p)]))
            for label, level in own.levels.items():
                cells = [size(level.arms[arm]) for arm in arms if arm] or [count(level.rows)]
                estimate = level.terms[name]
                cells.append(effect_text(estimate, decimals))
                # The levels of a condition are named by it, and by its opposite.
                shown = context.label(label) if column in own.levels else label
                lines.append(Line(shown, cells, span(estimate), is_indented=True))
        title = f"Subgroups: {effects.full_label(term)}"
        notes = [
            "Each column's effects are from the model with its interaction added. P is for a Wald "
            f"test of that interaction. {NO_VALUE} No estimate, or suppressed."
        ]
        rows = [Row(line.label, line.cells, line.is_indented) for line in lines]
        yield Table(title, ["Subgroup", *header], rows, notes, "CI, confidence interval.")
        if any(line.span for line in lines):
            is_hidden = any(HIDDEN in cell for line in lines for cell in line.cells)
            more = [f"{HIDDEN} Suppressed."] if is_hidden else []
            yield forest(title, header, lines, words, has_ratios(result), [*notes, *more])


def marginal(found: Marginal, effects: Effects, outcome: str) -> Table:
    unit = 100 if found.of == "risk" else 1
    decimals = decimals_for(min(unit * (own.se or 0) for own in found.contrasts.values()))

    def text(*values: float | None, times: float = unit, places: int = decimals) -> str:
        shown = [fixed(value * times, places) for value in values if value is not None]
        return interval(*shown) if len(shown) == 3 else NO_VALUE

    rows = []
    for level, own in found.means.items():
        cells = ["Reference"]
        if against := found.contrasts.get(level):
            cells = [
                text(against.difference, against.low, against.high),
                text(against.ratio, against.ratio_low, against.ratio_high, times=1, places=2),
                p_value(against.p),
            ]
        rows.append(Row(level, [text(own.mean, own.low, own.high), *cells]))
    label, percent = effects.variable_label(found.column), ", %" if unit > 1 else ""
    header = [f"{found.of.title()}{percent}", f"Difference{percent}", "Ratio"]
    note = (
        f"The model's mean prediction if every record had that level of {label}. Intervals are by "
        "the delta method, and P is for the difference."
    )
    return Table(
        f"Standardised {found.of}s: {outcome}",
        [label, *(f"{name} (95% CI)" for name in header), "P"],
        rows,
        [note],
        "CI, confidence interval.",
    )
