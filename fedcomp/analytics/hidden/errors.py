"""A hidden linear regressor's errors. They are the sites' moments times the server's weights."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import fedcomp as fc
from fedcomp.analytics.hidden.models import Layers
from fedcomp.analytics.hidden.visit import Visit, rows_type
from fedcomp.analytics.methods.survey import Spread
from fedcomp.expressions.nodes import Node


def computation_for(columns: int, rows: int) -> Any:
    """The last column is the label. An error's weights are for a constant, then each column."""
    # By Samuelson's inequality, no value lies over the root of n SDs from the mean.
    reach = 2.0 ** math.ceil(math.log2(math.sqrt(rows) + 10))

    @fc.numpy_computation
    def standardise(matrix: Any, public: Any) -> Any:
        scaled = (matrix - public[0]) / public[1]
        label = scaled[:, -1]
        return scaled, np.stack([np.sum(np.ones_like(label)), np.sum(label), np.sum(label * label)])

    @fc.numpy_computation
    def add_errors(scaled: Any, weights: Any) -> Any:
        errors = scaled @ weights[1:] + weights[0]
        return np.stack([np.sum(errors), np.sum(errors * errors)])

    def errors_of_hidden(data: Any, public: Any, weights: Any) -> Any:
        own = fc.federated_map(standardise, (data, fc.federated_broadcast(public)))
        scaled = fc.bounded(own[0], fc.Bounds(-reach, reach, step=2.0**-24))
        errors = fc.federated_map(add_errors, (scaled, fc.federated_broadcast(weights)))
        plain = fc.bounded(own[1], fc.Bounds(-(reach**4), reach**4, step=2.0**-24))
        return fc.federated_sum(errors), fc.federated_sum(plain)

    return fc.federated_computation(
        rows_type(columns),
        fc.FederatedType(fc.TensorType(np.float64, [2, columns]), fc.SERVER),
        fc.FederatedType(fc.TensorType(np.float64, [columns + 1]), fc.SERVER),
    )(errors_of_hidden)


def errors_of(
    visit: Visit, line: Layers, terms: Sequence[Node], spreads: Sequence[Spread]
) -> dict[str, Any]:
    """`terms` and `spreads` are the columns', and then the label's."""
    centres, scales = np.array([[each.centre, each.scale] for each in spreads]).T
    slopes = np.append(-line.weights[0][:, 0], 1.0)
    weights = np.array([slopes @ centres - line.biases[0][0], *(slopes * scales)])
    unit = np.abs(weights).max()  # The sites see the bounds, so those are the same for any model.
    (total, squares), (rows, label, label_squares) = visit.call(
        computation_for(len(terms), visit.rows),
        terms,
        np.array([centres, scales]),
        weights / unit,
        hide_from_clients=["weights"],
        bounds={"weights": fc.Bounds(-1, 1, step=2.0**-32)},
        max_rows=visit.most_rows,
    )
    visit.require_same_rows(rows)
    square = max(float(squares * unit * unit / rows), 0.0)
    variance = (label_squares / rows - (label / rows) ** 2) * scales[-1] ** 2
    return {
        "rmse": math.sqrt(square),
        "mean_error": float(total * unit / rows),
        "r_squared": float(1 - square / variance) if variance > 0 else None,
    }
