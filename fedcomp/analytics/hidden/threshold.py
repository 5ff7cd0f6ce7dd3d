"""A count whose condition stays at the server, which weighs the bins of the sites' histograms."""

from __future__ import annotations

import math
from fractions import Fraction
from typing import Any, Self

import attrs
import numpy as np

import fedcomp as fc
from fedcomp.analytics.engine.session import Session
from fedcomp.analytics.hidden.visit import Concealed, Visit, rows_type
from fedcomp.analytics.methods.count.method import CountRows
from fedcomp.analytics.methods.count.results import Counted, Grid
from fedcomp.analytics.methods.survey import Survey
from fedcomp.analytics.notices import RULE, Notice
from fedcomp.analytics.queries.grids import round_step
from fedcomp.analytics.study.file import StudyFile
from fedcomp.analytics.study.phrases import names_in, without_quotes
from fedcomp.core.values import Array
from fedcomp.expressions.evaluation import Rows, evaluate
from fedcomp.expressions.functions import is_true
from fedcomp.expressions.nodes import Call, Constant, Node, Text, walk
from fedcomp.tables.spelling import LARGEST, name_key, to_number

MAX_POINTS, _DEFAULT_POINTS = 2**20, 2**14
_SEEN = {
    "server": [
        "The count, even if it is suppressed, and the number of values that are off the grid.",
        "Unless the grid was given: the column's mean and SD, roughly.",
    ],
    "sites": ["The column and a grid of possible thresholds, but not the threshold or operator."],
    "assumptions": ["A server that cheats can learn the column's pooled histogram on the grid."],
}


