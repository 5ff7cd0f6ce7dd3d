"""`survey`: the public first step of an analysis that keeps a threshold or a model at the server.

It finds how many rows there are, and where each column's values lie, so that a grid can cover them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import ClassVar

import attrs
import numpy as np

from fedcomp.analytics.methods import options
from fedcomp.analytics.methods.interface import Bound, Declaration, Method
from fedcomp.analytics.queries.grids import round_step
from fedcomp.analytics.queries.moments import Moments, Profile
from fedcomp.analytics.queries.rows import Rows
from fedcomp.analytics.queries.steps import Query, Steps, ask, done, each, together
from fedcomp.analytics.report import Context, Document, Table
from fedcomp.analytics.rules.figures import about
from fedcomp.analytics.rules.limits import Limits
from fedcomp.analytics.study.scope import Scope
from fedcomp.analytics.study.variables import Variable
from fedcomp.core.errors import InvalidValueError
from fedcomp.core.values import Array
from fedcomp.expressions.nodes import Name

_POWERS = 2 ** np.arange(40)


@attrs.frozen
class Spread:
    """Round numbers: `scale` is the SD or a little more, and `centre` is near the mean.

    A flag has only 0 and 1. `quantiles` are at the `shares`.
    """

    centre: float
    scale: float
    is_flag: bool = False
    shares: list[float] = attrs.field(factory=list)
    quantiles: list[float] = attrs.field(factory=list)


@attrs.frozen
class Surveyed:
    """No patient has over `most_rows` rows. `correlations` are among the columns that it names."""

    most_rows: int
    columns: dict[str, Spread]
    correlations: dict[str, list[float]] = attrs.field(factory=dict)


@attrs.frozen(eq=False)
class MostRows(Query[int]):
    """The least power of two that no patient's number of rows exceeds."""

    reveals = "about how many rows one patient can have"

    def at_site(self, rows: Rows) -> Sequence[Array]:
        most = 1 if rows.ids is None else np.bincount(rows.ids).max()
        return [np.asarray(most > _POWERS, np.int64)]

    def decode(self, totals: Sequence[Array]) -> int:
        return 1 << int(np.count_nonzero(totals[0]))


def spread_of(profile: Profile, limits: Limits) -> Spread:
    # The SD of a column that is nearly all one code would count the exceptions.
    if limits.is_thin(profile.exceptions) or not profile.std > 0:
        return Spread(float(round(profile.mean)), 1.0)
    step = round_step(profile.std, 10, (1, 2))
    scale = math.ceil(profile.std / step) * step
    return Spread(float(round(4 * profile.mean / scale) * scale / 4), float(scale))


def most_rows(bound: Bound) -> Steps[int]:
    return ask(MostRows(bound.patients)) if bound.has_repeats else done(1)


@attrs.frozen(kw_only=True)
class Survey(Method[Surveyed]):
    kind: ClassVar[str] = "survey"
    result_type: ClassVar[type] = Surveyed

    column: str = options.text(required=True)
    spread: bool = options.switch()

    def declare(self, scope: Scope) -> Declaration:
        scope.expect([Name(self.column)])
        column = scope.column(self.column)
        if column.levels is not None or column.is_condition:
            raise InvalidValueError("--hide-threshold takes a condition on one column of numbers.")
        return Declaration(
            words="prepares a count whose threshold is hidden",
            queries=[MostRows, Moments] if self.spread else [MostRows],
            needs=[column],
            only_counts=not self.spread,
        )

    def run(self, bound: Bound) -> Steps[Surveyed]:
        def measure(column: Variable) -> Steps[Spread]:
            return spread_of((yield from ask(Moments(bound.patients, column.node))), bound.limits)

        wanted = bound.declaration.needs if self.spread else []
        most, columns = yield from together(
            [most_rows(bound), each({column.name: measure(column) for column in wanted})]
        )
        return Surveyed(about(most, bound.size), about(columns, bound.size))

    @staticmethod
    def document(result: Surveyed, context: Context) -> Document:
        rows = [[name, f"{s.centre:g}", f"{s.scale:g}"] for name, s in result.columns.items()]
        return Document([Table("Spread", ["Column", "Centre", "Scale"], rows)])
