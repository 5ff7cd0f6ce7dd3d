"""Made-up rows, on which a copy of a model must predict as the original does."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np

import fedcomp as fc
from fedcomp.analytics.estimators.fitted import SCALERS, Fitted, name_of
from fedcomp.core.values import Array

_ROWS, _PAIRS = 400, 100
# A row ends about a 4,096th of the way between two rows from the boundary.
_HALVINGS, _SINGLE_PRECISION = 12, 2.0**-22
# Of the rows at the boundary. Where scores are nearly flat, their rounding moves it.
_MOST_DIFFERING = 0.03
_NEAR = 1e-4


def made_up_rows(fitted: Fitted, splits: Mapping[int, Sequence[float]] = {}) -> Array:
    """They lie where the model's own parts say that its data did. Some lie right on `splits`."""
    rng, count = np.random.default_rng(0), len(fitted.used)
    noise = rng.normal(size=(_ROWS, count))
    rows = noise * 10.0 ** rng.integers(-2, 4, (_ROWS, 1))
    for step, places in fitted.readers:
        own = noise[:, places]
        if name_of(step) in SCALERS and (more := step.n_features_in_ - len(places)) >= 0:
            own = np.pad(own, [(0, 0), (0, more)])  # For an imputer's indicators.
            own = step.inverse_transform(own / 6 + 0.5 if hasattr(step, "min_") else own)
            rows[:, places] = own[:, : len(places)]
        elif (kept := getattr(step, "support_vectors_", None)) is not None:
            rows[:, places] = rng.choice(kept, _ROWS) + own * kept.std(axis=0) / 2
    for place, cuts in splits.items():
        apart = noise[:, place] * (rng.random(_ROWS) < 0.7) * (np.std(cuts) or 1) / 2
        rows[:, place] = rng.choice(cuts, _ROWS) + apart
    for place in fitted.categories:
        rows[:, place] = rng.choice(fitted.values_of(place), _ROWS)
    for place in fitted.may_lack:
        rows[_ROWS // 2 :][rng.random(_ROWS // 2) < 0.2, place] = np.nan
    return np.asarray(rows)


def at_the_boundary(fitted: Fitted, rows: Array) -> Array:
    """Halves the way between rows of different classes, and gives those on both sides.

    It leaves out any whose class turns on its last digits.
    """
    rng = np.random.default_rng(0)
    first, second = rng.choice(rows, _ROWS), rng.choice(rows, _ROWS)
    is_kept = np.isnan(first + second) | np.isin(np.arange(rows.shape[1]), [*fitted.categories])
    second = np.where(is_kept, first, second)
    classes = fitted.predict(first)
    apart = np.flatnonzero(classes != fitted.predict(second))[:_PAIRS]
    first, second, classes = first[apart], second[apart], classes[apart]
    for _ in range(_HALVINGS if len(apart) else 0):
        middle = (first + second) / 2
        is_first = (fitted.predict(middle) == classes)[:, None]
        first, second = np.where(is_first, middle, first), np.where(is_first, second, middle)
    # A step back, since the last middle can be any distance from the boundary.
    near = np.vstack([1.5 * first - second / 2, 1.5 * second - first / 2])
    if not len(near):
        return near
    nudge = np.where(np.tile(is_kept[apart], (2, 1)), 0, _SINGLE_PRECISION * near)
    return np.asarray(near[fitted.predict(near - nudge) == fitted.predict(near + nudge)])


def check_predictions(fitted: Fitted, predict: Callable[[Array], Array], rows: Array) -> None:
    """Raises unless `predict` gives what `Fitted.predict` does."""
    theirs, ours = fitted.predict(rows), predict(rows)
    if fitted.classes is None:
        check_near(fitted, ours, theirs, "number")
        return
    share, where = np.mean(theirs != ours), "trial rows"
    if not share and len(near := at_the_boundary(fitted, rows)):
        share, where = np.mean(fitted.predict(near) != predict(near)), "rows near its boundary"
        share = share if share > _MOST_DIFFERING else 0
    if share:
        raise _differs(fitted, f"another class for {share:.1%} of {where}")


def check_near(fitted: Fitted, ours: Array, theirs: Array, what: str) -> None:
    room = _NEAR * (
        np.abs(theirs - np.median(theirs)) + np.subtract(*np.percentile(theirs, [90, 10]))
    )
    if share := np.mean(~(np.abs(ours - theirs) <= room + 1e-6 * np.abs(theirs) + 1e-12)):
        raise _differs(fitted, f"another {what} for {share:.1%} of trial rows")


def _differs(fitted: Fitted, how: str) -> fc.TypeMismatchError:
    return fc.TypeMismatchError(
        f"This {fitted.name} does not predict as its parameters say: a copy made from them gives "
        f"{how}. For a threshold of your own, use FixedThresholdClassifier."
    )
