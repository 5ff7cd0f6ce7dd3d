"""A model's random effects, and the algebra by which a site integrates them out.

A group's effects are `factor @ u`, where u is standard normal, as in Bates et al. (2015), "Fitting
linear mixed-effects models using lme4". The inner groups have effects of their own, and all of a
site's rows may share outer ones.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import attrs
import numpy as np

from fedcomp.analytics.methods.regress.grouped import Grouping
from fedcomp.analytics.queries import algebra
from fedcomp.analytics.queries.basis import Basis
from fedcomp.analytics.queries.rows import Rows
from fedcomp.core.values import Array

# So many rows, with a column for each point of the quadrature, stay in the processor's cache.
_BLOCK = 4096
_NUDGE = 1e-6
# An effect goes before another if it varies so many times as much.
_PIVOT = 1.5


@attrs.frozen(eq=False)
class Level:
    """`basis` has the intercept and the standardised slopes.

    `scale` is about the error with which one group's rows tell its effect.
    """

    grouping: Grouping
    basis: Basis
    scale: float


class Block:
    """Whole groups. `places` finds their rows among the site's, and `z` is the effects' design."""

    def __init__(self, places: Array, sizes: Array, z: Array) -> None:
        self.places, self.sizes, self.z = places, sizes, z[places]
        self._ends = np.append(0, np.cumsum(sizes)).astype(np.int32)
        self._columns = np.arange(len(places), dtype=np.int32)
        self._members = self._matrix(np.ones(len(places)))

    def _matrix(self, weights: Array) -> Array:
        from scipy import sparse

        shape = len(self.sizes), len(weights)
        matrix: Array = sparse.csr_array((weights, self._columns, self._ends), shape)
        return matrix

    def sums(self, values: Array, weights: Array | None = None) -> Array:
        """Over each group's rows."""
        return np.asarray((self._members if weights is None else self._matrix(weights)) @ values)

    def products(self, values: Array) -> Array:
        """For each group, the sums of each column of `z` times each of `values`."""
        others = (self.sums(values * column[:, None]) for column in self.z.T[1:])
        return np.stack([self.sums(values), *others], axis=1)

    def by_row(self, of_groups: Array) -> Array:
        return np.repeat(of_groups, self.sizes, axis=0)

    def predicted(self, effects: Array) -> Array:
        return np.asarray(np.einsum("ij,ij->i", self.z, self.by_row(effects)))


