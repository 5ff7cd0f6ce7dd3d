"""Random numbers that every site draws alike, to the last bit."""

from __future__ import annotations

import math
from collections.abc import Sequence

import attrs
import numpy as np

from fedcomp.analytics.queries import algebra
from fedcomp.analytics.queries.rows import Rows
from fedcomp.analytics.queries.steps import Query
from fedcomp.core.structural import digest_of
from fedcomp.core.values import Array
from fedcomp.expressions.nodes import Node, to_text
from fedcomp.expressions.sources import sources_of


def draws_for(rows: Rows, columns: Sequence[Node], purpose: str) -> np.random.Generator:
    """Local files have no secret, so it is their values that give each data set its own draws.

    They are taken as the files hold them, so that a reworded term brings no fresh ones.
    """
    sources = sorted({source for column in columns for source in sources_of(column)}, key=to_text)
    values = (np.nan_to_num(rows.values(source)) for source in sources)
    return rows.draws(purpose, *(digest_of(each).hex() for each in values))


class SharedDraws:
    """NumPy keeps a generator's raw bits the same in every version, but not its distributions."""

    def __init__(self, seed: Sequence[int]) -> None:
        self._bits = np.random.PCG64(seed)

    def _uniform(self, count: int) -> Array:
        return np.asarray(((self._bits.random_raw(count) >> np.uint64(12)) + 0.5) / 2.0**52)

    def normal(self, count: int) -> Array:
        """By Marsaglia's polar method."""
        found = np.zeros(0)
        while len(found) < count:
            x, y = 2 * self._uniform(2 * count + 8).reshape(2, -1) - 1
            squares = x * x + y * y
            x, y, squares = (each[squares < 1] for each in (x, y, squares))
            scale = np.sqrt(-2 * algebra.log(squares) / squares)
            found = np.concatenate([found, x * scale, y * scale])
        return found[:count]

    def chi_squared(self, count: int, dof: int) -> Array:
        """By Marsaglia and Tsang's method (2000), which needs two degrees of freedom or more."""
        found, shape = np.zeros(0), dof / 2 - 1 / 3
        while len(found) < count:
            z = self.normal(count + 4)
            base = 1 + z / math.sqrt(9 * shape)
            z, cube = z[base > 0], (base * base * base)[base > 0]
            log_chance = z * z / 2 + shape * (1 - cube + algebra.log(cube))
            is_kept = algebra.log(self._uniform(len(z))) < log_chance
            found = np.append(found, 2 * shape * cube[is_kept])
        return found[:count]


@attrs.frozen(eq=False)
class Seed(Query[SharedDraws]):
    reveals = "a random seed"

    columns: Sequence[Node]

    def at_site(self, rows: Rows) -> Sequence[Array]:
        return [draws_for(rows, self.columns, "seed").integers(2**40, size=4)]

    def decode(self, totals: Sequence[Array]) -> SharedDraws:
        return SharedDraws(totals[0].tolist())
