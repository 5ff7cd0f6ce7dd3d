"""What a penalty and cross-validation add to a regression."""

from __future__ import annotations

import attrs

from fedcomp.analytics.encoding import optional


@attrs.frozen
class PathPoint:
    """At one strength: the `terms` that are not zero, and the out-of-fold deviance for a row."""

    strength: float
    terms: int
    deviance: float
    se: float


@attrs.frozen(kw_only=True)
class Path:
    """`best` has the least deviance, and `one_se` is the strongest within one SE of that."""

    folds: int
    best: float
    one_se: float
    points: list[PathPoint]


@attrs.frozen(kw_only=True)
class Penalty:
    """`rule` says how the `strength` was chosen: "given", "best" or "one_se"."""

    name: str
    mix: float
    strength: float
    rule: str
    path: Path | None = optional()


@attrs.frozen
class Line:
    """`intercept` is that with the slope held at 1."""

    slope: float | None
    intercept: float | None


@attrs.frozen
class LeftOut:
    rows: int | None
    deviance: float | None
    auc: float | None = optional()


@attrs.frozen(kw_only=True)
class CrossValidation:
    """Each row is predicted by the fit that left its fold out. `deviance` is the mean for a row."""

    folds: int
    deviance: float | None
    deviance_se: float | None
    brier: float | None = optional()
    auc: float | None = optional()
    auc_error: float | None = optional()
    rmse: float | None = optional()
    mae: float | None = optional()
    r_squared: float | None = optional()
    calibration: Line | None = optional()
    by_site: dict[str, LeftOut] | None = optional()


@attrs.frozen(kw_only=True, slots=False)
class PenalisedFigures:
    penalty: Penalty | None = optional()
    cross_validation: CrossValidation | None = optional()