@attrs.frozen(eq=False)
class RandomDesign:
    """`levels` has the inner one, and then perhaps the sites'.

    The parameters fill a triangle of each level's factor, with the effects in their `order`. An
    entry is `scale * sinh(parameter)`, so a parameter is like the logarithm of a large SD, and yet
    passes smoothly through zero.
    """

    levels: tuple[Level, ...]
    order: Sequence[int] = attrs.field()

    @order.default
    def _as_given(self) -> Sequence[int]:
        return [*range(sum(level.basis.rank for level in self.levels))]

    @functools.cached_property
    def spans(self) -> list[slice]:
        """Each level's place among the effects."""
        ends = itertools.accumulate((level.basis.rank for level in self.levels), initial=0)
        return [slice(*pair) for pair in itertools.pairwise(ends)]

    @functools.cached_property
    def entries(self) -> tuple[Array, Array]:
        """Each parameter's row and column in the factor."""
        pairs = [
            (self.order[row], self.order[column])
            for span in self.spans
            for row in range(span.start, span.stop)
            for column in range(span.start, row + 1)
        ]
        rows, columns = np.array(pairs).T
        return rows, columns

    @functools.cached_property
    def scales(self) -> Array:
        of_effects = [level.scale for level in self.levels for _ in range(level.basis.rank)]
        return np.asarray(np.array(of_effects)[self.entries[0]])

    @property
    def start(self) -> Array:
        """An SD that is too large comes down in fewer steps than a small one rises."""
        sds = np.maximum(self.scales, 0.5)
        return self._parameters(np.where(self.entries[0] == self.entries[1], sds, 0.0))

    def _parameters(self, entries: Array) -> Array:
        ratios = np.abs(entries) / self.scales
        return np.asarray(np.sign(entries) * algebra.log(ratios + np.sqrt(ratios * ratios + 1)))

    def pivoted(self, at: Array) -> tuple[RandomDesign, Array]:
        """The same model, with the effects that vary most first. `at` may begin with coefficients.

        After an effect that hardly varies, the others lie in a curved valley and settle slowly.
        """
        fixed = len(at) - len(self.scales)
        rest, order = self.factor(at[fixed:]), [*self.order]
        factor = np.zeros_like(rest)
        for span in self.spans:
            for place in range(span.start, span.stop):
                sds = algebra.lengths(rest)
                largest = max(order[place : span.stop], key=sds.__getitem__)
                if sds[largest] > _PIVOT * sds[order[place]]:
                    order.insert(place, order.pop(order.index(largest)))
                direction = rest[order[place]] / (sds[order[place]] or 1.0)
                factor[:, order[place]] = shares = algebra.product(rest, direction)
                rest = rest - np.multiply.outer(shares, direction)
        if order == self.order:
            return self, at
        design = RandomDesign(self.levels, order)
        return design, np.append(at[:fixed], design._parameters(factor[design.entries]))

    def factor(self, at: Array) -> Array:
        factor, rising = np.zeros((self.spans[-1].stop,) * 2), algebra.exp(at)
        factor[self.entries] = self.scales * (rising - 1 / rising) / 2
        return factor

    def rates(self, at: Array) -> Array:
        """How fast each parameter changes its entry of the factor."""
        return np.asarray(self.scales * np.cosh(at))

    def blocks(self, rows: Rows, *, whole: bool = False) -> list[Block]:
        """Blocks share no effect, so their likelihoods add up."""
        size = math.inf if whole or len(self.levels) > 1 else _BLOCK

        def split() -> list[Block]:
            group_of, sizes = self.levels[0].grouping.numbered(rows)
            z = np.hstack([level.basis.at_site(rows) for level in self.levels])
            order, starts = np.argsort(group_of, kind="stable"), np.append(0, np.cumsum(sizes))
            firsts = np.unique(starts[:-1] // size, return_index=True)[1]
            return [
                Block(order[starts[first] : starts[last]], sizes[first:last], z)
                for first, last in itertools.pairwise([*firsts, len(sizes)])
            ]

        return rows.cached((self.levels, size), split)


def transposed(matrices: Array) -> Array:
    return matrices.swapaxes(-1, -2)


class Precision:
    """That of a block's u, given its rows. `information` is the rows' own, in each group.

    Each group holds a copy of the outer effects, and an equal `share` of their prior.
    """

    def __init__(self, design: RandomDesign, factor: Array, information: Array) -> None:
        inner, (groups, width, _) = design.spans[0].stop, information.shape
        self.share = np.where(np.arange(width) < inner, 1, 1 / groups)
        whole = factor.T @ information @ factor + np.diag(self.share)
        self._corner, self._inverse = whole[:, :inner, :inner], np.zeros_like(whole)
        inverse = np.linalg.inv if inner > 1 else np.reciprocal
        self._inverse[:, :inner, :inner] = inverse(self._corner)
        # How all of a group's effects follow a change in the outer ones.
        self._follow = np.eye(width)[:, inner:] - self._inverse @ whole[:, :, inner:]
        self._outer = np.linalg.inv((transposed(self._follow) @ whole @ self._follow).sum(axis=0))

    def solve(self, right: Array) -> Array:
        """Takes each group's part of some columns on the right side."""
        outer = self._outer @ (transposed(self._follow) @ right).sum(axis=0)
        return np.asarray(self._inverse @ right + self._follow @ outer)

    def covariances(self) -> Array:
        return np.asarray(self._inverse + self._follow @ self._outer @ transposed(self._follow))

    def half_log_determinant(self) -> float:
        inner, outer = (np.linalg.slogdet(each)[1].sum() for each in (self._corner, self._outer))
        return float(inner - outer) / 2


def differences(gradient: Callable[[Array], Array], at: Array, here: Array) -> Array:
    """Second derivatives, along the first two axes, from a gradient that is exact."""
    found = np.array([gradient(at + nudge) - here for nudge in _NUDGE * np.eye(len(at))])
    return np.asarray((found + found.swapaxes(0, 1)) / (2 * _NUDGE))
