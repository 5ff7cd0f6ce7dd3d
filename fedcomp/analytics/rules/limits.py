"""A study's limits, and how a method shapes its sums and figures to keep within them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import attrs
import numpy as np

from fedcomp.analytics.notices import WithheldError
from fedcomp.analytics.queries.counts import Count
from fedcomp.core.formatting import counted
from fedcomp.core.values import Array
from fedcomp.expressions.nodes import Node
from fedcomp.expressions.sources import is_composite

MIN_CELL, MIN_CLIENTS = 5, 3
MOST_LEVERAGE = 0.99
_PATIENTS_A_PARAMETER = 3
_COMPOSITE_DIGITS = 3
# In a small group, any value is shared by all but a few.
_ROWS_AN_EXCEPTION = 5


@attrs.frozen
class Limits:
    """A set of 1 to `min_cell` - 1 patients is thin. A `min_cell` of 1 turns the rules off."""

    min_cell: int = MIN_CELL
    min_clients: int = MIN_CLIENTS

    @property
    def are_off(self) -> bool:
        return self.min_cell == 1

    @property
    def bin_size(self) -> int:
        """The patients between two cut points of a distribution that could identify them."""
        return 2 * self.min_cell

    @property
    def few(self) -> str:
        return f"fewer than {counted(self.min_cell, 'patient')}"

    def is_thin(self, size: Count | int) -> bool:
        return 0 < (size.patients if isinstance(size, Count) else size) < self.min_cell

    def is_enough(self, size: Count | int) -> bool:
        return size > 0 and not self.is_thin(size)

    def is_nearly_constant(self, exceptions: Count, size: Count) -> bool:
        return self.is_thin(exceptions) and exceptions * _ROWS_AN_EXCEPTION <= size

    def outer_share(self, size: Count) -> float:
        """The least share of the patients beyond a quantile, which is else the extreme one's."""
        return min((self.min_cell - 1) / max(size.patients - 1, 1), 0.25)

    def has_quartiles(self, size: Count) -> bool:
        return size.patients >= 2 * self.min_cell

    def digits_of(self, node: Node) -> int | None:
        """The significant digits that a quantile keeps, if not all."""
        return _COMPOSITE_DIGITS if is_composite(node) and not self.are_off else None

    def summable(self, groups: Sequence[Count]) -> list[bool]:
        """Which groups can have sums of their own, beside the sum over them all."""
        is_open = [self.is_enough(group) for group in groups]
        for index in sorted(range(len(groups)), key=groups.__getitem__):
            closed = [group for group, shown in zip(groups, is_open, strict=True) if not shown]
            if self.is_thin(sum(group.patients for group in closed)):
                is_open[index] = False
        return is_open

    def join_thin(self, *rows: Sequence[int]) -> list[range]:
        """Joins neighbours, until what is joined is thin in none of the rows of counts."""
        joined, start = list[range](), 0

        def is_thin(span: range) -> bool:
            return any(self.is_thin(sum(row[span.start : span.stop])) for row in rows)

        for end in range(1, len(rows[0]) + 1):
            if not is_thin(range(start, end)):
                joined.append(range(start, end))
                start = end
        rest = range(start, len(rows[0]))
        while rest and joined and is_thin(rest):
            rest = range(joined.pop().start, rest.stop)
        return [*joined, rest] if rest else joined

    def curve_points(self, events: Array, at_risk: Array, asked: Array) -> Array:
        """Which of some times a curve may have, given the events so far and the patients left.

        No few events lie between two points, or after the last. The `asked` times come first.
        """
        chosen = [0, int(events[-1])]
        is_shown = np.zeros(len(events), np.bool_)
        for index in itertools.chain(np.flatnonzero(asked), np.flatnonzero(~asked)):
            gaps = (abs(int(events[index]) - other) for other in chosen)
            if not self.is_thin(int(at_risk[index])) and not any(map(self.is_thin, gaps)):
                is_shown[index] = True
                chosen.append(int(events[index]))
        return is_shown

    def least_patients(self, parameters: int) -> int:
        """For a regression."""
        return 1 if self.are_off else max(self.min_cell, parameters * _PATIENTS_A_PARAMETER)

    def require_size(self, parameters: int, size: Count) -> None:
        if size.patients < self.least_patients(parameters):
            raise WithheldError(
                f"The model has {counted(parameters, 'parameter')}, which is more than one for "
                f"every {_PATIENTS_A_PARAMETER} patients. Use fewer terms."
            )

    def require_outcomes(self, *sizes: Count | int) -> None:
        if any(map(self.is_thin, sizes)):
            raise WithheldError(
                f"One of the two outcomes has {self.few}, whom the model would describe."
            )
