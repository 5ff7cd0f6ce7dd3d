"""A site's part in chained equations: it sums each model's derivatives, and draws its own values.

All the imputations are worked on at once. Arrays run by imputation, then by equation or predictor,
and last by row. No imputed value leaves the site, so nothing here needs the same bits everywhere.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence

import attrs
import numpy as np

from fedcomp.analytics.methods.regress.imputed.draws import draws_for
from fedcomp.analytics.methods.regress.imputed.hazard import Hazard
from fedcomp.analytics.methods.regress.imputed.scales import LEAST_DONORS, Levels, Numbers
from fedcomp.analytics.queries.rows import Rows, worked_out
from fedcomp.analytics.queries.steps import Query
from fedcomp.core.values import Array
from fedcomp.expressions.nodes import Node

# The values of a design that are held at once, unless one imputation has more.
_BLOCK = 2**18
_INTERCEPT_STEPS = 30


@attrs.frozen(eq=False, kw_only=True)
class Target:
    """A column's model, which is fitted to the rows that meet `training`.

    If it is `per_cluster`, each cluster is one row, with the means of the `predictors`.
    `with_means` adds those means to each row's own predictors. Each site or each cluster may have
    a random intercept, as `groups` says.
    """

    node: Node
    scale: Numbers | Levels
    predictors: tuple[Node, ...]
    training: Node
    per_cluster: bool
    with_means: bool
    groups: str | None

    @property
    def width(self) -> int:
        return len(self.predictors) + self.with_means * (len(self.predictors) - 1)

    @property
    def size(self) -> int:
        return self.width * self.scale.equations


SITES, CLUSTERS = "sites", "clusters"


@attrs.frozen(eq=False, kw_only=True)
class Chains:
    """Predictors are worked out from the `columns` and `hazards`. Gaps begin at their `starts`."""

    count: int
    columns: tuple[Node, ...]
    hazards: Mapping[Node, Hazard]
    starts: Mapping[Node, float]
    clusters: str | None

    def at_site(self, rows: Rows) -> _Held:
        return rows.cached(self, lambda: _Held(self, rows))


class Groups:
    """Each row's group, numbered from 0."""

    def __init__(self, codes: Array) -> None:
        _, self._of_row, self.sizes = np.unique(codes, return_inverse=True, return_counts=True)
        self._order = np.argsort(self._of_row, kind="stable")
        self._firsts = np.cumsum(self.sizes) - self.sizes

    def sums(self, values: Array, add: np.ufunc = np.add) -> Array:
        if len(self.sizes) > 1:
            values = np.take(values, self._order, axis=-1)
        return np.asarray(add.reduceat(values, self._firsts, axis=-1))

    def value(self, values: Array) -> Array:
        """The greatest that is not missing."""
        return self.sums(values, np.fmax)

    def by_row(self, values: Array) -> Array:
        return np.take(values, self._of_row, axis=-1)


