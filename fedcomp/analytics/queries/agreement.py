"""A site's part in comparing the sites: it counts its values, then judges itself by the totals.

The totals less its own counts are the other sites' counts. Only its verdict goes into a sum, and
its figures go to its own log.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import attrs
import numpy as np

from fedcomp.analytics.queries import words
from fedcomp.analytics.queries.rows import Rows
from fedcomp.analytics.queries.sorting import present
from fedcomp.analytics.queries.steps import Query
from fedcomp.analytics.study.variables import Variable
from fedcomp.core.sources import Notice
from fedcomp.core.values import Array
from fedcomp.tables.identifiers import is_key_header
from fedcomp.tables.spelling import tidy

# A column's counts are these tallies, and then its bins.
HAS_COLUMN, ROWS, MISSING, SPELLING, FRACTIONAL = range(TALLIES := 5)
BINS = 769
# A site's verdict has a flag for each way to stand out, and each strength.
KINDS = ("values", "codes", "missing", "name")
STRENGTHS = 5
READING = "reading"

# A kind of KINDS, a strength from 1 to STRENGTHS, and the site's figures.
_Finding: TypeAlias = tuple[str, int, str]

# Each power of two from 2**-16 to 2**32 is cut in eight, so each whole number to 15 has a bin.
_ZERO, _LOWEST = BINS // 2, -16
_EIGHTHS = np.clip(np.arange(2**14) - (8 * (1023 + _LOWEST) - 1), 1, _ZERO)
_BIN_OF_LEADING_BITS = _ZERO + np.append(_EIGHTHS, -_EIGHTHS)
# One odd site makes the others look a little odd too, so gaps are graded and the widest reported.
_GAPS, _MISSING_GAPS = (0.5, 0.65, 0.8, 0.95), (0.3, 0.45, 0.6, 0.75, 0.9)
# The chance below which a difference is not put down to how the patients fell.
_LOG_CHANCE = math.log(1e-4)
_MAX_CODES = 12


@attrs.frozen(eq=False)
class Distribution(Query[Array]):
    """The sum is shorter if it is told the `most` values that all the sites have together."""

    reveals = "the pooled distribution of each column, by itself, to compare the sites"

    variable: Variable
    with_bins: bool
    most: int | None = None

    @property
    def _bins(self) -> int:
        levels = self.variable.levels
        return 0 if not self.with_bins else len(levels) + 1 if levels else BINS

    def at_site(self, rows: Rows) -> Sequence[Array]:
        counts = self.counts_at(rows)
        return [counts[:TALLIES], words.from_counts(counts[TALLIES:], self.most)]

    def counts_at(self, rows: Rows) -> Array:
        return rows.cached((self.variable, self.with_bins), lambda: self._counts(rows))

    def _counts(self, rows: Rows) -> Array:
        variable, reader = self.variable, rows.table.reader
        counts = np.zeros(TALLIES + self._bins, np.int64)
        if len(rows) < rows.table.min_rows or reader.is_absent(variable.name):
            return counts
        values = present(rows.values(variable.node))
        counts[HAS_COLUMN], counts[ROWS], counts[MISSING] = 1, len(rows), len(rows) - len(values)
        counts[SPELLING] = zlib.crc32(_spelling(rows, variable.name).encode()) % 251
        if self.with_bins and len(values) >= rows.table.min_rows:
            # Most columns that have a fraction show one at once.
            counts[FRACTIONAL] = any(
                (part != np.rint(part)).any() for part in np.split(values, [99])
            )
            if variable.levels:
                counts[TALLIES:] = np.bincount(values.astype(np.intp), minlength=self._bins)
            else:
                counts[TALLIES:] = _histogram(values)
        return counts

    def decode(self, totals: Sequence[Array]) -> Array:
        return np.append(totals[0], words.to_counts(totals[1], self.most, self._bins))


@attrs.frozen(eq=False)
class Verdict(Query[dict[str, int]]):
    """For each way to stand out, the number of sites that do so the most."""

    reveals = "how many sites stand out from the others in each column"

    distribution: Distribution
    pooled: Array

    def at_site(self, rows: Rows) -> Sequence[Array]:
        flags, ours = np.zeros((len(KINDS), STRENGTHS), np.int64), self.distribution.counts_at(rows)
        name = self.distribution.variable.name
        for kind, strength, figures in self._findings(rows, ours, self.pooled - ours):
            flags[KINDS.index(kind), strength - 1] = 1
            text = f"{rows.table.reader.table.origin}, column {name!r}: {figures}"
            rows.table.doubts.append(Notice(text, name, True, kind, strength))
        return [flags]

    def decode(self, totals: Sequence[Array]) -> dict[str, int]:
        by_kind = zip(KINDS, totals[0], strict=True)
        return {kind: int(counts[counts > 0][-1]) for kind, counts in by_kind if counts.any()}

    def _findings(self, rows: Rows, ours: Array, theirs: Array) -> Iterator[_Finding]:
        if not (ours[HAS_COLUMN] and theirs[HAS_COLUMN]):
            return
        variable = self.distribution.variable
        spelling = _spelling(rows, variable.name)
        is_odd = ours[SPELLING] * theirs[HAS_COLUMN] != theirs[SPELLING]
        if spelling != tidy(variable.name) and is_odd:
            yield "name", 1, f"it is spelled {spelling!r} here, and otherwise at other sites."
        yield from _missing(ours[MISSING], ours[ROWS], theirs[MISSING], theirs[ROWS])
        here, there = ours[TALLIES:], theirs[TALLIES:]
        if not (here.any() and there.any()) or is_key_header(spelling):
            return
        used = np.flatnonzero(here + there)
        if variable.levels:
            names = [*variable.levels, "(other)"]
            yield from _codes(here[used], there[used], [names[index] for index in used])
            return
        is_whole = not (ours[FRACTIONAL] or theirs[FRACTIONAL])
        if is_whole and len(used) <= _MAX_CODES and min(abs(_value_of(i)) for i in used) <= 2:
            names = [f"{_value_of(i):g}{' or so' if abs(_value_of(i)) > 15 else ''}" for i in used]
            yield from _codes(here[used], there[used], names)
        else:
            yield from _values(here, there)


class Doubts(Query[int]):
    reveals = "at how many sites it was in doubt how to read the table"

    def at_site(self, rows: Rows) -> Sequence[Array]:
        return [np.array(int(any(notice.is_warning for notice in rows.table.reader.notices)))]

    def decode(self, totals: Sequence[Array]) -> int:
        return int(totals[0])


def whole_values(pooled: Array) -> tuple[bool, tuple[float, ...] | None]:
    """From a Distribution: whether all its values are whole, and which, if all are small."""
    values = tuple(_value_of(index) for index in np.flatnonzero(pooled[TALLIES:]).tolist())
    is_whole = bool(values) and not pooled[FRACTIONAL]
    return is_whole, values if is_whole and max(map(abs, values)) < 16 else None


def _spelling(rows: Rows, name: str) -> str:
    reader = rows.table.reader
    return tidy(name) if reader.schema.rule(name).source is not None else reader.column(name).name


def _histogram(values: Array) -> Array:
    # A float's sign, exponent and first three binary places, which need no logarithm.
    bins = _BIN_OF_LEADING_BITS.take(values.astype(np.float64, copy=False).view(np.int64) >> 49)
    bins[values == 0] = _ZERO
    return np.bincount(bins, minlength=BINS)


def _value_of(index: int) -> float:
    """The end of a bin that is nearer to 0."""
    power, eighths = divmod(abs(index - _ZERO) - 1, 8)
    return float(np.sign(index - _ZERO) * math.ldexp(1 + eighths / 8, int(power) + _LOWEST))


def _log_chance(count: int, rows: int, other_rows: int) -> float:
    """That all `count` rows with some value fall among `rows`, if rows were dealt at random."""

    def log_ways(total: int) -> float:
        return math.lgamma(total + 1) - math.lgamma(total - count + 1)

    return log_ways(rows) - log_ways(rows + other_rows)


def _grade(gap: float, grades: tuple[float, ...]) -> int:
    return sum(bool(gap >= grade) for grade in grades)


def _chi_squared(here: Array, there: Array) -> float:
    table = np.array([here, there], np.float64)[:, here + there > 0]
    expected = np.outer(table.sum(axis=1), table.sum(axis=0)) / table.sum()
    return float(np.sum((table - expected) ** 2 / expected))


def _missing(missing: int, rows: int, other_missing: int, other_rows: int) -> Iterator[_Finding]:
    share, other = missing / rows, other_missing / max(other_rows, 1)
    strength = _grade(abs(share - other), _MISSING_GAPS) if other_rows >= other_missing else 0
    here, there = np.array([[missing, rows - missing], [other_missing, other_rows - other_missing]])
    if strength and other_rows and _chi_squared(here, there) > 18:
        yield (
            "missing",
            strength,
            f"{share:.0%} is missing here, and {other:.0%} at the other sites.",
        )


def _is_far(gap: float, rows: int, other_rows: int) -> bool:
    """The Kolmogorov–Smirnov test, by its large-sample bound."""
    return math.log(2) - 2 * gap**2 / (1 / rows + 1 / other_rows) < _LOG_CHANCE


def _values(here: Array, there: Array) -> Iterator[_Finding]:
    rows, other_rows = int(here.sum()), int(there.sum())
    below, other_below = np.cumsum(here) / rows, np.cumsum(there) / other_rows
    gap = float(np.max(np.abs(below - other_below)))
    middle, other_middle = (int(np.argmax(shares >= 0.5)) for shares in (below, other_below))
    # A few rows are enough where the two sets of values have a wide stretch between them.
    ours, theirs = np.flatnonzero(here), np.flatnonzero(there)
    stretch = max(ours[0] - theirs[-1], theirs[0] - ours[-1])
    is_apart = stretch > max(4, np.ptp(theirs)) and min(rows, other_rows) > 2 and _ZERO not in ours
    if (strength := _grade(gap, _GAPS)) and (is_apart or _is_far(gap, rows, other_rows)):
        medians = [float(f"{_value_of(index) * 1.04:.2g}") for index in (middle, other_middle)]
        text = f"the median is about {medians[0]:g} here, and {medians[1]:g} at the other sites."
        yield (
            "values",
            strength,
            f"{text} If the unit differs, give the site a `scale` in a schema.",
        )
        return
    pooled = here + there
    for index in ours[there[ours] == 0].tolist():
        is_alone = np.count_nonzero(pooled[max(index - 4, 0) : index + 5]) == 1
        if is_alone and _log_chance(here[index], rows, other_rows) < 1.5 * _LOG_CHANCE:
            text = (
                f"{here[index]:,} values are about {_value_of(index):g}, which no other site has."
            )
            yield "codes", STRENGTHS, f"{text} If that is a code, list it under `missing`."
            return


def _codes(here: Array, there: Array, names: list[str]) -> Iterator[_Finding]:
    rows, other_rows = int(here.sum()), int(there.sum())
    if np.count_nonzero(here) == 1 and not there[here > 0].any():
        return  # It names the site, as a column of hospitals does.
    only_here, only_there = here[there == 0].max(initial=0), there[here == 0].max(initial=0)
    gained = _log_chance(only_here, rows, other_rows)
    lost = _log_chance(only_there, other_rows, rows)
    gap = float(np.abs(here / rows - there / other_rows).sum() / 2)
    strength = _grade(gap, _GAPS) if _chi_squared(here, there) > 16 + 3 * len(names) else 0
    has_new_code = only_here > 0 and (gained < _LOG_CHANCE or gained + lost < 1.1 * _LOG_CHANCE)
    if has_new_code or _is_shifted(here, there) or _is_shifted(there, here):
        strength = STRENGTHS
    elif lost < 1.5 * _LOG_CHANCE and only_there > other_rows / 5:
        strength = max(strength, 1)
    if strength:
        ours, theirs = (
            ", ".join(
                f"{name} ({n / counts.sum():.0%})"
                for name, n in zip(names, counts, strict=True)
                if n
            )
            for counts in (here, there)
        )
        text = f"this site has {ours}; the other sites have {theirs}."
        yield (
            "codes",
            strength,
            f"{text} If the codes differ, give the site's `levels` in a schema.",
        )


def _is_shifted(high: Array, low: Array) -> bool:
    """Whether the counts agree once moved by one code, which shows even if the ends are rare."""
    if high[0] or low[-1] or len(high) < 3:
        return False
    unmoved = _chi_squared(high, low)
    return unmoved > 16 + 3 * len(high) and _chi_squared(high[1:], low[:-1]) < unmoved / 3
