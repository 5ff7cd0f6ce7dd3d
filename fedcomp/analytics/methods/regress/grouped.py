"""What mixed models and GEE share: rows in groups, each of which lies within one site."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from fedcomp.analytics.methods.interface import Bound, Declaration
from fedcomp.analytics.methods.regress import cells
from fedcomp.analytics.methods.regress.ordinary import Ordinary
from fedcomp.analytics.methods.regress.reporting import Reporter
from fedcomp.analytics.methods.regress.results import Regression
from fedcomp.analytics.methods.stats.summary import Request
from fedcomp.analytics.models import fitting, robust
from fedcomp.analytics.models.fitting import Fitted
from fedcomp.analytics.models.model import Model
from fedcomp.analytics.notices import RULE, WithheldError
from fedcomp.analytics.queries.grids import round_step
from fedcomp.analytics.queries.rows import Rows
from fedcomp.analytics.queries.steps import Query, Steps, ask, done, together
from fedcomp.core.errors import InvalidValueError
from fedcomp.core.values import Array
from fedcomp.expressions.nodes import Node
from fedcomp.expressions.sources import EVERYONE

FAMILIES = ("linear", "logistic", "poisson")
OF_IMPUTATION = ("impute", "auxiliary")
# A rounded estimate is within an eighth of its standard error.
_STEPS_AN_ERROR = 10


@attrs.frozen
class Grouping:
    """Each value of `by` at each site is a group. It is a column's name, or an expression."""

    name: str
    by: str | Node

    @property
    def is_site(self) -> bool:
        return self.by == EVERYONE

    def numbered(self, rows: Rows) -> tuple[Array, Array]:
        return rows.cached(self, lambda: robust.numbered(rows, self.by))


@attrs.frozen
class Census:
    """All but `groups` count patients, and only as far as shows whether they are few.

    `apart` are those outside their site's largest group, and `together` those in a group of several
    rows. `varying` has, for each of some columns, those in a group within which it varies.
    `thin_sites` counts the sites that have only a few patients.
    """

    groups: int
    apart: int
    together: int
    thin_sites: int
    varying: list[int]


def _patients(rows: Rows, is_chosen: Array, most: int) -> int:
    ids = np.arange(len(rows)) if rows.ids is None else rows.ids
    return min(int(np.count_nonzero(np.bincount(ids[is_chosen]))), most)


@attrs.frozen(eq=False)
class OtherSizes(Query[list[int]]):
    """In each level, for each of the `sizes`: the patients whose group has another size."""

    reveals = "whether all but a few patients' groups have the same number of rows"
    grouping: Grouping
    sizes: Sequence[int]
    levels: Sequence[Node]
    enough: int

    def at_site(self, rows: Rows) -> Sequence[Array]:
        group_of, sizes = self.grouping.numbered(rows)
        others = [sizes[group_of] != size for size in self.sizes]
        pairs = itertools.product(map(rows.meet, self.levels), others)
        return [np.array([_patients(rows, level & other, self.enough) for level, other in pairs])]

    def decode(self, totals: Sequence[Array]) -> list[int]:
        return list(totals[0].tolist())


@attrs.frozen(eq=False)
class CountGroups(Query[Census]):
    reveals = "the number of a model's groups, and whether only a few patients' groups bear on it"

    grouping: Grouping
    nodes: Sequence[Node]
    enough: int

    def at_site(self, rows: Rows) -> Sequence[Array]:
        if not len(rows):
            return [np.zeros(4 + len(self.nodes), np.int64)]
        group_of, sizes = self.grouping.numbered(rows)
        chosen = [np.arange(len(sizes)) != sizes.argmax(), sizes > 1]
        for values in map(rows.values, self.nodes):
            any_value = np.empty(len(sizes))
            any_value[group_of] = values
            chosen.append(np.bincount(group_of, values != any_value[group_of]) > 0)
        patients = (_patients(rows, marks[group_of], self.enough) for marks in chosen)
        is_thin = _patients(rows, rows.meet(EVERYONE), self.enough) < self.enough
        return [np.array([len(sizes), is_thin, *patients])]

    def decode(self, totals: Sequence[Array]) -> Census:
        groups, thin_sites, apart, together, *varying = totals[0].tolist()
        return Census(groups, apart, together, thin_sites, varying)


