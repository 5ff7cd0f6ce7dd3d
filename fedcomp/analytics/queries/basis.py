"""Finds a basis in which the pooled design is orthonormal, and the terms that are collinear.

In that basis sums lose no digits to a column's units, or to columns that are nearly collinear.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

import attrs
import numpy as np

from fedcomp.analytics.queries import algebra, words
from fedcomp.analytics.queries.moments import Profile
from fedcomp.analytics.queries.rows import Patients, Rows
from fedcomp.analytics.queries.steps import Query, Steps, ask
from fedcomp.core.errors import InvalidValueError
from fedcomp.core.values import Array
from fedcomp.expressions.nodes import Node
from fedcomp.expressions.sources import EVERYONE
from fedcomp.tables.view import check_cells

# So many rows at a time stay in the processor's cache.
_BLOCK = 4096
# A term is collinear if the earlier ones explain all but this share of its variance.
_COLLINEAR = 1e-10
# Unless one of those has under this share to itself: powers of a number run into each other
# gradually, and then the term is measured again, magnified by 1 / _RIDGE.
_SHAKY = 1e-4
_RIDGE = 1e-11
# Of a magnified term, less than the first is rounding, and less than the second gives no 6 digits.
_ROUNDING, _RESOLVED = 1e-12, 1e-8


def blocks_of(rows: int) -> list[slice]:
    return [slice(start, start + _BLOCK) for start in range(0, rows, _BLOCK)]


@attrs.frozen(eq=False)
class Basis:
    """Term 0 is the intercept. `collinear` maps each term that is left out to its causes.

    `whitening` takes coefficients in the basis to coefficients of the standardised terms.
    """

    nodes: tuple[Node, ...]
    means: Array
    standard: Array
    whitening: Array
    collinear: dict[int, list[int]] = attrs.field(factory=dict, eq=False)

    @classmethod
    def standardising(cls, nodes: Sequence[Node], profiles: Sequence[Profile]) -> Basis:
        means = np.nan_to_num([profile.mean for profile in profiles])
        standard = [1 / profile.std if profile.std > 0 else 0.0 for profile in profiles]
        return cls(tuple(nodes), means, np.array([1, *standard]), np.eye(len(nodes) + 1))

    def at_site(self, rows: Rows) -> Array:
        """The rows in this basis. A missing value stands at its column's mean."""
        check_cells(len(rows), len(self.standard))
        terms = np.empty((len(self.standard), len(rows)))
        is_plain = np.array_equal(self.whitening, np.eye(len(terms)))
        terms[0] = self.standard[0] if is_plain else 1
        for term, node, mean, scale in zip(
            terms[1:], self.nodes, self.means, self.standard[1:], strict=True
        ):
            np.subtract(rows.values(node), mean, out=term)
            term[np.isnan(term)] = 0
            if is_plain:
                term *= scale
        if not is_plain:
            matrix = self.matrix.T
            for block in blocks_of(len(rows)):
                terms[: self.rank, block] = matrix @ terms[:, block]
        return terms[: self.rank].T

    @property
    def rank(self) -> int:
        return int(self.whitening.shape[1])

    @property
    def matrix(self) -> Array:
        return np.asarray(self.standard[:, None] * self.whitening)

    @property
    def to_units(self) -> Array:
        """From coefficients in the basis to coefficients in the columns' own units."""
        matrix = self.matrix
        return np.vstack([matrix[0] - algebra.product(matrix[1:].T, self.means), matrix[1:]])

    def without_intercept(self) -> Basis:
        return attrs.evolve(self, whitening=self.whitening[:, 1:])


@attrs.frozen(eq=False)
class _Sweep:
    """`left` is the share of each term that the kept terms before it do not explain."""

    root: Array
    left: list[float]
    dropped: dict[int, list[int]]

    @property
    def kept(self) -> list[int]:
        return [term for term in range(len(self.left)) if term not in self.dropped]


def _sweep(gram: Array, least: float, without: Collection[int] = ()) -> _Sweep:
    rest, root = gram.copy(), np.eye(len(gram))
    left, dropped = [], {}
    for term in range(len(gram)):
        left.append(float(rest[term, term]) / algebra.dot(root[:, term], root[:, term]))
        if left[-1] > least and term not in without:
            algebra.eliminate(rest, root, term)
        else:
            dropped[term] = np.flatnonzero(np.abs(root[:term, term]) > 1e-5).tolist()
    return _Sweep(root, left, dropped)


@attrs.frozen(eq=False)
class Products(Query[Array]):
    reveals = "sums of products of columns"

    basis: Basis
    count: int
    group: Node = EVERYONE

    def at_site(self, rows: Rows) -> Sequence[Array]:
        z = self.basis.at_site(rows)
        if self.group != EVERYONE:
            z = z[rows.meet(self.group)]
        return [words.from_symmetric(z.T @ z / self.count)]

    def decode(self, totals: Sequence[Array]) -> Array:
        return words.to_symmetric(totals[0])


def rough_basis(among: Patients, plain: Basis, count: int, group: Node) -> Steps[Basis]:
    """Leaves out whatever the columns before it nearly determine."""
    sweep = _sweep((yield from ask(Products(among, plain, count, group))), _COLLINEAR)
    return attrs.evolve(plain, whitening=sweep.root[:, sweep.kept], collinear=sweep.dropped)


def find_basis(among: Patients, plain: Basis, count: int, names: Sequence[str]) -> Steps[Basis]:
    """`plain` standardises the columns, which `names` are for."""
    gram = yield from ask(Products(among, plain, count))
    first = _sweep(gram, _COLLINEAR)
    collinear = {
        term: causes
        for term, causes in first.dropped.items()
        if all(first.left[cause] > _SHAKY for cause in causes)
    }
    while len(collinear) < len(first.dropped):
        ridged = _sweep(gram + _RIDGE * plain.whitening, 0.0, collinear)
        rough = ridged.root.copy()
        rough[:, list(ridged.dropped)] = 0
        magnified = yield from ask(Products(among, attrs.evolve(plain, whitening=rough), count))
        second = _sweep(magnified, _RESOLVED)
        lost = [term for term in second.dropped if term not in collinear]
        if not lost:
            whitening = algebra.product(rough, second.root[:, second.kept])
            return attrs.evolve(plain, whitening=whitening, collinear=collinear)
        if second.left[lost[0]] > _ROUNDING or lost[0] not in first.dropped:
            raise InvalidValueError(
                f"The model is ill-conditioned: the terms before {names[lost[0] - 1]} so nearly "
                "determine it that no estimate would have six right digits. Centre a column "
                "before raising it to a power, or use rcs()."
            )
        collinear[lost[0]] = first.dropped[lost[0]]
    return attrs.evolve(plain, whitening=first.root[:, first.kept], collinear=first.dropped)