@attrs.frozen
class Points:
    """Point `i` is `(first + i * stride) / per_unit`: the very float that its decimals read as."""

    first: int
    stride: int
    per_unit: int
    count: int

    @classmethod
    def between(cls, low: Fraction, high: Fraction, step: Fraction) -> Self:
        per_unit = math.lcm(low.denominator, step.denominator)
        return cls(int(low * per_unit), int(step * per_unit), per_unit, (high - low) // step + 1)

    @classmethod
    def given(cls, low: float, high: float, step: float) -> Self:
        if np.isfinite([low, high, step]).all() and low < high and step > 0:
            points = cls.between(*(Fraction(str(number)) for number in (low, high, step)))
            if points.count <= MAX_POINTS:
                return points
        raise fc.InvalidValueError(
            f"A grid is LOW:HIGH:STEP, with LOW under HIGH, and has at most {MAX_POINTS:,} points. "
            "Give one with --grid."
        )

    @classmethod
    def covering(cls, low: float, high: float) -> Self:
        step = round_step(high - low, _DEFAULT_POINTS - 3)
        return cls.between(Fraction(low) // step * step, Fraction(high) + step, step)

    def at(self, index: Any) -> Any:
        return (float(self.first) + index * float(self.stride)) / float(self.per_unit)

    def bins(self, values: Any) -> Any:
        """Bins alternate: the values between two points, then those equal to the second."""
        steps = (values - self.at(0)) * (self.per_unit / self.stride)
        nearest = np.clip(np.rint(steps), 0, self.count - 1)
        point = self.at(nearest)
        return 2 * nearest.astype(np.int64) + (values >= point) + (values > point)


def computation_for(points: Points, rows: int) -> Any:
    size, counts = 2 * points.count + 1, fc.Bounds(0, 2 ** rows.bit_length() - 1)

    @fc.numpy_computation
    def histogram(matrix: Any) -> Any:
        bins = np.bincount(points.bins(matrix[:, 0]), minlength=size)
        return bins, np.stack([np.sum(bins), np.sum(bins[2:-1:2]), bins[0] + bins[-1]])

    @fc.numpy_computation
    def weigh(bins: Any, weights: Any) -> Any:
        return np.sum(bins * weights)

    def count_hidden(data: Any, weights: Any) -> Any:
        own = fc.federated_map(histogram, data)
        bins = fc.bounded(own[0], counts)
        found = fc.federated_sum(fc.federated_map(weigh, (bins, fc.federated_broadcast(weights))))
        return found, fc.federated_sum(fc.bounded(own[1], counts))

    weights_type = fc.FederatedType(fc.TensorType(np.int64, [size]), fc.SERVER)
    return fc.federated_computation(rows_type(1), weights_type)(count_hidden)


def _with_numbers(node: Node) -> Node:
    if isinstance(node, Call):
        return Call(node.function, tuple(map(_with_numbers, node.arguments)))
    if not isinstance(node, Text):
        return node
    number = None if "," in node.value else to_number(node.value)
    if number is None or abs(number) > LARGEST:
        raise fc.InvalidValueError(
            f"The threshold {node.value!r} should be a number, with a point before its decimals."
        )
    return Constant(number)


def _weights(condition: Node, grid: Array) -> Array:
    members = np.stack([np.nextafter(grid, -np.inf), grid], axis=1).ravel()
    members = np.append(members, np.nextafter(grid[-1], np.inf))
    rows = Rows(len(members), "", lambda _: members, lambda _: members)
    return np.asarray(is_true(evaluate(condition, rows)), np.int64)


def count(session: Session, file: StudyFile, method: CountRows) -> Concealed:
    phrase = without_quotes(method.where, "where")
    if not (phrase and isinstance(phrase.node, Call)) or (
        len(set(map(name_key, names_in(phrase)))) > 1
    ):
        raise fc.InvalidValueError(
            "--hide-threshold takes a condition on one column of numbers, such as 'age>=65'."
        )
    name, condition = names_in(phrase)[0], _with_numbers(phrase.node)
    rule, points = file.schema.rule(name), None
    if method.grid:
        points = Points.given(*method.grid)
    elif rule.bounds:
        points = (
            Points.given(*rule.bounds, rule.step) if rule.step else Points.covering(*rule.bounds)
        )
    survey = Survey(column=name, spread=points is None, categorical=method.categorical)
    visit = Visit(session, file, survey)
    if points is None:  # The sites see the grid, so the threshold must have no part in it.
        [spread] = visit.outcome.body.columns.values()
        reach = 4.5 * spread.scale
        points = Points.covering(spread.centre - reach, spread.centre + reach)
    grid = points.at(np.arange(points.count))
    if not np.array_equal(points.bins(grid), np.arange(1, 2 * points.count, 2)):
        raise fc.InvalidValueError("The grid's step is too fine for numbers of its size.")
    found, (rows, between, outside) = visit.call(
        computation_for(points, visit.rows),
        [visit.planned.declaration.needs[0].node],
        _weights(condition, grid),
        hide_from_clients=["weights"],
        bounds={"weights": fc.Bounds(0, 1)},
    )
    visit.require_same_rows(rows)
    for threshold in (node.value for node, _ in walk(condition) if isinstance(node, Constant)):
        # A threshold between two points is still exact if no value is.
        if threshold not in grid and (between if grid[0] < threshold < grid[-1] else outside):
            raise fc.InvalidValueError(
                f"A hidden threshold must be one of the public grid's {len(grid):,} points, from "
                f"{grid[0]:g} to {grid[-1]:g} by {points.stride / points.per_unit:g}. Pass "
                f"--grid LOW:HIGH:STEP with {threshold:g} among at most {MAX_POINTS:,} points."
            )
    notices = []
    if is_thin := visit.is_thin(found) or visit.is_thin(rows - found):
        text = (
            f"The count is suppressed: {visit.plan.limits.few} may meet the condition, or fail it."
        )
        notices.append(Notice(RULE, text))
    body = Counted(
        where=phrase.text,
        count=None if is_thin else int(found),
        grid=Grid(float(grid[0]), float(grid[-1]), len(grid)),
    )
    return visit.finish(
        _SEEN, notices, analysis=method.kind, title=method.title, where=method.where, body=body
    )
