"""What a report says of a model's random effects."""

from __future__ import annotations

from collections.abc import Iterator

from fedcomp.analytics.methods.regress.effects import INTERCEPT, Effects, has_ratios
from fedcomp.analytics.methods.regress.findings import mixed as findings
from fedcomp.analytics.methods.regress.mixed.integrals import POINTS
from fedcomp.analytics.methods.regress.results import Regression
from fedcomp.analytics.report import Context, Row, Table
from fedcomp.analytics.report.numbers import HIDDEN, NO_VALUE, count, decimals_for, fixed, listed

_ESTIMATION = {
    findings.REML: "restricted maximum likelihood",
    findings.QUADRATURE: f"adaptive Gauss–Hermite quadrature with up to {POINTS} points",
    findings.LAPLACE: "Laplace's approximation",
}


def _effect_label(name: str, effects: Effects) -> str:
    return "Intercept" if name == INTERCEPT else effects.term_label(effects.result.terms[name])


def method_notes(result: Regression, context: Context) -> Iterator[str]:
    effects = Effects(result, context)
    for name, variation in (result.random or {}).items():
        slopes = [f"slope for {_effect_label(slope, effects)}" for slope in variation.slopes or ()]
        yield (
            f"Each {context.label(name)} ({count(variation.groups)} groups) had a random "
            f"{listed(['intercept', *slopes])}."
        )
    yield f"The model was fitted by {_ESTIMATION[str(result.estimation)]}."


def _sd(value: float | None) -> str:
    return HIDDEN if value is None else fixed(value, decimals_for(value / 10) if value else 0)


def table(result: Regression, context: Context) -> Table:
    effects, rows, random = Effects(result, context), [], result.random or {}
    has_slopes = any(variation.slopes for variation in random.values())
    for name, variation in random.items():
        icc = HIDDEN if variation.icc is None else fixed(variation.icc, 3)
        cells = [count(variation.groups), _sd(variation.sd), icc, *([""] if has_slopes else [])]
        rows.append(Row(f"{context.label(name)}: intercept", cells))
        for term, slope in (variation.slopes or {}).items():
            pairs = (NO_VALUE if r is None else fixed(r, 2) for r in slope.correlations.values())
            cells = ["", _sd(slope.sd), "", ", ".join(pairs)]
            rows.append(Row(_effect_label(term, effects), cells, is_indented=True))
    notes = ["SDs and ICCs are on the scale of the linear predictor."] if has_ratios(result) else []
    if has_slopes:
        notes.append(
            "A slope's correlations are with the effects above it. The ICC holds at the means of "
            "the terms that have slopes."
        )
    header = ["Effect", "Groups", "SD", "ICC", *(["Correlations"] if has_slopes else [])]
    title = f"Random effects: {context.label(result.label, result.outcome_label)}"
    legend = "SD, standard deviation between the groups. ICC, intraclass correlation."
    return Table(title, header, rows, notes, legend)
