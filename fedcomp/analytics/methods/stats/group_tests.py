"""Tests and standardised differences between the groups of Table 1."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import attrs
import numpy as np

from fedcomp.analytics.methods.interface import Bound
from fedcomp.analytics.methods.stats.numbers import Described
from fedcomp.analytics.methods.stats.results import ANOVA, FISHER, WELCH, GroupTest
from fedcomp.analytics.queries import algebra
from fedcomp.analytics.queries.grids import cover, even_bins, two_digit_numbers
from fedcomp.analytics.queries.moments import Profile
from fedcomp.analytics.queries.rows import Rows
from fedcomp.analytics.queries.search import Below, with_points_just_under
from fedcomp.analytics.queries.steps import Query, Steps, ask
from fedcomp.core.values import Array
from fedcomp.expressions.nodes import Node

_RANK_POINTS = 768


def _mean_of(values: list[float]) -> float:
    return math.fsum(values) / len(values) if values else math.nan


def difference_of_means(groups: Sequence[Profile]) -> float:
    """The absolute standardised difference, averaged over the pairs of groups."""
    found = []
    for first, second in itertools.combinations(groups, 2):
        spread = algebra.lengths(np.array([[first.std, second.std]]))[0] / math.sqrt(2)
        found.append(abs(first.mean - second.mean) / spread if spread > 0 else math.nan)
    return _mean_of(found)


def difference_of_shares(counts: Sequence[Sequence[int]]) -> float:
    """The same for counts by group and level: Yang and Dalton's Mahalanobis distance."""
    table = np.array(counts, np.int64)
    table, found = table[table.any(axis=1)], []
    for a, b in itertools.combinations(table / table.sum(axis=1, keepdims=True), 2):
        covariance = (np.diag(a + b) - np.outer(a, a) - np.outer(b, b)) / 2
        distance = algebra.distance(a - b, covariance)[0]
        found.append(math.sqrt(distance) if (a * b).any() else math.inf)
    return _mean_of(found)


def of_shares(counts: Sequence[Sequence[int]]) -> GroupTest | None:
    table = np.array(counts, np.int64)
    table = table[table.any(axis=1)][:, table.any(axis=0)]
    if min(table.shape) < 2:
        return None
    expected = np.outer(table.sum(axis=1) / table.sum(), table.sum(axis=0))
    is_sparse = bool(expected.min() < 5)
    if table.shape == (2, 2) and is_sparse:
        return GroupTest(name=FISHER, statistic=None, parameters=table.ravel().tolist())
    excess = (table - expected).ravel()
    statistic = algebra.dot(excess, excess / expected.ravel())
    dof = (table.shape[0] - 1) * (table.shape[1] - 1)
    return GroupTest(name="chi-squared", statistic=statistic, sparse=is_sparse, parameters=[dof])


def _of_means(groups: Sequence[Profile]) -> GroupTest | None:
    n, means, stds = np.array([[each.count, each.mean, each.std] for each in groups]).T
    if len(n) < 2 or n.min() < 2 or not stds.any():
        return None
    means, stds = (means - means[0]) / stds.max(), stds / stds.max()
    if len(n) == 2:
        shares = stds * stds / n
        variance = algebra.total(shares)
        dof = variance * variance / algebra.dot(shares, shares / (n - 1))
        return GroupTest(name=WELCH, statistic=means[1] / math.sqrt(variance), parameters=[dof])
    apart = means - algebra.dot(n, means) / algebra.total(n)
    between, within = len(n) - 1, algebra.total(n) - len(n)
    ratio = (algebra.dot(n * apart, apart) / between) / (algebra.dot(n - 1, stds * stds) / within)
    return GroupTest(name=ANOVA, statistic=ratio, parameters=[between, within])


@attrs.frozen(eq=False)
class RankSums(Query[Array]):
    """`ranks` has the one that the values up to each of the `edges` share, and then the rest's."""

    reveals = "each group's sum of ranks"

    node: Node
    groups: tuple[Node, ...]
    edges: Array
    ranks: Array

    def at_site(self, rows: Rows) -> Sequence[Array]:
        sums = []
        for values in (rows.in_order(self.node, group) for group in self.groups):
            through = np.searchsorted(values, self.edges, side="right")
            sums.append(np.diff(through, prepend=0, append=len(values)) @ self.ranks)
        return [np.array(sums, np.float64)]

    def decode(self, totals: Sequence[Array]) -> Array:
        return totals[0]


def _rank_edges(bound: Bound, described: Described) -> Array:
    assert described.quartiles[0] is not None
    profile, (q1, median, q3) = described.overall, described.quartiles[0].values
    if bound.limits.digits_of(described.variable.node):
        bins = min(profile.count // bound.limits.bin_size + 1, _RANK_POINTS)
        spread = (q3 - q1) / 4 or profile.std
        return even_bins(median, median - q1 or spread, q3 - median or spread, bins)
    usual = q3 or profile.mean
    # Even steps would tie most of a skewed column, such as a viral load.
    if not profile.negatives and usual > 4 * q1:
        return with_points_just_under(two_digit_numbers(usual))
    return with_points_just_under(cover(*described.usual_range(), _RANK_POINTS))


def _of_ranks(bound: Bound, described: Described) -> Steps[GroupTest | None]:
    """Kruskal and Wallis's test, in which values between the same two cut points tie."""
    among, node, count = described.among, described.variable.node, described.overall.count
    pairs = zip(described.members[1:], described.counts[1:], strict=True)
    groups = {member: int(size) for member, size in pairs if size}
    if len(groups) < 2 or described.quartiles[0] is None:
        return None
    edges = _rank_edges(bound, described)
    [through] = yield from ask(Below(among, node, edges))
    ties = np.diff(through, prepend=0, append=count)
    if ties.max() == count:
        return None
    ranks = np.cumsum(ties) - (ties - 1) / 2 - (count + 1) / 2
    sums = yield from ask(RankSums(among, node, tuple(groups), edges, ranks))
    between = algebra.dot(sums, sums / np.array([*groups.values()]))
    is_one_value = np.array([False, *(np.nextafter(edges[1:], -np.inf) == edges[:-1]), False])
    return GroupTest(
        name="Mann-Whitney" if len(groups) == 2 else "Kruskal-Wallis",
        statistic=(count - 1) * between / algebra.dot(ties * ranks, ranks),
        exact_ranks=bool(ties[~is_one_value].max() <= 1),
        parameters=[len(groups) - 1],
    )


def of_numbers(bound: Bound, described: Described) -> Steps[list[GroupTest | None]]:
    return [_of_means(described.in_groups), (yield from _of_ranks(bound, described))]
