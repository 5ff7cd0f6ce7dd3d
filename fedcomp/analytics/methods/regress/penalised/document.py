"""The shrunken terms, the path of strengths, and the out-of-fold figures."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from fedcomp.analytics.methods.regress.document import Wording, first_note
from fedcomp.analytics.methods.regress.effects import INTERCEPT, Effects, has_ratios, measure
from fedcomp.analytics.methods.regress.findings.penalised import CrossValidation, Path, Penalty
from fedcomp.analytics.methods.regress.penalised.path import GIVEN, ONE_SE
from fedcomp.analytics.methods.regress.results import SUPPRESSED, Regression, Term
from fedcomp.analytics.report import Context, Figure, Table
from fedcomp.analytics.report.charts import DASHED
from fedcomp.analytics.report.numbers import HIDDEN, NO_VALUE, count, decimals_for, fixed, listed
from fedcomp.analytics.report.pictures import BLUE

_NAMES = {"lasso": "a lasso", "elasticnet": "an elastic-net", "ridge": "a ridge"}
_OPTIMISTIC = "The strength was chosen on these same folds, so the figures are a little optimistic."


def _figure(value: float | None) -> str:
    return NO_VALUE if value is None else fixed(value, max(3, decimals_for(abs(value))))


def _deviance(result: Regression) -> str:
    return "Mean squared error" if result.model == "linear" else "Deviance per record"


def method_notes(result: Regression) -> Iterator[str]:
    if penalty := result.penalty:
        mix = f" and mix {penalty.mix:g}" if penalty.name == "elasticnet" else ""
        yield (
            f"The standardised terms had {_NAMES[penalty.name]} penalty of strength "
            f"{penalty.strength:g}{mix}."
        )
    if penalty and penalty.rule != GIVEN:
        folds = f"{penalty.path.folds}-fold " if penalty.path else ""
        rule = "had the least deviance"
        if penalty.rule == ONE_SE:
            rule = "was the greatest within one standard error of the least deviance"
        yield f"That strength {rule} in {folds}cross-validation."
    if found := result.cross_validation:
        way = "leaving out each site" if found.by_site else f"{found.folds}-fold cross-validation"
        folds = (
            ", on the folds that chose the strength" if penalty and penalty.rule != GIVEN else ""
        )
        yield f"Performance was estimated by {way}{folds}."


def _cells(term: Term, with_ratio: bool) -> list[str]:
    coef = term.estimate.coef
    if term.problem or coef is None:
        return [HIDDEN if term.problem == SUPPRESSED else f"Left out ({term.problem})"]
    if coef == 0:
        return ["0", *(["1"] if with_ratio else [])]
    ratio = next(iter(term.estimate.ratios.values()), None)
    return [_figure(coef), *([_figure(ratio)] if with_ratio and term.variable != INTERCEPT else [])]


def penalised(
    result: Regression, penalty: Penalty, context: Context, words: Wording
) -> Iterator[Table | Figure]:
    effects, with_ratio = Effects(result, context), has_ratios(result)
    outcome = context.label(result.label, result.outcome_label)
    rows = [[effects.full_label(term), *_cells(term, with_ratio)] for term in result.terms.values()]
    notes = [first_note(result, context, words)]
    if levels := [
        f"{effects.variable_label(n)}: {level}" for n, level in result.references.items()
    ]:
        notes.append(f"The reference levels are {listed(levels)}.")
    notes.append("The coefficients are shrunk towards zero, so they have no intervals or P values.")
    header = ["Variable", "Coefficient", *([measure(result)] if with_ratio else [])]
    yield Table(f"{words.name}: {outcome}", header, rows, notes)
    if penalty.path:
        yield _path_chart(penalty.path, _deviance(result), outcome)


def _path_chart(path: Path, measured: str, outcome: str) -> Figure:
    def draw(axes: Any) -> None:
        strengths, means, errors = zip(
            *((point.strength, point.deviance, point.se) for point in path.points), strict=True
        )
        axes.errorbar(strengths, means, errors, fmt="o", color=BLUE, markersize=3, linewidth=0.6)
        for strength in (path.best, path.one_se):
            axes.axvline(strength, **DASHED)
        axes.set(xscale="log", xlabel="Strength (log scale)", ylabel=measured)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
        top, marked = axes.secondary_xaxis("top"), path.points[:: len(path.points) // 10 + 1]
        top.set_ticks([each.strength for each in marked], [str(each.terms) for each in marked])
        top.minorticks_off()
        top.set_xlabel("Terms kept")

    note = (
        f"Means over {path.folds} folds, with one standard error. The lines mark the least, at "
        f"{path.best:g}, and the greatest strength within one error of it, {path.one_se:g}."
    )
    return Figure(f"Choice of the strength: {outcome}", draw, [note], (4, 2.4))


def cross_validation(
    result: Regression, found: CrossValidation, context: Context
) -> Iterator[Table]:
    line, outcome = found.calibration, context.label(result.label, result.outcome_label)
    measures = {
        _deviance(result): found.deviance,
        "Its standard error": found.deviance_se,
        "Brier score": found.brier,
        "AUC": found.auc,
        "Root mean squared error": found.rmse,
        "Mean absolute error": found.mae,
        "R²": found.r_squared,
        "Calibration slope": line.slope if line else None,
        "Calibration intercept": line.intercept if line else None,
    }
    rows = [[name, _figure(value)] for name, value in measures.items() if value is not None]
    notes = [f"Each record was predicted by the fit that left out its fold, one of {found.folds}."]
    if line:
        notes.append("The calibration intercept is that with the slope held at 1.")
    if result.penalty and result.penalty.rule != GIVEN:
        notes.append(_OPTIMISTIC)
    yield Table(f"Cross-validation: {outcome}", ["Measure", "Out of fold"], rows, notes)
    if sites := found.by_site:
        width = 3 + any(each.auc is not None for each in sites.values())
        rows = [[n, count(s.rows), _figure(s.deviance), _figure(s.auc)] for n, s in sites.items()]
        header = ["Site left out", "n", _deviance(result), "AUC"]
        yield Table(f"Each site in turn: {outcome}", header[:width], [r[:width] for r in rows])
