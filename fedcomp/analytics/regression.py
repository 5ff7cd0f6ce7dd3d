"""Builds a model's terms, fits it, and reports what may be shown."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

import fedcomp as fc
from fedcomp.analytics import inference
from fedcomp.analytics.counting import matches
from fedcomp.analytics.expressions import Expression, Test
from fedcomp.analytics.newton import Fit, Model
from fedcomp.analytics.quantiles import find_quartiles
from fedcomp.analytics.session import Session
from fedcomp.analytics.survey import Profile, Survey
from fedcomp.analytics.variables import Variables, is_level, rare_levels_error
from fedcomp.core.formatting import counted
from fedcomp.tables.view import Block, Number, Site, Term

MAX_TERMS = 300
MODELS = ("linear", "logistic")
INTERCEPT = "intercept"
SITE = "site"
# A standard deviation of so many interquartile ranges comes from a few wild values.
_EXTREME = 1000


@attrs.frozen
class _Column:
    """A column of the design, or the reference level that is left out of it."""

    variable: str
    level: str | None
    term: Term

    @property
    def name(self) -> str:
        return self.variable if self.level is None else f"{self.variable}={self.level}"


@attrs.frozen
class Formula:
    label: Expression | str
    features: Sequence[str]
    model: str | None
    reference: Mapping[str, Any]
    per: Mapping[str, float]
    site_effects: bool

    @property
    def columns(self) -> list[str]:
        own = [self.label] if isinstance(self.label, str) else self.label.columns
        return [*own, *self.features]


def _refuse_extremes(survey: Survey, profile: Profile, suspects: Mapping[int, str]) -> None:
    """Beside a wild value the others are lost in rounding, which mimics separation."""
    opened = np.zeros(survey.values.shape, np.bool_)
    opened[0, list(suspects)] = True
    for cell, found in find_quartiles(survey, profile, opened).items():
        if 0 < _EXTREME * (found.q3 - found.q1) < profile.std[cell]:
            raise fc.InvalidValueError(
                f"{suspects[cell[1]]} has values so far from the rest that the model cannot be "
                "fitted. If they are codes, list them under its `missing` in a schema. To find "
                "their lines, give it `bounds`."
            )


class Regression:
    def __init__(self, session: Session, variables: Variables, formula: Formula) -> None:
        self._session, self._variables, self._formula = session, variables, formula
        self._min_cell = session.rules.min_cell
        self._outcome: Expression | None = None
        names = [variables[name].name for name in formula.features]
        in_label = [variables[name].name for name in formula.columns[: -len(names)]]
        for name in names:
            if names.count(name) > 1 or name in in_label:
                raise fc.InvalidValueError(f"{name} is in the model twice.")
            if name == INTERCEPT or (name == SITE and formula.site_effects):
                raise fc.InvalidValueError(f"The model has its own {name}. Leave the column out.")
        self._per = {variables[name].name: unit for name, unit in formula.per.items()}
        for name, unit in self._per.items():
            if name not in names or variables[name].levels or not 0 < unit < math.inf:
                raise fc.InvalidValueError("--per takes a numeric feature and a positive number.")
        modelled = [*names, *in_label * isinstance(formula.label, str)]
        self._references = {
            name: variables.level(name, own)
            for name in modelled
            if (own := variables.schema.rule(name).reference)
        }
        for name, level in formula.reference.items():
            if name == SITE and formula.site_effects:
                self._references[SITE] = str(level)
            elif variables[name].name in modelled:
                self._references[variables[name].name] = variables.level(name, str(level))
            else:
                raise fc.InvalidValueError(
                    f"--reference takes a feature, or a label that is a column. {name} is neither."
                )
        self._names = names

    def grouping(self) -> Expression | str | None:
        """What Table 1 compares: the two outcomes, if there are two."""
        label = self._formula.label
        return label if isinstance(label, str) and self._variables[label].levels else self._outcome

    def _label(self) -> Term:
        label = self._formula.label
        if isinstance(label, str):
            variable = self._variables[label]
            if variable.levels is None:
                return Number(variable.name)
            if len(variable.levels) != 2:
                raise fc.InvalidValueError(
                    f"{label} has {counted(len(variable.levels), 'level')}. Say which is the "
                    f"event, as in --label '{label}=={variable.levels[-1]}'."
                )
            if variable.is_open:
                others = Expression((tuple(Test(label, "!=", own) for own in variable.levels),))
                block = Block((self._variables.condition(others),))
                view = self._variables.view([block], self._formula.columns)
                opens = "the number of rows with another label"
                if self._session.sum(matches, view, opens=opens)[0]:
                    raise rare_levels_error(label, self._session)
            is_reversed = self._references.pop(variable.name, None) == variable.levels[1]
            label = Expression(((Test(variable.name, "==", variable.levels[not is_reversed]),),))
        self._outcome = label
        return self._variables.condition(label)

    def _candidates(self, label: Term) -> list[_Column]:
        columns = []
        for name in self._names:
            levels = self._variables[name].levels
            columns += [_Column(name, level, is_level(name, level)) for level in levels or ()]
            columns += [_Column(name, None, Number(name))] * (levels is None)
        if self._formula.site_effects:
            view = self._variables.view([Block((label,))], self._formula.columns)
            # The first call shows which sites take part.
            self._session.sum(matches, view, opens="the number of rows whose label is 1")
            sites = self._session.sites
            if self._references.get(SITE, sites[0]) not in sites:
                raise fc.InvalidValueError(f"The reference site is one of: {', '.join(sites)}.")
            columns += [_Column(SITE, site, Site(site)) for site in sites]
        if len(columns) > MAX_TERMS:
            raise fc.InvalidValueError(f"The model has more than {MAX_TERMS} terms.")
        return columns

    def fit(self) -> dict[str, Any]:
        session, complete = self._session, self._formula.columns
        label = self._label()
        columns = self._candidates(label)
        terms = (*(column.term for column in columns), label)
        survey = Survey(session, self._variables.view([Block(terms, sort=True)], complete))
        if session.rows <= len(self._names) + 1:
            raise self._too_few_rows()
        profile = survey.profile(np.ones(survey.values.shape, np.bool_))
        zeros, ones = profile.codes[0, :, 0], profile.codes[0, :, 1]
        is_binary = zeros + ones == session.rows
        kind = self._kind(bool(is_binary[-1]), int(ones[-1]), float(profile.std[0, -1]))
        for index, term in enumerate(terms):
            if isinstance(term, Number):
                survey.warn_of_zeros(profile, index, term.column)
        chosen = self._choose(columns, ones.tolist())
        blocks = [Block(tuple(terms[index] for index in chosen)), Block((label,))]
        view = self._variables.view(blocks, complete)
        model = Model(session, view, profile.mean[0, chosen], profile.std[0, chosen])
        if session.rows <= model.rank or (model.collinear and session.rows <= len(chosen)):
            raise self._too_few_rows()
        is_linear = kind == "linear"
        fit = (
            model.linear(profile.mean[0, -1], profile.std[0, -1]) if is_linear else model.logistic()
        )
        troubled = [chosen[term - 1] for term in (*model.collinear, *fit.separating)]
        _refuse_extremes(
            survey, profile, {i: columns[i].name for i in troubled if not is_binary[i]}
        )
        is_rare = profile.is_nearly_constant(session.rows, self._min_cell)[0]
        used = [columns[index] for index in chosen]
        report = self._terms(used, model, fit, [False, *is_rare[chosen]], is_linear)
        return {
            "model": kind,
            "label": str(self._outcome or self._formula.label),
            **({} if is_linear else {"events": ones[-1]}),
            "terms": report,
            "references": self._references,
            **fit.measures,
        }

    def _too_few_rows(self) -> fc.InvalidValueError:
        rows = counted(self._session.rows, "complete row")
        return fc.InvalidValueError(f"There are too many terms for {rows}. Use fewer features.")

    def _kind(self, is_binary: bool, events: int, std: float) -> str:
        label = self._outcome or self._formula.label
        kind = self._formula.model or ("logistic" if is_binary else "linear")
        if not std:
            raise fc.InvalidValueError(f"The label {label} is the same in every complete row.")
        if kind == "logistic" and not is_binary:
            raise fc.InvalidValueError(
                f"A logistic model needs a label of 0 and 1, or a condition such as '{label}>0'."
            )
        if is_binary and min(events, self._session.rows - events) < self._min_cell:
            raise fc.InvalidValueError(
                f"Refused: fewer than {self._min_cell} rows have one of the two outcomes, so the "
                "model would describe those patients. Lower --min-cell if that is acceptable."
            )
        if kind == "logistic" and self._outcome is None:
            self._outcome = Expression(((Test(str(label), "==", "1"),),))
        return kind

    def _choose(self, columns: list[_Column], ones: list[int]) -> list[int]:
        """Leaves out reference levels, and levels that no row has."""
        chosen = []
        for name in dict.fromkeys(column.variable for column in columns):
            own = {c.level: index for index, c in enumerate(columns) if c.variable == name}
            if None in own:
                chosen.append(own[None])
                continue
            counts = {str(level): ones[index] for level, index in own.items()}
            if sum(counts.values()) != self._session.rows:
                if name not in self._names:
                    raise fc.InvalidValueError("A site's data was opened under another's name.")
                raise rare_levels_error(name, self._session)
            common = (level for level, count in counts.items() if count >= self._min_cell)
            reference = self._references.setdefault(name, next(common, next(iter(counts))))
            if counts[reference] < self._min_cell:
                raise fc.InvalidValueError(
                    f"The reference level {name}={reference} has fewer than "
                    f"{counted(self._min_cell, 'row')}. Choose another with --reference, or "
                    "lower --min-cell."
                )
            for level, count in counts.items():
                if not count:
                    self._session.note(f"{name}={level} is left out: no complete row has it.")
                elif level != reference:
                    chosen.append(own[level])
        if not chosen:
            raise fc.InvalidValueError("Every feature is the same in all the complete rows.")
        return chosen

    def _separation(self, causes: list[_Column], columns: list[_Column]) -> str:
        names, advice = [], "Drop it, or merge its levels."
        for variable in dict.fromkeys(cause.variable for cause in causes):
            own = [cause.name for cause in causes if cause.variable == variable]
            if 1 < len(own) == sum(column.variable == variable for column in columns):
                # All the levels move together when it is their reference that separates.
                own = [f"{variable} (perhaps only its reference, {self._references[variable]})"]
                advice = "Drop it, merge its levels, or choose another --reference."
            names += own
        return (
            f"Separation: {', '.join(names)} predicts the outcome perfectly for some or all rows, "
            f"so no finite estimate exists. {advice}"
        )

    def _terms(
        self, columns: list[_Column], model: Model, fit: Fit, is_rare: list[bool], is_linear: bool
    ) -> dict[str, Any]:
        names, note = [INTERCEPT, *(column.name for column in columns)], self._session.note
        for term, causes in model.collinear.items():
            others = ", ".join(names[cause] for cause in causes if cause)
            cause = f"is collinear with {others}" if others else "is constant"
            note(f"{names[term]} {cause}, so it is left out of the model.")
        # That a rare term separates would say that its few patients all had the same outcome.
        named = [columns[term - 1] for term in fit.separating if not is_rare[term]]
        if np.isnan(fit.coefficients).all():
            raise fc.InvalidValueError(self._separation(named or columns, columns))
        if named:
            note(self._separation(named, columns))
        can_test = not is_linear or inference.has_scipy(self._session)
        terms = {}
        for index, name in enumerate(names):
            unit = self._per.get(name, 1)
            coef, se = fit.coefficients[index] * unit, fit.errors[index] * unit
            problem = "collinear" if index in model.collinear else None
            if is_rare[index] and not problem:
                coef, se, problem = math.nan, math.nan, "suppressed"
                note(f"{name} is suppressed: it rests on under {self._min_cell} rows (--min-cell).")
            if np.isnan(coef) and not problem:
                problem = "suppressed" if fit.separating and not named else "separation"
            dof = fit.measures.get("dof")
            low, high, p = inference.wald(coef, se, dof) if can_test else [math.nan] * 3
            terms[name] = {"coef": coef, "se": se, "low": low, "high": high, "p": p}
            if not is_linear:
                with np.errstate(over="ignore"):
                    odds = np.exp([coef, low, high])
                terms[name] |= zip(("odds_ratio", "odds_low", "odds_high"), odds, strict=True)
            terms[name] |= {"per": unit, "problem": problem}
        return terms
