"""What a label is taken for: a number, or two or more classes."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

import attrs
import numpy as np

from fedcomp.analytics.methods.interface import Bound
from fedcomp.analytics.notices import METHOD
from fedcomp.analytics.queries import algebra
from fedcomp.analytics.queries.counts import Count, Counts
from fedcomp.analytics.queries.moments import Moments, Profile
from fedcomp.analytics.queries.search import significant
from fedcomp.analytics.queries.steps import Steps, ask
from fedcomp.analytics.study.variables import Variable
from fedcomp.core.errors import InvalidValueError
from fedcomp.expressions.nodes import Node, call

_MOST_CLASSES = 100


@attrs.frozen(eq=False)
class Target:
    """Each of the `nodes` has a margin, which begins at its `start`. A number has a `unit`."""

    nodes: Sequence[Node]
    start: Sequence[float]
    base: float
    unit: float | None
    classes: list[Any] | None = None
    are_class: Sequence[Node] = ()
    sizes: Sequence[Count] = ()

    def loss(self, mean: float) -> float:
        return mean if self.unit is None else math.sqrt(mean) * self.unit


def target_of(bound: Bound, label: Variable) -> Steps[Target]:
    if label.levels is not None:
        names: list[Any] = [*label.levels]
        if reference := label.rule.reference:
            names.sort(key=label.level(reference).__ne__)
        return (yield from _of_classes(bound, label, {n: label.has_level(n) for n in names}))
    profile = yield from ask(Moments(bound.patients, label.node))
    if profile.is_binary:
        conditions = {code: call("==", label.node, code) for code in (0, 1)}
        return (yield from _of_classes(bound, label, conditions))
    return _of_number(bound, label, profile)


def _of_number(bound: Bound, label: Variable, profile: Profile) -> Target:
    if profile.usual is not None:
        bound.limits.require_outcomes(profile.exceptions)
    if not profile.std > 0:
        raise InvalidValueError(f"{label.name} has only one value, so there is nothing to predict.")
    if not 1e-30 < profile.std < 1e30 or abs(profile.mean) > 1e5 * profile.std:
        raise InvalidValueError(
            f"XGBoost's single precision cannot hold {label.name}. Centre or rescale it."
        )
    if profile.is_coded:
        text = f"{label.name} has only small whole numbers, and is predicted as a number."
        bound.note(METHOD, text, "If they are classes, name it in --categorical.", label.name)
    base = round(profile.mean, 1 - Decimal(profile.std).adjusted())
    return Target(nodes=[label.node], start=[base], base=base, unit=profile.std)


def _of_classes(bound: Bound, label: Variable, conditions: Mapping[Any, Node]) -> Steps[Target]:
    [counts] = yield from ask(Counts(bound.patients, [*conditions.values()]))
    if sum(counts) != bound.size:
        raise label.unnamed_level_error()
    sizes = {name: size for name, size in zip(conditions, counts, strict=True) if size}
    bound.limits.require_outcomes(*sizes.values())
    if not 2 <= len(sizes) <= _MOST_CLASSES:
        raise InvalidValueError(f"{label.name} should have 2 to {_MOST_CLASSES} classes.")
    are_class = [conditions[name] for name in sizes]
    shares = np.array([*sizes.values()]) / bound.size
    if len(sizes) > 2:
        nodes, base, start = are_class, 0.5, algebra.log(shares).round(2)
    else:
        rarer = significant(shares.min(), 2)
        base = rarer if shares[1] < shares[0] else round(1 - rarer, 12)
        nodes, start = are_class[1:], algebra.log(np.array([base / (1 - base)]))
    return Target(nodes, start.tolist(), base, None, [*sizes], are_class, [*sizes.values()])
