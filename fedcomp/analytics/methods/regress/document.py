"""A model's table, its forest plot and its splines. Nothing here names a family."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import attrs

from fedcomp.analytics.encoding import to_json
from fedcomp.analytics.methods.regress import contrasts, diagnostics
from fedcomp.analytics.methods.regress.effects import INTERCEPT, Effects, has_ratios, measure, span
from fedcomp.analytics.methods.regress.results import Regression, Shape
from fedcomp.analytics.methods.stats import document as described
from fedcomp.analytics.models.families import families
from fedcomp.analytics.report import Context, Document, Figure, Row, Table
from fedcomp.analytics.report.charts import DASHED, forest, padded, ratio_ticks
from fedcomp.analytics.report.numbers import (
    HIDDEN,
    count,
    decimals_for,
    fixed,
    listed,
    p_phrase,
    p_value,
)
from fedcomp.analytics.report.pictures import BLUE, wrapped
from fedcomp.core.formatting import counted

# Any other measure is called by its key.
_MEASURES = {
    "r_squared": "R²",
    "residual_std": "Residual SD",
    "log_likelihood": "Log-likelihood",
    "dof": "Residual degrees of freedom",
    "auc": "Area under the ROC curve",
    "theta_se": "Standard error of theta",
}
# Fewer groups cannot show whether risks are well calibrated.
_LEAST_RISK_GROUPS = 3


@attrs.frozen
class Wording:
    """What a report calls the model and its `records`, and its `notes` on the method."""

    name: str
    records: str
    notes: tuple[str, ...]


def wording(result: Regression, context: Context) -> Wording:
    family = families().get(result.model)
    name = f"{(family and family.title) or result.model.capitalize()} regression"
    return Wording(name, "the complete records", tuple(_method_notes(result, context)))


def document(result: Regression, context: Context, words: Wording) -> Document:
    blocks = [*_blocks(Effects(result, context), words)]
    if result.table:
        tables = described.tables(result.table, context)
        blocks = [*tables, *blocks, *described.histograms(result.table, context)]
    data = [{"term": name, **to_json(term)} for name, term in result.terms.items()]
    for row in data:
        crude = to_json((result.crude or {}).get(row["term"])) or {}
        row |= {f"crude_{key}": value for key, value in crude.items()}
    return Document(blocks, data=data)


def methods_sentence(result: Regression, context: Context, words: Wording) -> str:
    effects = Effects(result, context)
    variables = dict.fromkeys(t.variable for t in result.terms.values() if t.variable != INTERCEPT)
    terms = [
        effects.variable_label(name)
        + (" (as a restricted cubic spline)" if effects.is_spline(name) else "")
        for name in variables
    ]
    outcome = context.label(result.label, result.outcome_label)
    parts = f"terms for {listed(terms)}" if terms else "only an intercept"
    text = f"{words.name} of {outcome}, on {words.records}, had {parts}."
    sentences = [text, *words.notes]
    if result.marginal:
        sentences.append(
            f"The {result.marginal.of} at each level of "
            f"{effects.variable_label(result.marginal.column)} was standardised to all the "
            "records, with intervals by the delta method."
        )
    if splits := [
        context.label(n, own.label) for n, own in (result.subgroups or {}).items() if own
    ]:
        sentences.append(
            f"Effects in subgroups of {listed(splits)} came from adding one interaction at a time, "
            "with its Wald test."
        )
    if result.ph_test:
        sentences.append("Proportional hazards were tested by Grambsch and Therneau's method.")
    if result.heterogeneity:
        sentences.append("The sites' own estimates were compared by Cochran's Q and I².")
    return " ".join(sentences)


def _blocks(effects: Effects, words: Wording) -> Iterator[Table | Figure]:
    result, context = effects.result, effects.context
    outcome = context.label(result.label, result.outcome_label)
    levels = [*dict.fromkeys(term.outcome for term in result.terms.values())]
    reference = next(iter(result.outcome_levels or ()), None)
    for level in levels:
        if level is None:
            yield from _coefficients(effects, outcome, words)
            continue
        terms, crude = (_at_level(level, result, each) for each in (result.terms, result.crude))
        own = Effects(attrs.evolve(result, terms=terms, crude=crude, joint_tests={}), context)
        yield from _coefficients(own, f"{outcome}, {level} against {reference}", words)
    if any(levels) and any(result.joint_tests.values()):
        rows = [
            Row(effects.variable_label(name), [count(test.dof), p_value(test.p)])
            for name, test in result.joint_tests.items()
            if test
        ]
        header = ["Variable", "Degrees of freedom", "P"]
        yield Table(f"Joint Wald tests over all levels of {outcome}", header, rows)
    if result.ph_test:
        yield diagnostics.proportional_hazards(result.ph_test, effects)
    if result.marginal:
        yield contrasts.marginal(result.marginal, effects, outcome)
    if result.subgroups:
        yield from contrasts.subgroups(result.subgroups, effects)
    if result.iptw:
        yield from diagnostics.balance(result.iptw, context)
    if result.heterogeneity:
        yield from diagnostics.heterogeneity(result.heterogeneity, effects)
    calibration = result.performance.calibration if result.performance else None
    if calibration and len(calibration.groups) >= _LEAST_RISK_GROUPS:
        yield diagnostics.calibration(calibration, outcome)


def _at_level(level: str, result: Regression, by_term: Mapping[str, Any] | None) -> Any:
    """The entries for one level of a multinomial outcome, under the names of their columns."""
    names = [name for name, term in result.terms.items() if term.outcome == level]
    return by_term and {n.removeprefix(f"{level}:"): by_term[n] for n in names if n in by_term}


def first_note(result: Regression, context: Context, words: Wording) -> str:
    """The numbers of records and outcomes, and how the model was fitted."""
    sizes = f"n = {count(context.rows)}"
    if result.outcomes and result.outcomes.events is not None:
        sizes += f", with {counted(result.outcomes.events, 'event')}"
    if result.outcome_levels:
        sizes += f" ({'; '.join(f'{k}: {count(n)}' for k, n in result.outcome_levels.items())})"
    return " ".join([f"{sizes}.", *words.notes])


def _coefficients(effects: Effects, outcome: str, words: Wording) -> Iterator[Table | Figure]:
    result, context, lines = effects.result, effects.context, effects.by_variable()
    title = f"{words.name}: {outcome}"
    notes = [first_note(result, context, words)]
    if any(len(effects.factors(name)) > 1 for name in lines):
        change = "multiplies" if has_ratios(result) else "adds to"
        notes.append(f"A term with × is an interaction: it {change} the effects of its parts.")
    legend = "CI, confidence interval. All terms are in one model."
    if result.crude is not None:
        legend = "CI, confidence interval. Adjusted estimates, and P values, are from one model."
    if any(test and test.dof > 1 for test in result.joint_tests.values()):
        legend += " A P value beside a heading is for a joint Wald test of the terms under it."
    rows = [Row(e.label, e.cells, e.is_indented) for block in lines.values() for e in block]
    header = effects.header()
    yield Table(title, ["Variable", *header], rows, [*notes, *_fit_notes(effects)], legend)
    splines = [name for name in lines if effects.is_spline(name)]
    drawn = [line for name, block in lines.items() if name not in splines for line in block]
    if any(line.span for line in drawn):
        more = ["The terms of splines are not drawn here."] if splines else []
        if any(HIDDEN in cell for line in drawn for cell in line.cells):
            more.append(f"{HIDDEN} Suppressed.")
        yield forest(
            title, header, drawn, measure(result), has_ratios(result), [*notes, legend, *more]
        )
    for name, factor in result.variables.items():
        if factor.shape and any(map(span, factor.shape.effects)):
            yield _spline(effects, name, factor.shape, outcome)


def _method_notes(result: Regression, context: Context) -> Iterator[str]:
    if follow_up := result.follow_up:
        yield f"Time was {context.label(follow_up.time, follow_up.time_label)}."
        if follow_up.entry:
            entry = context.label(follow_up.entry, follow_up.entry_label)
            yield f"Records were at risk from {entry}."
        if follow_up.competing:
            other = context.label(follow_up.competing, follow_up.competing_label)
            yield f"The competing event was {other}."
        if follow_up.strata:
            yield f"The model was stratified by {listed([*map(context.label, follow_up.strata)])}."
        yield f"Ties were handled by {follow_up.ties.title()}'s method."
        if follow_up.approximate and follow_up.time_groups:
            yield f"Times were put in {follow_up.time_groups:,} groups, so the fit is approximate."
    if result.outcome_levels and not any(term.outcome for term in result.terms.values()):
        order = ", ".join(result.outcome_levels)
        yield f"The odds were those of a higher level ({order}), and were taken to be proportional."
    if result.site_intercepts:
        yield "Each site had an intercept of its own."
    if result.clusters:
        column = result.se.partition(":")[2].strip()
        by = f" by {context.label(column)}" if column else ""
        yield f"Standard errors were clustered{by} ({count(result.clusters)} clusters)."
    elif result.se != "model":
        yield f"Standard errors were robust ({result.se})."
    if result.iptw:
        yield from diagnostics.weighting_notes(result.iptw)
    if result.weights:
        yield f"Records were weighted by {context.label(result.weights)}, as sampling weights."
    if result.crude is not None:
        weights = ", without the weights" if result.iptw else ""
        yield f"Crude estimates came from a model of each term alone, on the same records{weights}."


def _fit_notes(effects: Effects) -> Iterator[str]:
    result = effects.result
    for name, factor in result.variables.items():
        if factor.knots:
            knots = listed([f"{knot:.4g}" for knot in factor.knots])
            yield (
                f"{effects.variable_label(name)} is a restricted cubic spline with knots at "
                f"{knots}. Its terms have a meaning only together."
            )
    measures = {**result.measures, "concordance": result.concordance}
    if result.performance:
        measures |= {"accuracy": result.performance.accuracy, "auc": result.performance.auc}
    texts = [
        f"{_MEASURES.get(key, key.replace('_', ' ').capitalize())} {_measured(value)}."
        for key, value in measures.items()
        if value is not None
    ]
    intercept = result.terms.get(INTERCEPT)
    if intercept and intercept.estimate.coef is not None:
        decimals = decimals_for(intercept.estimate.se)
        coef, se = (fixed(v, decimals) for v in (intercept.estimate.coef, intercept.estimate.se))
        scale = ", on the log scale," if has_ratios(result) else ""
        texts.append(f"Intercept{scale} {coef} (standard error {se}).")
    for name, test in (("Likelihood-ratio", result.lr_test), ("Wald", result.wald_test)):
        if test:
            statistic = f"{'F' if test.name == 'F' else 'χ²'} {fixed(test.statistic, 2)}"
            texts.append(
                f"{name} test of all terms: {statistic} on {test.dof} df, {p_phrase(test.p)}."
            )
    inflated = [term for term in result.terms.values() if term.vif]
    if len(inflated) > 1:
        # Two terms always tie, and rounding must not choose between them.
        most = max(inflated, key=lambda term: round(term.vif or 0, 6))
        texts.append(
            f"Largest variance inflation {fixed(most.vif, 2)} ({effects.term_label(most)})."
        )
    if result.thresholds:
        texts.append(f"Thresholds {listed([fixed(each, 2) for each in result.thresholds])}.")
    if texts:
        # A line can break after a hyphen, but not after a minus sign.
        yield " ".join(texts).replace(" -", " −")


def _measured(value: float) -> str:
    if isinstance(value, int):
        return count(value)
    return fixed(value, max(2, decimals_for(abs(value) / 10)) if abs(value) > 1e-6 else 3)


def _spline(effects: Effects, name: str, shape: Shape, outcome: str) -> Figure:
    label, words = effects.variable_label(name), measure(effects.result)
    spans = [(x, span(each)) for x, each in zip(shape.values, shape.effects, strict=True)]
    points = [(x, *found) for x, found in spans if found]

    def draw(axes: Any) -> None:
        values, low, middle, high = zip(*points, strict=True)
        axes.plot(values, middle, color=BLUE)
        axes.fill_between(values, low, high, color=BLUE, alpha=0.13, linewidth=0)
        axes.axhline(0, **DASHED)
        axes.plot(shape.reference, 0, "s", color=BLUE, markerfacecolor="white", markersize=4.5)
        axes.set(xlabel=wrapped(label, 56), ylabel="Difference", ylim=padded([*low, *high]))
        if has_ratios(effects.result):
            axes.set_ylabel(f"{words} (log scale)")
            ratio_ticks(axes.yaxis, *axes.get_ylim())

    terms = [term for term in effects.result.terms.values() if term.variable == name]
    given = effects.given(terms[0]) if terms else ""
    note = (
        f"Against a value of {shape.reference:.4g}{given}. "
        "The band is a pointwise 95% confidence interval."
    )
    return Figure(f"{outcome}, by {label}", draw, [note], (4, 2.4))
