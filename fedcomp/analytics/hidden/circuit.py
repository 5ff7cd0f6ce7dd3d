"""The confusion matrix of a model that stays at the server, by a circuit over the sites' rows."""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

import fedcomp as fc
from fedcomp.analytics.hidden.grid import to_points
from fedcomp.analytics.hidden.models import FAR
from fedcomp.analytics.hidden.quantising import QuantisedModel
from fedcomp.analytics.hidden.visit import Visit, rows_type
from fedcomp.core.values import Array
from fedcomp.expressions.nodes import Node

BLOCK_ROWS = 16


def _is_predicted(scores: Any) -> list[Any]:
    """A flag for each class. `argmax` would carry wide scores from one comparison to the next."""
    count = scores.shape[1]
    if count == 1:
        is_second = scores[:, 0] > 0
        return [~is_second, is_second]
    beats = {}
    for later in range(count):
        for earlier in range(later):
            beats[later, earlier] = scores[:, later] - scores[:, earlier] > 0
            beats[earlier, later] = ~beats[later, earlier]
    return [
        functools.reduce(operator.and_, (beats[k, other] for other in range(count) if other != k))
        for k in range(count)
    ]


def computation_for(model: QuantisedModel, cuts: int) -> Any:
    """Counts, by true class, the rows predicted as each class and those above each of the cuts."""
    classes, features, reach = len(model.fitted.classes or ()), len(model.columns), model.grid.reach
    function, bounds, score_reach = model.function, model.bounds, model.score_reach

    @fc.numpy_computation
    def round_rows(matrix: Any, public: Any) -> Any:
        x, (starts, widths, points) = matrix[:, :-1], public
        ends = starts[:, 0] + np.sum(widths * (points > 0), axis=1) * (1 + 1e-9)
        clipped = np.sum(((x < starts[:, 0]) | (x > ends)) & (np.abs(x) < FAR))
        return to_points(x, public, reach), matrix[:, -1].astype(np.int64), clipped

    @fc.numpy_computation
    def count_rows(points: Any, labels: Any, hidden: Any) -> Any:
        *parameters, thresholds = hidden
        scores = function(points, parameters)
        flags = _is_predicted(scores) + [scores[:, 0] - thresholds[k] > 0 for k in range(cuts)]
        return np.stack(
            [np.stack([np.sum(flag & (labels == k)) for flag in flags]) for k in range(classes)]
        )

    def validate_hidden(data: Any, public: Any, model: Any) -> Any:
        rows = fc.federated_map(round_rows, (data, fc.federated_broadcast(public)))
        points = fc.bounded(rows[0], fc.Bounds(-reach, reach))
        labels = fc.bounded(rows[1], fc.Bounds(0, classes - 1))
        limits = enumerate((*bounds, (-score_reach, score_reach)))
        hidden = fc.federated_zip(
            tuple(fc.bounded(model[i], fc.Bounds(*ends)) for i, ends in limits)
        )
        counts = fc.federated_map(count_rows, (points, labels, fc.federated_broadcast(hidden)))
        return fc.federated_sum(counts), fc.federated_sum(fc.bounded(rows[2], fc.Bounds(0, 2**31)))

    shapes = [*(part.shape for part in model.parameters), (max(cuts, 1),)]
    public_type = (fc.TensorType(np.float64, model.grid.starts.shape),) * 3
    return fc.federated_computation(
        rows_type(features + 1),
        fc.FederatedType(public_type, fc.SERVER),
        fc.FederatedType(tuple(fc.TensorType(np.int64, shape) for shape in shapes), fc.SERVER),
    )(validate_hidden)


def count_hidden(
    visit: Visit, terms: Sequence[Node], model: QuantisedModel, cuts: Array
) -> tuple[Array, int]:
    """Also gives the number of values that were clipped. The last term is the class."""
    try:
        counts, clipped = visit.call(
            computation_for(model, len(cuts)),
            terms,
            model.grid.public,
            (*model.parameters, cuts if len(cuts) else np.zeros(1, np.int64)),
            hide_from_clients=["model"],
            max_rows=visit.most_rows,
            block_rows=BLOCK_ROWS,
        )
    except fc.CompileError as error:
        # The compiler's own advice is about bounds, which the user did not choose.
        rows = re.search(r"max_rows=(\d+)", error.message)
        advice = f"{int(rows[1]):,} rows would fit" if rows else "Use fewer layers or units"
        raise fc.InvalidValueError(
            f"A hidden model that is {model.shape} is too large for a circuit over "
            f"{visit.rows:,} rows. {advice}. Without hide_model there is no such limit."
        ) from error
    return counts, int(clipped)
