"""Takes out of a linear model's errors what they would tell of its terms.

Their covariance is the inverse of the terms' sums of products. One such sum is the number who have
two traits, however few, and another is a term's sum in a group.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import attrs

from fedcomp.analytics.methods.regress.results import Regression
from fedcomp.analytics.queries.grids import round_step
from fedcomp.analytics.rules.figures import Figure, changed

# A step is 1% to 2.5% of the figure.
_STEPS = 100
_ERRORS = ("se", "log_ratio_se", "residual_std", "statistic")
_DECIMALS = {"r_squared": 2, "fmi": 2, "vif": 1}


def within_terms(regression: Regression) -> Regression:
    variables = [term.variable for term in regression.terms.values()]
    covariance = [
        [entry if first == second else None for second, entry in zip(variables, row, strict=True)]
        for first, row in zip(variables, regression.covariance, strict=False)
    ]
    return attrs.evolve(regression, covariance=covariance)


def with_rounded_errors(regression: Regression) -> Regression:
    """For a model so small that its variances and measures of fit give the rest of the covariance.

    The crude estimates and Table 1 have one term each, so they stay exact.
    """
    covariance = [
        [changed(entry, _variance) if i == j else None for j, entry in enumerate(row)]
        for i, row in enumerate(regression.covariance)
    ]
    blurred: Regression = _blurred("", attrs.evolve(regression, table=None, crude=None))
    return attrs.evolve(
        blurred,
        table=regression.table,
        crude=regression.crude,
        covariance=covariance,
        lr_test=None,
    )


def _rounded(value: float | None) -> float | None:
    if not (value and 0 < value < math.inf):
        return value
    step = round_step(value, _STEPS)
    return float(round(value / step) * step)


def _variance(value: float | None) -> float | None:
    error = value and _rounded(math.sqrt(value))
    return error and error * error


def _blurred(name: str, part: Any) -> Any:
    """Goes through a part of a result, which is called `name`."""
    if isinstance(part, Figure):
        return changed(part, lambda inner: _blurred(name, inner))
    if attrs.has(type(part)):
        return attrs.evolve(part, **_blurred(name, attrs.asdict(part, recurse=False)))
    if isinstance(part, Mapping):
        return {key: _blurred(key, each) for key, each in part.items()}
    if isinstance(part, list):
        return [_blurred(name, each) for each in part]
    if isinstance(part, float) and name in _DECIMALS:
        return round(part, _DECIMALS[name])
    return _rounded(part) if isinstance(part, float) and name in _ERRORS else part
