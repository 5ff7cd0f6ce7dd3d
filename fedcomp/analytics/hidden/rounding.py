"""How much rounding changes a hidden model, on trial rows."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

import fedcomp as fc
from fedcomp.analytics.hidden.models import Model, predicted
from fedcomp.analytics.hidden.quantising import QuantisedModel
from fedcomp.analytics.methods.validate.results import Quantisation
from fedcomp.analytics.notices import METHOD, Notice
from fedcomp.core.values import Array

# Of the rows that the model puts in any one class.
_WORTH_A_WARNING, _MOST_CHANGED = 0.02, 0.1
# One or two rows at the boundary of a small class show nothing.
_LEAST_ROWS = 3


def measure(model: Model, quantised: QuantisedModel, rows: Array, source: str) -> Quantisation:
    """Raises if the rounded model would not stand for the original."""
    before, after = model.scores(rows), quantised.whole_scores(rows) * quantised.unit
    classes = predicted(before)
    changed = classes != predicted(after)
    shifts = changed.astype(np.float64) if quantised.is_vote else np.abs(after - before)
    by_class: list[float | None] = []
    for place, name in enumerate(quantised.fitted.classes or ()):
        own = changed[classes == place]
        by_class.append(float(own.mean()) if len(own) else None)
        if own.sum() >= _LEAST_ROWS and own.mean() > _MOST_CHANGED:
            raise fc.InvalidValueError(
                f"Hiding this model would round it too much: on {source}, {own.mean():.0%} of the "
                f"rows that it puts in the class {name!r} would change. Use a simpler or more "
                "regularised model, or validate it without hide_model."
            )
    return Quantisation(
        sites_learn=quantised.shape,
        feature_levels=2 * quantised.grid.reach + 1,
        clipped_values=None,
        measured_on=source,
        changed_predictions=float(changed.mean()),
        changed_by_class=by_class,
        mean_score_shift=float(shifts.mean()),
        largest_score_shift=float(shifts.max()),
    )


def warnings(found: Quantisation, classes: list[object]) -> Iterator[Notice]:
    for name, share in zip(classes, found.changed_by_class or (), strict=True):
        if share is None:
            text = f"No trial row was put in the class {name!r}, so its rounding is unmeasured."
            yield Notice(METHOD, text, "Pass a `sample` that has some.")
        elif share > _WORTH_A_WARNING:
            text = f"rounding changes {share:.1%} of the predictions of the class {name!r}."
            yield Notice(METHOD, f"On {found.measured_on}, {text}")
