"""Pearson's correlation of each pair of columns, over the rows that have both."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import attrs
import numpy as np

from fedcomp.analytics.methods.interface import Bound
from fedcomp.analytics.methods.stats.numbers import Described
from fedcomp.analytics.methods.stats.results import Correlations
from fedcomp.analytics.queries.counts import Count, Counts
from fedcomp.analytics.queries.rows import Patients, Rows
from fedcomp.analytics.queries.steps import Query, Steps, ask, together
from fedcomp.analytics.rules.figures import about
from fedcomp.analytics.study.variables import Variable
from fedcomp.core.errors import InvalidValueError
from fedcomp.core.values import Array
from fedcomp.expressions.nodes import Node

MAX_COLUMNS = 500
# With fewer rows, every correlation is 1 or -1.
_LEAST_ROWS = 3


@attrs.frozen(eq=False)
class PairCounts(Query[Array]):
    """Each of the `nodes` counts only among its own one of the `sets`."""

    reveals = "numbers of rows with each pair of columns"

    nodes: tuple[Node, ...]
    sets: tuple[Patients, ...]

    def present(self, rows: Rows) -> Array:
        pairs = zip(self.nodes, self.sets, strict=True)
        marks = [~np.isnan(rows.values(node)) & rows.are_among(own) for node, own in pairs]
        return np.array(marks, np.float64).T

    def at_site(self, rows: Rows) -> Sequence[Array]:
        present = self.present(rows)
        return [(present.T @ present).astype(np.int64)]

    def decode(self, totals: Sequence[Array]) -> Array:
        return totals[0]


@attrs.frozen(eq=False)
class PairSums(Query[Sequence[Array]]):
    reveals = "sums of products of each pair of columns"

    pairs: PairCounts
    means: Array
    stds: Array
    is_open: Array

    def at_site(self, rows: Rows) -> Sequence[Array]:
        present = self.pairs.present(rows)
        scaled = np.where(present, (rows.matrix(self.pairs.nodes) - self.means) / self.stds, 0.0)
        sums = scaled.T @ present, (scaled * scaled).T @ present, scaled.T @ scaled
        return [part * self.is_open for part in sums]

    def decode(self, totals: Sequence[Array]) -> Sequence[Array]:
        return totals


def correlate(
    bound: Bound, size: Count, columns: Mapping[Variable, Described]
) -> Steps[Correlations]:
    if len(columns) > MAX_COLUMNS:
        raise InvalidValueError(f"Correlations take at most {MAX_COLUMNS} columns. Use --columns.")
    if not columns:
        return Correlations([], [], [])
    nodes, described = tuple(each.node for each in columns), [*columns.values()]
    pairs = PairCounts(size.among, nodes, tuple(each.among for each in described))
    # The correlation of two 0/1 columns gives the number of rows in which both are 1.
    flags = {i: nodes[i] for i, each in enumerate(described) if each.overall.is_binary}
    rows, both = yield from together(
        [ask(pairs), ask(Counts(size.among, flags.values(), flags.values()))]
    )
    gives = {
        (i, j): n
        for i, line in zip(flags, both, strict=True)
        for j, n in zip(flags, line, strict=True)
    }
    is_open = rows >= max(bound.limits.min_cell, _LEAST_ROWS)
    means, stds = np.array([[each.overall.mean, each.overall.std] for each in described]).T
    query = PairSums(size.among, pairs, means, np.where(stds > 0, stds, np.inf), is_open)
    sums, squares, products = yield from ask(query)
    sums = sums / np.sqrt(np.maximum(rows, 1))
    spread = squares - sums * sums
    spread[spread <= 1e-10 * squares] = np.nan
    r = np.clip((products - sums * sums.T) / np.sqrt(spread * spread.T), -1, 1)

    def table(values: Array, *, are_counts: bool = False) -> list[list[float | None]]:
        lines: list[list[float | None]] = [[None] * len(nodes) for _ in nodes]
        for i, j in np.argwhere(is_open).tolist():
            needs = [*described[i].needs[0], *described[j].needs[0]]
            if are_counts:
                needs += [described[i].counts[0], described[j].counts[0]]
            lines[i][j] = about(
                values[i, j].item(), *needs, *([gives[i, j]] if (i, j) in gives else [])
            )
        return lines

    names = [each.name for each in columns]
    return Correlations(names, table(r), table(rows, are_counts=True))  # type: ignore[arg-type]
