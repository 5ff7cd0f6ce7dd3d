"""A validation, as the tables and figures that TRIPOD asks for."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from fedcomp.analytics.methods.inference import NORMAL_FACTOR
from fedcomp.analytics.methods.validate.results import (
    AtSite,
    Benefit,
    Quantisation,
    RiskGroup,
    Validated,
    auc_interval,
)
from fedcomp.analytics.report import HIDDEN, Context, Document, Figure, Table, count, fixed, percent
from fedcomp.analytics.report.charts import DASHED
from fedcomp.analytics.report.numbers import decimals_for, interval
from fedcomp.analytics.report.pictures import BLUE, GREY

# A measure's name, its value and the ends of its interval.
Measure = tuple[str, float | None, float | None, float | None]
_LEAST_GROUPS = 2


def _around(name: str, value: float | None, error: float | None = None) -> Measure:
    if value is None or error is None:
        return name, value, None, None
    return name, value, value - NORMAL_FACTOR * error, value + NORMAL_FACTOR * error


def _measures(result: Validated) -> Iterator[Measure]:
    if result.classes:
        yield _around("Accuracy", result.accuracy)
    if len(result.classes or ()) == 2:
        yield _around("Sensitivity", result.sensitivity)
        yield _around("Specificity", result.specificity)
    if result.auc is not None:
        yield "AUC", result.auc, result.auc_low, result.auc_high
    others = [
        _around("Brier score", result.brier),
        _around("Root mean squared error", result.rmse),
        _around("Mean absolute error", result.mae),
        _around("R²", result.r_squared),
    ]
    if line := result.calibration:
        others += [
            _around("Calibration slope", line.slope, line.slope_se),
            _around("Calibration intercept", line.intercept, line.intercept_se),
            _around("Observed / expected", line.observed_to_expected),
        ]
    yield from (measure for measure in others if measure[1] is not None)


def _cell(value: float | None, low: float | None = None, high: float | None = None) -> str:
    if value is None:
        return HIDDEN
    decimals = (
        max(decimals_for(abs(value)), 3 if abs(value) < 10 else 1) if abs(value) > 1e-6 else 3
    )
    texts = [fixed(each, decimals) for each in (value, low, high)]
    return texts[0] if low is None else interval(*texts)


def _notes(result: Validated) -> Iterator[str]:
    if result.classes and len(result.classes) == 2:
        yield f"The positive class is {result.classes[1]}."
    if result.auc_error and result.auc_error >= 0.0005:
        yield f"Scores were counted in bins, so the AUC is exact to within {result.auc_error:.3f}."
    if result.calibration:
        yield "The calibration intercept is that with the slope held at 1."
    if result.hide_model:
        yield "The model was hidden from the sites."


def _confusion(result: Validated) -> Table:
    classes = result.classes or []
    lines = zip(classes, result.confusion or [], strict=True)
    rows = [[str(name), *map(count, line)] for name, line in lines]
    return Table("Confusion matrix", ["True class", *(f"predicted {c}" for c in classes)], rows)


def _sites(result: Validated, sites: dict[str, AtSite]) -> Table:
    if not result.classes:
        rows = [[n, count(s.rows), _cell(s.rmse), _cell(s.mean_error)] for n, s in sites.items()]
        return Table("By site", ["Site", "n", "Root mean squared error", "Mean error"], rows)
    header = ["Site", "n", "Events", "AUC (95% CI)", "Observed / expected"]
    rows = [
        [
            name,
            count(own.rows),
            count(own.events),
            _cell(own.auc, *auc_interval(own.auc, own.auc_se)),
            _cell(own.observed_to_expected),
        ]
        for name, own in sites.items()
    ]
    width = len(header) if result.calibration else -1
    notes = [] if result.auc_i2 is None else [f"I² of the AUCs: {percent(100 * result.auc_i2)}%."]
    return Table("By site", header[:width], [row[:width] for row in rows], notes)


def _rounding(found: Quantisation) -> Table:
    rows = [
        ["The sites learn", found.sites_learn],
        ["Predictions that change (%)", percent(100 * found.changed_predictions)],
        ["Mean shift of a score", _cell(found.mean_score_shift)],
        ["Largest shift of a score", _cell(found.largest_score_shift)],
    ]
    return Table("Rounding the model", ["", "Value"], rows, [f"Measured on {found.measured_on}."])


def _calibration_plot(groups: list[RiskGroup], outcome: str) -> Figure:
    def draw(axes: Any) -> None:
        for group in groups:
            # Wilson's interval.
            n, z = group.rows, NORMAL_FACTOR
            middle = (group.events + z * z / 2) / (n + z * z)
            half = z * (group.events * (n - group.events) / n + z * z / 4) ** 0.5 / (n + z * z)
            ends = 100 * (middle - half), 100 * (middle + half)
            axes.plot([100 * group.predicted] * 2, ends, color=BLUE, linewidth=0.8)
            point = 100 * group.predicted, 100 * group.events / n
            axes.plot(*point, "o", color=BLUE, markersize=4, clip_on=False)
        top = 0, min(max(*axes.get_xlim(), *axes.get_ylim()), 100)
        axes.plot(top, top, **DASHED)
        axes.set(xlim=top, ylim=top, xlabel="Predicted risk (%)", ylabel="Observed risk (%)")

    notes = [f"{len(groups)} groups by predicted risk, with 95% intervals."]
    return Figure(f"Calibration: {outcome}", draw, notes, (2.5, 2.5))


def _decision_plot(curve: list[Benefit], outcome: str) -> Figure:
    def draw(axes: Any) -> None:
        risks, top = [100 * each.threshold for each in curve], curve[0].model
        axes.plot(risks, [each.model for each in curve], ".-", color=BLUE, label="Model")
        axes.plot(risks, [each.treat_all for each in curve], color=GREY, label="Treat all")
        axes.axhline(0, label="Treat none", **DASHED)
        axes.set(ylim=(-top / 4, 1.1 * top), xlabel="Threshold risk (%)", ylabel="Net benefit")
        axes.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))

    return Figure(f"Decision curve: {outcome}", draw, [], (3.5, 2.5))


def document(result: Validated, context: Context) -> Document:
    outcome, measures = context.label(result.label), [*_measures(result)]
    rows = [[name, _cell(*values)] for name, *values in measures]
    title = f"Validation of {result.model}: {outcome}"
    blocks: list[Table | Figure] = [
        Table(title, ["Measure", "Estimate (95% CI)"], rows, [*_notes(result)])
    ]
    if result.confusion:
        blocks.append(_confusion(result))
    if result.by_site:
        blocks.append(_sites(result, result.by_site))
    if result.quantisation:
        blocks.append(_rounding(result.quantisation))
    groups = (result.calibration and result.calibration.groups) or []
    if result.decision_curve and len(groups) >= _LEAST_GROUPS:
        blocks += [
            _calibration_plot(groups, outcome),
            _decision_plot(result.decision_curve, outcome),
        ]
    data = [dict(zip(("measure", "value", "low", "high"), each, strict=True)) for each in measures]
    return Document(blocks, data=data)


def methods_sentence(result: Validated, context: Context) -> str:
    text = f"We validated a fitted model ({result.model}) of {context.label(result.label)}"
    if not result.classes:
        return f"{text} by its errors, and by regressing the outcome on its predictions."
    if result.auc is None:
        return f"{text} by its confusion matrix."
    text += " by the area under the ROC curve (AUC), with DeLong's standard error."
    if result.calibration:
        text += (
            " We assessed calibration by logistic regression on its log odds and in groups of "
            "predicted risk, and clinical use by a decision curve."
        )
    return text
