"""The tables and plots of a model's weights, its heterogeneity and its calibration."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from fedcomp.analytics.methods.regress.effects import (
    Effects,
    effect_decimals,
    effect_text,
    has_ratios,
    measure,
    span,
)
from fedcomp.analytics.methods.regress.propensity import BALANCED, ON_THE_TREATED
from fedcomp.analytics.methods.regress.results import (
    Calibration,
    Heterogeneity,
    ProportionalHazards,
    Weighting,
)
from fedcomp.analytics.report import Context, Figure, Row, Table
from fedcomp.analytics.report.charts import DASHED, Line, Stack, forest
from fedcomp.analytics.report.numbers import (
    HIDDEN,
    NO_VALUE,
    count,
    decimals_for,
    fixed,
    listed,
    p_phrase,
    p_value,
)
from fedcomp.analytics.report.pictures import BLUE, FAINT


def _balance_label(name: str, given: str, context: Context) -> str:
    """A term is a variable, or VARIABLE=LEVEL."""
    variable, _, level = name.partition("=")
    if level and ":" not in name and given.endswith(f": {level}"):
        return f"{context.label(variable, given.removesuffix(f': {level}'))}: {level}"
    return context.label(name, given)


def weighting_notes(weighting: Weighting) -> Iterator[str]:
    if weighting.estimand == ON_THE_TREATED:
        yield "Controls were weighted by their odds of treatment, for the effect on the treated."
    else:
        yield "Records were weighted by the inverse probability of treatment."
    if caps := [f"{arm.cap:.4g} ({name})" for name, arm in weighting.arms.items() if arm.cap]:
        yield f"Weights were capped at {listed(caps)}."


def proportional_hazards(found: ProportionalHazards, effects: Effects) -> Table:
    tests = [(effects.variable_label(name), test) for name, test in found.terms.items()]
    if len(tests) > 1:
        tests.append(("All terms", found))
    rows = [Row(name, [fixed(t.statistic, 2), count(t.dof), p_value(t.p)]) for name, t in tests]
    header = ["Variable", "F" if found.name == "F" else "χ²", "Degrees of freedom", "P"]
    legend = "A small P value suggests that the effect changes with time."
    return Table("Test of proportional hazards", header, rows, [], legend)


def balance(weighting: Weighting, context: Context) -> Iterator[Table | Figure]:
    rows, drawn = [], []
    for name, entry in weighting.balance.items():
        label, stages = _balance_label(name, entry.label, context), (entry.before, entry.after)
        largest = max(abs(mean or 0) for each in stages for mean in (each.control, each.treated))
        decimals, cells = decimals_for(largest / 10), []
        for stage in stages:
            for value, places in (
                (stage.control, decimals),
                (stage.treated, decimals),
                (stage.smd, 3),
            ):
                cells.append(HIDDEN if stage.control is None else fixed(value, places))
        rows.append(Row(label, cells))
        if entry.before.smd is not None and entry.after.smd is not None:
            drawn.append((label, entry.before.smd, entry.after.smd))
    header = ["Variable", "Control", "Treated", "SMD"]
    header += [f"{name} (weighted)" for name in header[1:]]
    sizes = " ".join(
        f"{name.title()}: n = {count(arm.rows)} (effective, {fixed(arm.effective_rows, 0)})."
        for name, arm in weighting.arms.items()
    )
    treated = f"Treated means {context.label(weighting.treatment)}."
    legend = "Values are means, or proportions of a level. SMD, absolute standardised difference."
    title = "Balance before and after propensity weighting"
    yield Table(title, header, rows, [f"{treated} {sizes}"], legend)
    stack = Stack([label for label, _, _ in drawn])

    def draw(axes: Any) -> None:
        stack.draw(axes)
        _, before, after = zip(*drawn, strict=True)
        for y in stack.middles:
            axes.axhline(y, color=FAINT, linewidth=0.8)
        look = {"color": BLUE, "clip_on": False, "markersize": 5}
        axes.plot(before, stack.middles, "o", markerfacecolor="white", label="Before", **look)
        axes.plot(after, stack.middles, "o", label="After weighting", **look)
        axes.axvline(BALANCED, **DASHED)
        axes.set_xlim(0, 1.1 * max(BALANCED, *before, *after))
        axes.set_xlabel("Absolute standardised difference")
        axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2)

    if drawn:
        note = f"{treated} The dashed line is at {BALANCED}."
        yield Figure(title, draw, [note], (3.8, stack.height))


def heterogeneity(compared: Heterogeneity, effects: Effects) -> Iterator[Table | Figure]:
    found = {name: spread for name, spread in compared.terms.items() if spread}
    if not found:
        return
    decimals = effect_decimals(spread.random for spread in found.values())
    largest = max(spread.tau2 or 0 for spread in found.values())
    rows, lines = [], []
    for name, spread in found.items():
        term = effects.result.terms[name]
        label = effects.full_label(term)
        pooled = effect_text(spread.random, decimals)
        figures = [fixed(spread.q, 2), p_value(spread.p), fixed(100 * spread.i2, 0)]
        figures.append(fixed(spread.tau2, min(max(3, decimals_for(largest)), 6)))
        rows.append(Row(label, [pooled, count(spread.sites), *figures]))
        if spread.by_site:
            lines.append(Line(label))
            for site, estimate in spread.by_site.items():
                shown = effect_text(estimate, decimals) if estimate else NO_VALUE
                rows.append(Row(site, [shown], is_indented=True))
                lines.append(Line(site, [shown], span(estimate), is_indented=True))
            lines.append(Line("Random effects", [pooled], span(spread.random), is_indented=True))
    words = measure(effects.result)
    header = ["Variable", f"{words} (95% CI)", "Sites", "Q", "P", "I² (%)", "τ²"]
    note = "Pooled by DerSimonian and Laird's method, with random effects. P is for Cochran's Q."
    yield Table("Heterogeneity between sites", header, rows, [note])
    if any(line.span for line in lines):
        yield forest("Estimates by site", header[1:2], lines, words, has_ratios(effects.result))


def calibration(found: Calibration, outcome: str) -> Figure:
    notes = [
        f"The records that the model was fitted to, in {len(found.groups)} groups by predicted "
        f"risk. Brier score {fixed(found.brier, 3)}."
    ]
    if found.hosmer_lemeshow:
        notes.append(f"Hosmer–Lemeshow test: {p_phrase(found.hosmer_lemeshow.p)}.")

    def draw(axes: Any) -> None:
        predicted = [100 * group.predicted for group in found.groups]
        observed = [100 * group.observed for group in found.groups]
        ends = 0, min(1.1 * max(*predicted, *observed), 100)
        axes.plot(ends, ends, **DASHED)
        axes.plot(predicted, observed, "o", color=BLUE, markersize=5, clip_on=False)
        axes.set(xlim=ends, ylim=ends, xlabel="Predicted risk (%)", ylabel="Observed risk (%)")

    return Figure(f"Calibration: {outcome}", draw, notes, (2.5, 2.5))
