"""What `validate` gives."""

from __future__ import annotations

import math
from typing import Any, Self

import attrs
import numpy as np

from fedcomp.analytics.encoding import optional
from fedcomp.analytics.methods.inference import NORMAL_FACTOR


@attrs.frozen
class RiskGroup:
    """The rows whose predicted risk is from `low` up to the next group's."""

    low: float
    rows: int
    events: int
    predicted: float


@attrs.frozen(kw_only=True)
class Calibration:
    """`intercept` is that with the slope held at 1, which is calibration in the large."""

    slope: float | None = None
    slope_se: float | None = None
    intercept: float | None = None
    intercept_se: float | None = None
    observed_to_expected: float | None = optional()
    groups: list[RiskGroup] | None = optional()


@attrs.frozen
class Benefit:
    """The net benefit of treating those with a risk of `threshold` or more, and of treating all."""

    threshold: float
    model: float
    treat_all: float


@attrs.frozen(kw_only=True)
class AtSite:
    rows: int | None
    events: int | None = optional()
    auc: float | None = optional()
    auc_se: float | None = optional()
    observed_to_expected: float | None = optional()
    rmse: float | None = optional()
    mean_error: float | None = optional()


@attrs.frozen(kw_only=True)
class Quantisation:
    """`changed_by_class` is among the trial rows that the original model puts in each class."""

    sites_learn: str
    feature_levels: int
    clipped_values: float | None
    measured_on: str
    changed_predictions: float
    changed_by_class: list[float | None] | None = None
    mean_score_shift: float
    largest_score_shift: float


@attrs.frozen(kw_only=True)
class Validated:
    """A regressor has no `classes`. The exact AUC is within `auc_error` of `auc`."""

    model: str
    model_digest: str | None = optional()
    label: str
    features: list[str]
    hide_model: bool = False
    classes: list[Any] | None = None
    confusion: list[list[int | None]] | None = None
    accuracy: float | None = None
    sensitivity: float | None = None
    specificity: float | None = None
    auc: float | None = None
    auc_error: float | None = None
    auc_se: float | None = None
    auc_low: float | None = None
    auc_high: float | None = None
    brier: float | None = None
    calibration: Calibration | None = None
    decision_curve: list[Benefit] | None = None
    rmse: float | None = optional()
    mae: float | None = optional()
    mean_error: float | None = optional()
    r_squared: float | None = optional()
    by_site: dict[str, AtSite] | None = None
    auc_i2: float | None = optional()
    quantisation: Quantisation | None = optional()

    def derive(self) -> Self:
        low, high = auc_interval(self.auc, self.auc_se)
        groups = self.calibration.groups if self.calibration else None
        return attrs.evolve(
            self,
            **_rates(self.confusion or []),
            auc_low=low,
            auc_high=high,
            decision_curve=_benefits(groups) if groups else None,
            auc_i2=_i2([*(self.by_site or {}).values()]),
        )


def _rates(confusion: list[list[int | None]]) -> dict[str, Any]:
    cells = np.array(confusion, np.float64, ndmin=2)  # A hidden one becomes NaN.
    with np.errstate(all="ignore"):
        rates = {"accuracy": np.trace(cells) / cells.sum()}
        if len(cells) == 2:
            rates["specificity"], rates["sensitivity"] = np.diag(cells) / cells.sum(axis=1)
    return {name: None if np.isnan(rate) else float(rate) for name, rate in rates.items()}


def _as_log_odds(auc: float, error: float) -> tuple[float, float]:
    return math.log(auc / (1 - auc)), error / (auc * (1 - auc))


def auc_interval(auc: float | None, error: float | None) -> tuple[float | None, float | None]:
    """Is found on the scale of log odds, so that it stays between 0 and 1."""
    if not (auc and error and auc < 1):
        return None, None
    centre, spread = _as_log_odds(auc, error)
    low, high = (1 / (1 + math.exp(side * NORMAL_FACTOR * spread - centre)) for side in (1, -1))
    return low, high


def _benefits(groups: list[RiskGroup]) -> list[Benefit]:
    rows = sum(group.rows for group in groups)

    def benefit(treated: list[RiskGroup], threshold: float) -> float:
        events = sum(group.events for group in treated)
        others = sum(group.rows for group in treated) - events
        return (events - others * threshold / (1 - threshold)) / rows

    return [
        Benefit(group.low, benefit(groups[place:], group.low), benefit(groups, group.low))
        for place, group in enumerate(groups)
    ]


def _i2(sites: list[AtSite]) -> float | None:
    """Higgins and Thompson's share of the AUCs' variation that chance does not explain."""
    known = [_as_log_odds(s.auc, s.auc_se) for s in sites if s.auc and s.auc_se and s.auc < 1]
    if len(known) < 2:
        return None
    values, errors = np.array(known).T
    q = np.sum(((values - np.average(values, weights=errors**-2)) / errors) ** 2)
    return float(1 - (len(known) - 1) / max(q, len(known) - 1))
