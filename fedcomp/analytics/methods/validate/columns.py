"""Finds a model's label and features among the sites' columns."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import attrs
import numpy as np

from fedcomp.analytics.methods.interface import Bound
from fedcomp.analytics.queries.counts import Count, Counts
from fedcomp.analytics.queries.steps import Steps, ask
from fedcomp.analytics.study.scope import Scope
from fedcomp.analytics.study.variables import Holds, Variable
from fedcomp.core.errors import InvalidValueError
from fedcomp.expressions.nodes import Name, Node, call
from fedcomp.tables.spelling import to_number

_TRUTHS = {"false": 0.0, "true": 1.0}


@attrs.frozen
class ModelColumns:
    """`are_class` has the condition for each of the model's classes. A regressor has none."""

    label: Variable
    features: tuple[Variable, ...]
    classes: tuple[Any, ...]
    are_class: tuple[Node, ...]

    @property
    def holds(self) -> dict[Node, Holds | tuple[float, ...]]:
        """A label of numbers has only the model's classes."""
        if self.label.levels is not None or not self.classes:
            return {}
        codes = tuple(_codes(self.label, [*self.classes]))
        return {self.label.node: Holds.FLAG if codes == (0, 1) else codes}

    def check(self, bound: Bound) -> Steps[list[Count]]:
        """Gives the size of each class."""
        categories = [each for each in self.features if each.is_open]
        unnamed = [call("==", each.node, len(each.levels or ())) for each in categories]
        [counts] = yield from ask(Counts(bound.patients, [*unnamed, *self.are_class]))
        for variable, rows in zip(categories, counts, strict=False):
            if rows:
                raise variable.unnamed_level_error()
        sizes = counts[len(unnamed) :]
        if sizes and sum(sizes) != bound.size:
            raise InvalidValueError(
                f"{self.label.name} has values that are not among the model's classes, which are "
                f"{', '.join(map(repr, self.classes))}. Recode it in a schema, or give a condition "
                "as the label."
            )
        if len(sizes) == 2:
            bound.limits.require_outcomes(*sizes)
        return sizes


def bind(
    scope: Scope,
    label: str,
    features: Sequence[str],
    texts: Collection[str],
    classes: Sequence[Any],
) -> ModelColumns:
    """The model takes the features among `texts` as categories."""
    phrase = scope.read(label, "label")
    scope.expect([phrase.node, *map(Name, features)], texts)
    bound = scope.bind(phrase)
    if not classes and bound.levels is not None:
        raise InvalidValueError(f"{bound.name} is a category, and the model predicts a number.")
    conditions = tuple(call("==", bound.node, code) for code in _codes(bound, list(classes)))
    return ModelColumns(bound, tuple(map(scope.column, features)), tuple(classes), conditions)


def _codes(label: Variable, classes: list[Any]) -> list[float]:
    """What stands for each class in the label's column. No level is numbered under 0."""
    codes: list[float] = []
    for place, each in enumerate(classes):
        if label.levels is not None:
            level = label.level_named(str(each))
            codes.append(-1 - place if level is None else label.levels.index(level))
        elif (number := _number(str(each))) is None:
            raise InvalidValueError(f"{label.name} holds numbers, and a class is {each!r}.")
        else:
            codes.append(number)
    if label.is_condition and codes not in ([], [0, 1]):
        raise InvalidValueError(
            f"A condition can be the label only if the model's classes are 0 and 1, not {classes}."
        )
    if len(set(codes)) < len(codes):
        raise InvalidValueError(f"Two of the model's classes are one value of {label.name}.")
    return codes


def _number(text: str) -> float | None:
    return _TRUTHS.get(text.lower(), to_number(text))


def texts_of(variable: Variable, known: Sequence[str]) -> list[str]:
    """Each level as the model spells it, if the model knows it."""
    spelled = {variable.level_named(text): text for text in known}
    return [
        level if level in known else spelled.get(level, level) for level in variable.levels or ()
    ]


def numbers_of(variable: Variable) -> list[float]:
    """Each level's name or else its code, for a model that takes it as a number."""
    listed, numbers = variable.rule.levels or {}, []
    for level in variable.levels or ():
        number, codes = _number(level), {*map(_number, listed.get(level, ()))} - {None}
        if number is None and variable.has_numeric_codes and len(codes) == 1:
            [number] = codes
        if number is None or not np.isfinite(number):
            raise InvalidValueError(
                f"{variable.name} is a category, and the model takes it as a number. Derive the "
                "column that the model was fitted on in a study file."
            )
        numbers.append(number)
    return numbers


def as_number(variable: Variable) -> Variable:
    """The same column, with a category's codes in place of its levels."""
    if variable.levels is None:
        return variable
    pairs = (item for pair in enumerate(numbers_of(variable)) for item in pair)
    return attrs.evolve(variable, levels=None, value=call("recode", variable.node, *pairs))
