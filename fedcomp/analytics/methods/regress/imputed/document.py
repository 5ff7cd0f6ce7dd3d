"""What a report says of an imputation."""

from __future__ import annotations

from collections.abc import Iterator

import attrs

from fedcomp.analytics.methods.regress.document import Wording
from fedcomp.analytics.methods.regress.effects import INTERCEPT, Effects
from fedcomp.analytics.methods.regress.findings.imputed import (
    LINEAR,
    LOCAL_RESIDUALS,
    LOGISTIC,
    MULTINOMIAL,
    Imputation,
)
from fedcomp.analytics.methods.regress.results import Regression
from fedcomp.analytics.report import Context, Row, Table
from fedcomp.analytics.report.numbers import HIDDEN, count, fixed, listed, percent

_MODELS = {
    LINEAR: "linear regression",
    LOCAL_RESIDUALS: "linear regression with local residual draws",
    LOGISTIC: "logistic regression",
    MULTINOMIAL: "multinomial logistic regression",
}


def wording(result: Regression, words: Wording) -> Wording:
    if not result.imputation:
        return words
    tests = ", and joint tests used the statistic D1" if any(result.joint_tests.values()) else ""
    note = (
        f"Estimates from {result.imputations} imputations were pooled by Rubin's rules, with "
        f"Barnard–Rubin degrees of freedom{tests}. Counts are of recorded values."
    )
    return attrs.evolve(words, records="each completed data set", notes=(*words.notes, note))


def _share(rows: int | None, context: Context) -> str:
    return HIDDEN if rows is None else f"{count(rows)} ({percent(100 * rows / context.rows)}%)"


def tables(result: Regression, context: Context) -> Iterator[Table]:
    if not (found := result.imputation):
        return
    rows = [
        Row(
            context.label(name, column.label),
            [_share(column.rows, context), column.model.capitalize()],
        )
        for name, column in found.columns.items()
    ]
    notes = [
        f"Of {count(context.rows)} records, {_share(found.complete_rows, context)} were complete."
    ]
    terms = [t for t in result.terms.values() if t.variable != INTERCEPT and t.estimate.fmi]
    if most := max(terms, key=lambda term: term.estimate.fmi or 0, default=None):
        notes.append(
            f"The largest fraction of missing information was {fixed(most.estimate.fmi, 2)} "
            f"({Effects(result, context).full_label(most)})."
        )
    yield Table("Imputed values", ["Variable", "Missing", "Imputation model"], rows, notes)


def methods(result: Regression, context: Context) -> Iterator[str]:
    if not (found := result.imputation):
        return
    labels = {name: context.label(name, column.label) for name, column in found.columns.items()}
    yield (
        f"Missing values of {listed([*labels.values()])} were taken to be missing at random, and "
        f"were imputed by chained equations ({result.imputations} imputations of {found.cycles} "
        "cycles)."
    )
    by_model = {
        text: [labels[name] for name, column in found.columns.items() if column.model == model]
        for model, text in _MODELS.items()
    }
    models = "; ".join(f"{text} for {listed(names)}" for text, names in by_model.items() if names)
    yield (
        f"The imputation models ({models}) were fitted to the pooled records, and included "
        f"{listed([*_predictors(result, found, context)])}."
    )
    if found.auxiliary:
        noun = "auxiliary variables" if len(found.auxiliary) > 1 else "an auxiliary variable"
        names = [context.label(*pair) for pair in found.auxiliary.items()]
        yield f"They also included {listed(names)}, as {noun}."
    if by_model[_MODELS[LINEAR]] or by_model[_MODELS[LOCAL_RESIDUALS]]:
        yield "Imputed numbers were kept within the recorded range."
    if shared := [labels[name] for name, column in found.columns.items() if column.per_cluster]:
        cluster = context.label(found.clusters or "")
        yield f"For {listed(shared)}, each {cluster} was given one value."


def _predictors(result: Regression, found: Imputation, context: Context) -> Iterator[str]:
    yield "every variable of the analysis"
    yield "the event with its Nelson–Aalen cumulative hazard" if result.follow_up else "the outcome"
    if found.by_site:
        yield "an intercept for each site"
    if found.clusters and not all(column.per_cluster for column in found.columns.values()):
        yield f"a random intercept for each {context.label(found.clusters)}"
