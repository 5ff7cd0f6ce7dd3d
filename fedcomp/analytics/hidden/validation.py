"""Validates a model that stays at the server."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

import fedcomp as fc
from fedcomp.analytics.engine.session import Session
from fedcomp.analytics.estimators import trials
from fedcomp.analytics.estimators.fitted import SCALERS, Fitted, name_of
from fedcomp.analytics.hidden import circuit, errors, grid, rounding
from fedcomp.analytics.hidden.models import Column, Flag, Layers, Number
from fedcomp.analytics.hidden.quantising import QuantisedModel, quantise
from fedcomp.analytics.hidden.reading import read_model
from fedcomp.analytics.hidden.steps import Steps
from fedcomp.analytics.hidden.visit import Concealed, Visit
from fedcomp.analytics.methods.regress.scores import auc_of, tells_counts
from fedcomp.analytics.methods.survey import Spread
from fedcomp.analytics.methods.validate import columns
from fedcomp.analytics.methods.validate.results import Quantisation, Validated
from fedcomp.analytics.methods.validate.survey import ModelSurvey
from fedcomp.analytics.notices import METHOD, RULE, Notice
from fedcomp.analytics.queries.counts import Count
from fedcomp.analytics.queries.rows import INCLUDED
from fedcomp.analytics.rules.gate import Facts, Gate
from fedcomp.analytics.rules.regions import Domain
from fedcomp.analytics.study.file import StudyFile
from fedcomp.analytics.study.variables import Variable
from fedcomp.core.values import Array
from fedcomp.expressions.nodes import Constant, Name, Node, call

MAX_AUC_CUTS = 32
_MADE_UP_ROWS = 20_000
_SHAPE = "The model's features, their categories and which may be missing, and that it is {}."
_SEEN_OF_A_CLASSIFIER = {
    "server": [
        "The confusion matrix with its small cells, any counts for auc_cuts, and how many values "
        "were clipped.",
        f"Each site's number of rows, rounded up to a multiple of {circuit.BLOCK_ROWS}.",
        "Some quantiles of each feature, and without a sample, their correlations.",
    ],
    "keyholder": ["The counts that the hidden model gives, and its shape, but not its parameters."],
    "assumptions": ["The server colludes with no site: each holds the key to all the sites' rows."],
}
_SEEN_OF_A_REGRESSOR = {
    "server": ["The sum of the errors and of their squares, and each column's mean and SD."],
    "assumptions": ["A server that cheats can learn the pooled sums of products of the columns."],
}


class HiddenValidation:
    """Making one checks all that needs no site."""

    def __init__(self, fitted: Fitted, auc_cuts: int, sample: Any) -> None:
        if type(auc_cuts) is not int or not 0 <= auc_cuts <= MAX_AUC_CUTS:
            raise fc.InvalidValueError(f"auc_cuts is a whole number from 0 to {MAX_AUC_CUTS}.")
        if auc_cuts and len(fitted.classes or ()) != 2:
            raise fc.InvalidValueError("The AUC is only for a model of two classes.")
        self._fitted, self._auc_cuts, self._steps = fitted, auc_cuts, Steps(fitted)
        self._model = read_model(fitted, self._steps)
        self._sample = None if sample is None else fitted.rows_of(sample)
        self._numbers = [p for p in range(len(fitted.used)) if p not in fitted.categories]
        self.quantised: QuantisedModel | None = None
        scaled = {p for step, places in fitted.readers if name_of(step) in SCALERS for p in places}
        if fitted.classes and (self._sample is not None or scaled >= {*self._numbers}):
            rows = trials.made_up_rows(fitted) if self._sample is None else self._sample
            self._rounded({p: grid.spread_in(rows[:, p]) for p in self._numbers}, rows, len(rows))

    def _rounded(
        self, spreads: Mapping[int, Spread], trial: Array, rows: int
    ) -> tuple[QuantisedModel, Quantisation]:
        quantised = quantise(self._fitted, self._model, spreads, rows, self._auc_cuts > 0)
        source = "made-up rows" if self._sample is None else "the sample"
        return quantised, rounding.measure(self._model, quantised, trial, source)

    def run(self, session: Session, file: StudyFile, label: str, where: str | None) -> Concealed:
        fitted, names = self._fitted, self._fitted.features
        survey = ModelSurvey(
            label=label,
            where=where,
            features=tuple(names),
            classes=tuple(map(str, fitted.classes or ())),
            categorical=tuple(names[place] for place in fitted.categories),
            may_lack=tuple(names[place] for place in fitted.may_lack),
            correlations=bool(fitted.classes) and self._sample is None,
        )
        visit = Visit(session, file, survey)
        found, measured = survey.bind(visit.planned.scope), visit.outcome.body.columns
        spreads = {place: measured.get(names[place]) or grid.UNKNOWN for place in self._numbers}
        notices: list[Notice] = []
        if fitted.classes:
            figures = self._classifier(visit, found, spreads, notices)
            seen, shape = _SEEN_OF_A_CLASSIFIER, figures["quantisation"].sites_learn
        else:
            figures = self._regressor(visit, found, spreads, measured[label])
            seen, shape = _SEEN_OF_A_REGRESSOR, "a linear model"
        body = Validated(
            model=fitted.name,
            label=found.label.name,
            features=[each.name for each in found.features],
            hide_model=True,
            classes=fitted.classes,
            **figures,
        )
        seen = {**seen, "sites": [_SHAPE.format(shape)]}
        return visit.finish(seen, notices, analysis="validate", body=body)

    def _values(self, place: int, variable: Variable) -> Iterator[float]:
        """What each of a category's levels is among the model's values."""
        fitted, allowed = self._fitted, self._steps.values[place]
        known, values = fitted.categories[place], fitted.values_of(place)
        given: Sequence[Any] = (
            columns.texts_of(variable, known)
            if place in fitted.texts
            else columns.numbers_of(variable)
        )
        for level, each in zip(variable.levels or (), given, strict=True):
            value = values[known.index(each)] if each in known else fitted.unknown_value(place)
            if value not in allowed:
                raise fc.InvalidValueError(
                    f"{variable.name} has the level {level!r}, which the model was not fitted on."
                )
            yield value

    def _term(self, column: Column, features: Sequence[Variable]) -> Node:
        """How a site works out a column. It is missing only where the row is to be left out."""
        variable, may_lack = features[column.place], column.place in self._fitted.may_lack
        if isinstance(column, Number):
            node, gap = columns.as_number(variable).node, column.gap
        elif column.value is None:
            return call("missing", variable.node)
        else:
            values = enumerate(self._values(column.place, variable))
            levels = [level for level, value in values if value == column.value]
            node, gap = call("in", variable.node, -1, *levels), float(column.or_gap)
        return call("coalesce", node, gap) if may_lack else node

    def _regressor(
        self,
        visit: Visit,
        found: columns.ModelColumns,
        spreads: Mapping[int, Spread],
        label: Spread,
    ) -> dict[str, Any]:
        model = self._model.centred({place: spread.centre for place, spread in spreads.items()})
        assert isinstance(model.function, Layers)
        own = [Spread(0.0, 1.0) if isinstance(c, Flag) else spreads[c.place] for c in model.columns]
        terms = [
            *(self._term(column, found.features) for column in model.columns),
            found.label.node,
        ]
        return errors.errors_of(visit, model.function, terms, [*own, label])

    def _classifier(
        self,
        visit: Visit,
        found: columns.ModelColumns,
        spreads: Mapping[int, Spread],
        notices: list[Notice],
    ) -> dict[str, Any]:
        fitted, trial, classes = self._fitted, self._sample, self._fitted.classes or []
        if trial is None:
            made_up = np.resize(trials.made_up_rows(fitted), (_MADE_UP_ROWS, len(fitted.used)))
            pairs = visit.outcome.body.correlations.items()
            trial = grid.drawn_from(
                spreads, {fitted.features.index(n): r for n, r in pairs}, made_up
            )
        quantised, report = self._rounded(spreads, trial, visit.rows)
        self.quantised = quantised
        notices += rounding.warnings(report, classes)
        levels = np.arange(1, self._auc_cuts + 1) / (self._auc_cuts + 1)
        cuts = np.quantile(quantised.whole_scores(trial)[:, 0], levels, method="lower")
        label: Node = Constant(0)
        for place, is_class in enumerate(found.are_class):
            label = call("+", label, call("*", is_class, place))
        terms = [*(self._term(column, found.features) for column in quantised.columns), label]
        counts, clipped = circuit.count_hidden(visit, terms, quantised, cuts)
        confusion = counts[:, : len(classes)]
        visit.require_same_rows(confusion.sum())
        share = None if visit.is_thin(clipped) else clipped / (visit.rows * len(fitted.used))
        figures: dict[str, Any] = {
            "confusion": _published(visit, confusion, len(fitted.used), notices),
            "quantisation": attrs.evolve(report, clipped_values=share),
        }
        if len(classes) == 2 and not self._auc_cuts:
            text = "A hidden model's AUC needs auc_cuts, each of which takes more time."
            notices.append(Notice(METHOD, text))
        if self._auc_cuts and confusion.sum(axis=1).all():
            # The model's own cut, at zero, is one more.
            above = counts[:, 1:][:, np.argsort([0, *cuts], kind="stable")]
            bins = -np.diff(above, axis=1, prepend=confusion.sum(1)[:, None], append=0)
            if tells_counts(visit.patients_in(bins), visit.plan.limits):
                notices.append(Notice(RULE, "The AUC is suppressed: it would give a small count."))
            else:
                # Pairs of rows in one bin count as ties, and could all go either way.
                tied = bins[0] @ bins[1] / (2 * bins.sum(axis=1).prod())
                figures |= {"auc": auc_of(bins)[0], "auc_error": float(tied)}
        return figures


def _published(visit: Visit, confusion: Array, features: int, notices: list[Notice]) -> Any:
    """The cells that the gate allows, as it would for a model that the sites ran."""
    label, model = Name("label"), call("model", *(Name(str(place)) for place in range(features)))

    def count(rows: int, *conditions: Node) -> Count:
        return Count(rows, int(visit.patients_in(rows)), INCLUDED, conditions)

    cells = [
        [
            count(rows, call("==", label, true), call("==", model, said))
            for said, rows in enumerate(own)
        ]
        for true, own in enumerate(confusion.tolist())
    ]
    # With each class's size, the gate hides the diagonal too, which would give the errors' number.
    sizes = [count(sum(row), call("==", label, at)) for at, row in enumerate(confusion.tolist())]
    counts = [count(visit.rows), *sizes, *(cell for row in cells for cell in row)]
    places = Domain(tuple(map(float, range(len(confusion)))), can_be_missing=False)
    gate = Gate(
        visit.plan.limits,
        counts,
        Facts({label: places, model: places}, {}, frozenset(), frozenset()),
    )
    if not gate.judge(counts):
        notices.append(
            Notice(RULE, f"Cells are suppressed that could show {visit.plan.limits.few}.")
        )
    return gate.passed(cells)
