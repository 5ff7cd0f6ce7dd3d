"""Sandwich estimates of a model's covariance."""

from __future__ import annotations

from collections.abc import Sequence

import attrs
import numpy as np

from fedcomp.analytics.models.likelihood import Point
from fedcomp.analytics.models.newton import Fit
from fedcomp.analytics.models.setting import Setting
from fedcomp.analytics.notices import METHOD, WithheldError
from fedcomp.analytics.queries import algebra
from fedcomp.analytics.queries.counts import level_sizes
from fedcomp.analytics.queries.rows import Rows
from fedcomp.analytics.queries.steps import Query, Steps, ask, together
from fedcomp.analytics.study.variables import Variable
from fedcomp.core.errors import InvalidValueError
from fedcomp.core.values import Array
from fedcomp.expressions.nodes import Node
from fedcomp.expressions.sources import EVERYONE

KINDS = ("model", "HC0", "HC1", "HC3")
CLUSTER = "cluster:"
_FEW_CLUSTERS = 20


@attrs.frozen
class Errors:
    """`name` is one of KINDS, or CLUSTER and a column.

    Each value of `clusters` at each site is a cluster. Those of a category can span sites.
    """

    name: str
    clusters: str | Node | None = None
    category: Variable | None = None


def cluster_sums(scores: Array, cluster_of: Array, count: int = 0) -> Array:
    return np.array([np.bincount(cluster_of, column, count) for column in scores.T], np.float64).T


def numbered(rows: Rows, clusters: str | Node) -> tuple[Array, Array]:
    """Each row's cluster, counting from 0, and each cluster's number of rows."""
    values = rows.identifiers(clusters) if isinstance(clusters, str) else rows.values(clusters)
    _, cluster_of, sizes = np.unique(values, return_inverse=True, return_counts=True)
    return cluster_of, sizes


def by_cluster(rows: Rows, scores: Array, clusters: str | Node | None) -> Array:
    """With no `clusters`, each row is one."""
    if clusters is None:
        return scores
    cluster_of, sizes = numbered(rows, clusters)
    return cluster_sums(scores, cluster_of, len(sizes))


@attrs.frozen(eq=False)
class ScoreProducts(Query[tuple[Array, int]]):
    """Counts the clusters too. With a `root`, a score is divided by 1 less its leverage."""

    reveals = "sums of products of a model's scores, for robust errors"

    point: Point
    clusters: str | Node | None
    root: Array | None = None

    def at_site(self, rows: Rows) -> Sequence[Array]:
        found, likelihood = self.point.derivatives(rows), self.point.likelihood
        scores = found.scores()
        if self.root is not None:
            assert found.curvature is not None
            z, leverage = likelihood.rows(rows).z, np.zeros(len(rows))
            if likelihood.site_intercepts:
                leverage = found.curvature / found.curvature.sum()
                z = z[:, 1:] - leverage @ z[:, 1:]
            leverage = leverage + found.curvature * np.sum(
                (z @ self.root[: z.shape[1]]) ** 2, axis=1
            )
            scores = scores / np.where(leverage < 1 - 1e-9, 1 - leverage, np.nan)[:, None]
        scores = by_cluster(rows, scores, self.clusters)
        return [scores.T @ scores / likelihood.family.size, np.array(len(scores))]

    def decode(self, totals: Sequence[Array]) -> tuple[Array, int]:
        return totals[0] * self.point.likelihood.family.size, int(totals[1])


@attrs.frozen(eq=False)
class ClusterScores(Query[Array]):
    reveals = "the sum of a model's scores in each cluster that spans sites"

    point: Point
    category: Node
    levels: int

    def at_site(self, rows: Rows) -> Sequence[Array]:
        cluster_of = rows.values(self.category).astype(np.intp)
        return [cluster_sums(self.point.derivatives(rows).scores(), cluster_of, self.levels)]

    def decode(self, totals: Sequence[Array]) -> Array:
        return totals[0]


def _meat(setting: Setting, fit: Fit, errors: Errors) -> Steps[tuple[Array, int]]:
    among, point = setting.patients, fit.last.point
    if (category := errors.category) is None:
        root = fit.root if errors.name == "HC3" else None
        return (yield from ask(ScoreProducts(among, point, errors.clusters, root)))
    (meat, pieces), sizes = yield from together(
        [ask(ScoreProducts(among, point, category.node)), level_sizes(among, category)]
    )
    if (count := sum(size > 0 for size in sizes)) == pieces:
        return meat, count
    if any(map(setting.limits.is_thin, sizes)):
        raise WithheldError(
            f"The clusters of {category.name} span sites, so each one's sums would be opened, and "
            f"one has {setting.limits.few}."
        )
    sums = yield from ask(ClusterScores(among, point, category.node, len(sizes)))
    return algebra.product(sums.T, sums), count


def sandwich(
    setting: Setting, fit: Fit, errors: Errors, dof: int
) -> Steps[tuple[Array, int | None]]:
    """Returns a root of the parameters' covariance, and the number of clusters.

    The corrections for small samples are statsmodels', and for Cox's model those of R's survival.
    """
    meat, count = yield from _meat(setting, fit, errors)
    if np.isnan(meat).any():
        raise InvalidValueError(
            f"{errors.name} errors do not exist here: a row determines a term all by itself, or "
            "lies extremely far out."
        )
    rows, is_clustered = int(setting.size), errors.name.startswith(CLUSTER)
    factor = rows / dof if errors.name == "HC1" else 1.0
    if is_clustered:
        if count < 2:
            raise InvalidValueError("Clustered errors need at least two clusters.")
        if count < _FEW_CLUSTERS:
            setting.note(METHOD, f"With only {count} clusters, the errors may be much too small.")
        if not fit.last.point.likelihood.follow_up:
            factor = count / (count - 1) * (rows - 1) / dof
    return algebra.solve(fit.root, algebra.root_of(meat * factor)), count if is_clustered else None


BY_SITE = Errors(f"{CLUSTER}site", EVERYONE)