class _Held:
    """A site's recorded values, and the latest that it has `drawn` for each column's gaps."""

    def __init__(self, chains: Chains, rows: Rows) -> None:
        self._count = chains.count
        self.recorded = {node: rows.values(node) for node in chains.columns}
        self.recorded |= {node: hazard.at_site(rows) for node, hazard in chains.hazards.items()}
        self.gaps = {node: np.flatnonzero(np.isnan(self.recorded[node])) for node in chains.starts}
        self.drawn = {
            node: np.full((chains.count, len(self.gaps[node])), start)
            for node, start in chains.starts.items()
        }
        self.clusters = Groups(rows.identifiers(chains.clusters)) if chains.clusters else None
        self.random = draws_for(rows, [*chains.starts], "imputation")

    def designs(self, target: Target, at: Array) -> Iterator[tuple[slice, Array]]:
        """For a few imputations at a time, the design at some rows. Its array is used again."""
        recorded, parts = {n: values[at] for n, values in self.recorded.items()}, (*self.recorded,)
        step = min(max(_BLOCK // max(target.size * len(at), 1), 1), self._count)
        z = np.empty((step, len(target.predictors), len(at)))
        changing = []
        for place, node in enumerate(target.predictors):
            values = worked_out(node, parts, recorded.__getitem__, len(at))
            z[:, place] = values
            if len(gaps := np.flatnonzero(np.isnan(values))):
                changing.append((place, gaps, self._filler(node, at[gaps])))
        for first in range(0, self._count, step):
            block = slice(first, min(first + step, self._count))
            design = z[: block.stop - first]
            for place, gaps, filler in changing:
                design[:, place, gaps] = filler(block)
            yield block, self._with_clusters(target, design)

    def _with_clusters(self, target: Target, z: Array) -> Array:
        if self.clusters is None or not (target.per_cluster or target.with_means):
            return z
        means = self.clusters.sums(z) / self.clusters.sizes
        if target.per_cluster:
            return means
        return np.concatenate([z, self.clusters.by_row(means[:, 1:])], axis=1)

    def _filler(self, node: Node, at: Array) -> Callable[[slice], Array]:
        """Works out a predictor, for some imputations, in rows in which it needs imputed values."""

        @functools.cache
        def find(column: Node) -> tuple[Array, Array, Array]:
            recorded = self.recorded[column][at]
            lacking = np.flatnonzero(np.isnan(recorded))
            return recorded, lacking, np.searchsorted(self.gaps.get(column, []), at[lacking])

        def values(block: slice) -> Array:
            count = block.stop - block.start

            def read(column: Node) -> Array:
                recorded, lacking, places = find(column)
                tiled = np.tile(recorded, (count, 1))
                if len(lacking):
                    tiled[:, lacking] = self.drawn[column][block, places]
                return tiled.reshape(-1)

            found = worked_out(node, (*self.recorded,), read, count * len(at))
            # A term that some draw leaves undefined stands at its mean.
            return np.where(np.isnan(found), 0.0, found).reshape(count, -1)

        return values


@attrs.frozen(eq=False)
class _Intercepts:
    """Each group's likeliest, and their covariance, by imputation, group, and two equations."""

    values: Array
    covariance: Array


class _Training:
    """A target's responses in the rows `at`, or in their clusters. Some are not `recorded`."""

    def __init__(self, held: _Held, rows: Rows, target: Target) -> None:
        values = np.where(rows.meet(target.training), held.recorded[target.node], np.nan)
        self.is_plain = not (target.groups or target.per_cluster)
        self.at = np.flatnonzero(~np.isnan(values)) if self.is_plain else np.arange(len(rows))
        clusters = held.clusters if target.per_cluster else None
        self.values = clusters.value(values) if clusters else values[self.at]
        self.scale, self.recorded = target.scale, ~np.isnan(self.values)
        self._responses = np.nan_to_num(self.scale.responses(self.values))
        self.groups = held.clusters if target.groups == CLUSTERS else None
        if target.groups == SITES:
            self.groups = Groups(np.zeros(len(self.values)))

    def residuals(self, expected: Array) -> Array:
        return np.asarray((self._responses - expected) * self.recorded)

    def weights(self, expected: Array) -> Iterator[tuple[int, int, Array]]:
        """Each row's, in the Hessian's block for each pair of equations."""
        for pair in itertools.combinations_with_replacement(range(self.scale.equations), 2):
            yield *pair, self.scale.curvature(expected, *pair) * self.recorded

    def intercepts(self, groups: Groups, predictor: Array, variances: Array) -> _Intercepts:
        found = np.zeros((*predictor.shape[:2], len(groups.sizes)))
        information = np.zeros((len(found), len(groups.sizes), len(variances), len(variances)))
        for _ in range(_INTERCEPT_STEPS):
            expected = self.scale.expected(predictor + groups.by_row(found))
            for one, other, weights in self.weights(expected):
                information[..., one, other] = information[..., other, one] = groups.sums(weights)
            precision = information + np.diag(1 / variances)
            covariance = 1 / precision if len(variances) == 1 else np.linalg.inv(precision)
            pull = groups.sums(self.residuals(expected)) - found / variances[:, None]
            move = np.einsum("mgef,mfg->meg", covariance, pull)
            if isinstance(self.scale, Numbers):
                return _Intercepts(move, covariance)
            found += np.clip(move, -1, 1)
            if np.abs(move).max(initial=0) < 1e-2:
                break
        return _Intercepts(found, covariance)


@attrs.frozen(eq=False)
class Sums:
    """By imputation. `squares` are the residuals', with the random intercepts' penalty.

    `scatter` has three sums over the clusters, from which their intercepts' variances follow.
    """

    hessians: Array
    gradients: Array
    squares: Array
    scatter: Array


@attrs.frozen(eq=False)
class ImputationSums(Query[Sums]):
    """`variances` are those of each equation's random intercepts, over that of its residuals."""

    reveals = (
        "for each column that is imputed, sums of products of all the model's columns over the "
        "patients who have it, in each imputation and cycle"
    )

    chains: Chains
    target: Target
    coefficients: Array
    variances: Array

    def at_site(self, rows: Rows) -> Sequence[Array]:
        held = self.chains.at_site(rows)
        training = _Training(held, rows, self.target)
        designs = held.designs(self.target, training.at)
        parts = [self._sums(training, z, self.coefficients[block]) for block, z in designs]
        return [*map(np.concatenate, zip(*parts, strict=True))]

    def _sums(self, training: _Training, z: Array, coefficients: Array) -> Sequence[Array]:
        (count, equations, width), size = coefficients.shape, coefficients[0].size
        predictor, groups, variances = coefficients @ z, training.groups, self.variances
        squares, scatter = np.zeros(count), np.zeros((count, 3, equations))
        if groups:
            intercepts = training.intercepts(groups, predictor, variances)
            predictor += groups.by_row(intercepts.values)
            squares = np.sum(intercepts.values**2 / variances[:, None], axis=(1, 2))
            edges = np.zeros((count, len(groups.sizes), equations, equations, width))
        if self.target.groups == CLUSTERS:
            spread = (1 - np.einsum("mgee->mge", intercepts.covariance) / variances) / variances
            pulls = intercepts.values.swapaxes(1, 2) / variances
            scatter = np.stack([pulls**2, spread, spread**2], axis=1).sum(axis=2)
        expected = training.scale.expected(predictor)
        blocks = np.zeros((count, equations, width, equations, width))
        for one, other, weights in training.weights(expected):
            is_unweighted = training.is_plain and isinstance(training.scale, Numbers)
            weighted = z if is_unweighted else z * weights[:, None]
            blocks[:, one, :, other] = weighted @ z.swapaxes(1, 2)
            if groups:
                edges[:, :, one, other] = edges[:, :, other, one] = groups.sums(weighted).swapaxes(
                    1, 2
                )
        hessians = blocks.reshape(count, size, size)
        if groups:  # What the intercepts take up is taken out of the rest.
            edges = edges.reshape(*edges.shape[:3], size)
            flat = (count, len(groups.sizes) * equations, size)
            shares = np.einsum("mgef,mgfp->mgep", intercepts.covariance, edges).reshape(flat)
            hessians -= edges.reshape(flat).swapaxes(1, 2) @ shares
        residuals = training.residuals(expected)
        gradients = (residuals @ z.swapaxes(1, 2)).reshape(count, size)
        squares += np.sum(residuals**2, axis=(1, 2))
        return [hessians[:, *np.triu_indices(size)], gradients, squares, scatter]

    def decode(self, totals: Sequence[Array]) -> Sums:
        count, size = totals[1].shape
        hessians, (upper, lower) = np.zeros((count, size, size)), np.triu_indices(size)
        hessians[:, upper, lower] = hessians[:, lower, upper] = totals[0]
        return Sums(hessians, *totals[1:])


@attrs.frozen(eq=False)
class Redraw(Query[None]):
    """Has each site fill a column's gaps afresh, by coefficients `drawn` about those `fitted`.

    `spreads` are each imputation's residual SD.
    """

    reveals = ImputationSums.reveals

    chains: Chains
    target: Target
    fitted: Array
    drawn: Array
    variances: Array
    spreads: Array

    def at_site(self, rows: Rows) -> Sequence[Array]:
        held, target, scale = self.chains.at_site(rows), self.target, self.target.scale
        if not len(gaps := held.gaps[target.node]):
            return []
        training, filled = _Training(held, rows, target), held.drawn[target.node]
        has_donors = training.recorded.sum() >= LEAST_DONORS
        if isinstance(scale, Numbers) and scale.borrows_residuals and has_donors:
            donors, recorded = training.at[training.recorded], training.values[training.recorded]
            for block, z in held.designs(target, np.append(gaps, donors)):
                predictor = self.drawn[block] @ z[..., : len(gaps)]
                fitted = self.fitted[block] @ z[..., len(gaps) :]
                filled[block] = scale.draw_nearby(predictor, fitted, recorded, held.random)
            return []
        for block, z in held.designs(target, gaps if training.is_plain else training.at):
            values = self._draw(training, block, z, held.random)
            if held.clusters and target.per_cluster:
                known = held.clusters.value(held.recorded[target.node])
                values = held.clusters.by_row(np.where(np.isnan(known), values, known))
            filled[block] = values if training.is_plain else values[:, gaps]
        return []

    def _draw(
        self, training: _Training, block: slice, z: Array, random: np.random.Generator
    ) -> Array:
        predictor, spread = self.drawn[block] @ z, self.spreads[block, None, None]
        # A site that lacks the column altogether is taken to be an average one.
        if (groups := training.groups) and (training.recorded.any() or self.target.groups != SITES):
            intercepts = training.intercepts(groups, predictor, self.variances)
            noise = random.standard_normal(intercepts.values.shape)
            noise = np.einsum("mgef,mfg->meg", np.linalg.cholesky(intercepts.covariance), noise)
            predictor += groups.by_row(intercepts.values + spread * noise)
        return training.scale.draw(predictor, spread, random)

    def decode(self, totals: Sequence[Array]) -> None:
        return None


@attrs.frozen
class Completed:
    """One imputation's values."""

    chains: Chains
    index: int

    def at_site(self, rows: Rows) -> dict[Node, Array]:
        held = self.chains.at_site(rows)
        columns = {node: held.recorded[node] for node in self.chains.columns}
        for node, gaps in held.gaps.items():
            columns[node] = columns[node].copy()
            columns[node][gaps] = held.drawn[node][self.index]
        return columns