def count_groups(bound: Bound, grouping: Grouping, nodes: Sequence[Node] = ()) -> Steps[Census]:
    limits, name = bound.limits, grouping.name
    census = yield from ask(CountGroups(bound.patients, grouping, nodes, limits.min_cell))
    if census.groups < 2:
        raise InvalidValueError(f"The model needs at least two groups of {name}, and has one.")
    if limits.is_thin(census.apart):
        raise WithheldError(f"The groups of {name} set {limits.few} apart from the others.")
    return census


def require_patients(bound: Bound, patients: int, rows_that: str, advice: str = "") -> None:
    """A figure that comes from within the groups describes those in which there is something."""
    if not patients:
        raise InvalidValueError(f"There is no group of {rows_that}. {advice}".strip())
    if bound.limits.is_thin(patients):
        raise WithheldError(
            f"The groups of {rows_that} have {bound.limits.few}, whom the model would describe."
        )


def refuse_family(model: Model, what: str) -> None:
    if not any(family.name in FAMILIES for family in model.families):
        raise InvalidValueError(f"{what} is linear, logistic or poisson.")


def declared(
    method: Ordinary, model: Model, plain: Declaration, *more: type[Query[Any]]
) -> Declaration:
    """Keeps only those of the ordinary model's queries that are still asked."""
    table = Request(model.label, histograms=True).queries if method.table else []
    queries: list[type[Query[Any]]] = [*fitting.queries_of(model), CountGroups, OtherSizes]
    queries += [*more, *table]
    return attrs.evolve(plain, queries=[*dict.fromkeys(queries)])


class GroupedReporter(Reporter):
    """Made from the ordinary fit, which settles the design and gives the first estimates."""

    def __init__(self, method: Ordinary, bound: Bound, fitted: Fitted) -> None:
        super().__init__(bound, fitted, method.units_of(fitted.model))
        self._method, self.is_rounded = method, False
        if fitted.fit.is_lost.any():
            causes = [self.columns[term] for term in fitted.fit.separating]
            cause = self._separation(causes or fitted.design.columns)
            raise InvalidValueError(" ".join(cause).strip())

    def _covariance(self, errors: robust.Errors) -> Steps[tuple[Array, int | None, int | None]]:
        return done((self._root, None, None))

    def check_sizes(self, grouping: Grouping, groups: int) -> Steps[None]:
        """The fit weighs a group by its size otherwise than a plain mean does. So if only a few
        patients' groups have another size, the difference between the two gives their mean.
        That holds within a level too, whose plain mean a table may give.
        """
        bound, limits = self.bound, self.bound.limits
        if limits.are_off or grouping.is_site:
            return
        near = [bound.size // groups + step for step in range(-2, 4)]
        by_term = (cells.levels_of(self.fitted, name) or {} for name in self.fitted.model.factors)
        levels = [EVERYONE, *(level for each in by_term for level in each.values())]
        others = yield from ask(OtherSizes(bound.patients, grouping, near, levels, limits.min_cell))
        self.is_rounded = any(map(limits.is_thin, others))
        if self.is_rounded:
            bound.note(
                RULE,
                "The estimates are rounded, by at most an eighth of their standard errors. The "
                f"groups of {grouping.name} have the same number of rows but for {limits.few}, "
                "in all or at some level, whom the difference from a plain mean would describe.",
            )

    def _round(self) -> None:
        for index, se in enumerate(self._lengths.tolist()):
            if se > 0:
                step = round_step(se, _STEPS_AN_ERROR)
                self.coefficients[index] = float(
                    round(float(self.coefficients[index]) / step) * step
                )

    def conclude(
        self, at: Array, model_root: Array, root: Array, errors: robust.Errors, steps: int
    ) -> Steps[Regression]:
        """Takes the coefficients in the basis, and roots of their covariance: the model's own, and
        that of the `errors`. The result is still to be `guarded`.
        """
        bound, method = self.bound, self._method
        fit = attrs.evolve(self.fitted.fit, at=at, root=model_root, steps=steps)
        self.fitted, self._root = attrs.evolve(self.fitted, fit=fit), root
        self.coefficients = self.fitted.coefficients * self._units
        _, table = yield from together(
            [
                self.settle(errors),
                method.table_1(bound, self.fitted) if method.table else done(None),
            ]
        )
        if self.is_rounded:
            self._round()
        # The family's measures, and what it notes of them, are those of the ordinary fit.
        self.bound = bound.quiet()
        regression, self.bound = self.regression(method.formula), bound
        return attrs.evolve(regression, table=table, measures={})
