"""Decides, one count at a time, whether a reader could then work out a thin one.

This is the auditing of sums (Chin and Özsoyoğlu, 1982). Each region is a vector, and a size
follows by adding and subtracting if its vector lies in the span of those that are published.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from fedcomp.analytics.rules.limits import Limits
from fedcomp.analytics.rules.regions import (
    EMPTY,
    Factor,
    Region,
    Space,
    TooManyAtomsError,
    lies_in,
    overlap,
    region_of,
    terms_of,
)
from fedcomp.core.values import Array
from fedcomp.expressions.nodes import Node

# Weights by term. They are taken modulo a prime, which keeps elimination exact and quick.
_Vector: TypeAlias = dict[int, int]
_PRIME = 2**61 - 1
# Two more places carry a vector's numbers of rows and patients through an elimination.
_ROWS, _PATIENTS = -1, -2
# How often the sets that follow from others are themselves subtracted.
_DEPTH = 3


class Size(NamedTuple):
    """`pointed` has the set's conditions that read several columns."""

    rows: int
    patients: int
    pointed: frozenset[Node] = frozenset()

    def less(self, other: Size) -> Size:
        return Size(self.rows - other.rows, self.patients - other.patients)

    @property
    def at_least(self) -> int:
        """A patient with several rows can be in both of two sets, and then only rows tell."""
        return self.patients if self.patients > 0 else self.rows


def _less(vector: _Vector, other: _Vector, times: int = 1) -> _Vector:
    result = dict(vector)
    for term, weight in other.items():
        if left := (result.get(term, 0) - times * weight) % _PRIME:
            result[term] = left
        else:
            result.pop(term, None)
    return result


def _lead(vector: _Vector) -> int:
    return max(vector, default=_ROWS)


class _Span:
    def __init__(self) -> None:
        self.by_lead: dict[int, _Vector] = {}

    def reduce(self, vector: _Vector) -> _Vector:
        """What is left has no term, if the vector lies in the span."""
        while (lead := _lead(vector)) in self.by_lead:
            vector = _less(vector, self.by_lead[lead], vector[lead])
        return vector

    def add(self, reduced: _Vector) -> None:
        if (lead := _lead(reduced)) >= 0:
            inverse = pow(reduced[lead], -1, _PRIME)
            self.by_lead[lead] = {term: w * inverse % _PRIME for term, w in reduced.items()}


class Auditor:
    """`sizes` are those of every set that the study counted. `hidden` ones are never published.

    A reader knows that the two sets of each pair in `same` have the same patients.
    """

    def __init__(
        self,
        space: Space,
        sizes: Mapping[Region, Size],
        hidden: Iterable[Region],
        same: Iterable[tuple[Region, Region]],
        limits: Limits,
    ) -> None:
        self._space, self._limits = space, limits
        self._terms: dict[frozenset[tuple[int, int]], int] = {}
        self._vectors: dict[Region, _Vector] = {}
        self._sizes, self._everything, self._published = dict(sizes), _Span(), _Span()
        for first, second in same:
            for span in (self._everything, self._published):
                span.add(span.reduce(_less(self._vector(first), self._vector(second))))
        for region, size in sizes.items():
            carried = {**self._vector(region), _ROWS: size.rows, _PATIENTS: size.patients}
            self._everything.add(self._everything.reduce(carried))
        self._lines_done: set[tuple[Region, tuple[int, ...], int]] = set()
        secrets = [vector for _ in range(_DEPTH) for vector in self._split_lines()]
        thin = [region for region, size in self._sizes.items() if self._is_thin(size)]
        self._hidden = {*hidden, *thin}
        secrets += self._differences()
        secrets += map(self._vector, self._hidden)
        # Each secret, less all that is published. It is known once nothing is left of it.
        self._secrets: dict[int, list[_Vector]] = collections.defaultdict(list)
        for vector in filter(None, map(self._published.reduce, secrets)):
            self._secrets[_lead(vector)].append(vector)

    def publish(self, region: Region) -> bool:
        """Returns whether the region's size may be published, and if so takes it as known."""
        reduced = self._published.reduce(self._vector(region))
        if not reduced:
            return region == EMPTY or region not in self._hidden
        self._published.add(reduced)
        left = [*map(self._published.reduce, self._secrets[lead := _lead(reduced)])]
        if not all(left):
            del self._published.by_lead[lead]
            return False
        for vector in left:
            self._secrets[_lead(vector)].append(vector)
        del self._secrets[lead]
        return True

    def _is_thin(self, size: Size) -> bool:
        return size.rows > 0 and self._limits.is_thin(size.at_least)

    def _vector(self, region: Region) -> _Vector:
        if region not in self._vectors:
            self._vectors[region] = {
                self._terms.setdefault(term, len(self._terms)): weight % _PRIME
                for term, weight in terms_of(region)
            }
        return self._vectors[region]

    def _size(self, region: Region) -> Size | None:
        """None unless it follows from the study's counts."""
        if region not in self._sizes:
            left = self._everything.reduce(self._vector(region))
            if _lead(left) >= 0:
                return None
            half = _PRIME // 2
            rows, patients = ((half - left.get(at, 0)) % _PRIME - half for at in (_ROWS, _PATIENTS))
            self._sizes[region] = Size(rows, patients)
        return self._sizes[region]

    def _is_only_presence(self, factor: Factor) -> bool:
        [subject, *others] = factor.subjects
        is_lone = not others and self._space.domains[subject].can_be_missing
        return is_lone and self._space.present(subject) == {factor}

    def _split_lines(self) -> Iterator[_Vector]:
        """Finds the smallest parts of each line of counts that differ in one factor alone.

        Gives the sum of a line's thin parts if that is thin too: it would show how small each is.
        """
        lines: dict[tuple[Region, tuple[int, ...]], list[Factor]] = collections.defaultdict(list)
        for region in self._sizes.keys() - {EMPTY}:
            for factor in region:
                if not self._is_only_presence(factor):
                    lines[region - {factor}, factor.subjects].append(factor)
        for (rest, subjects), factors in lines.items():
            parts = _parts(factors)
            # A line only ever gains factors, so with as many parts as before, it has the same.
            if (line := (rest, subjects, int(parts.max()))) in self._lines_done:
                continue
            self._lines_done.add(line)
            is_blank = np.zeros(parts.shape, np.bool_)
            for axis, subject in enumerate(subjects):
                domain = self._space.domains[subject]
                np.moveaxis(is_blank, axis, 0)[0] |= domain.can_be_missing and domain.is_blank
            few, total = np.zeros(parts.shape, np.bool_), 0
            for index in range(parts.max() + 1):
                part = (parts == index) & ~is_blank
                size = self._size(overlap(rest, region_of(subjects, part)))
                if size and self._is_thin(size):
                    few, total = few | part, total + size.at_least
            if self._limits.is_thin(total):
                yield self._vector(overlap(rest, region_of(subjects, few)))

    def _differences(self) -> list[_Vector]:
        """The thin differences between a set and one inside it. Hides what is in a hidden set."""
        around: dict[tuple[int, int] | None, list[Region]] = collections.defaultdict(list)
        for region in self._sizes.keys() - {EMPTY}:
            # Any set inside this one has its last subject, and no other atom of it.
            last = max(_atoms_by_subject(region), default=None, key=lambda pair: pair[0])
            for key in [None] if last is None else [(last[0], atom) for atom in last[1]]:
                around[key].append(region)
        found, inside_hidden = [], []
        for inner in self._sizes.keys() - {EMPTY}:
            keys = [None, *((subject, atoms[0]) for subject, atoms in _atoms_by_subject(inner))]
            for outer in (region for key in keys for region in around.get(key, ())):
                gap = self._sizes[outer].less(self._sizes[inner])
                is_pointed = (
                    not gap.rows and self._sizes[inner].pointed - self._sizes[outer].pointed
                )
                is_secret = self._is_thin(gap) or is_pointed
                if (
                    inner != outer
                    and (is_secret or outer in self._hidden)
                    and lies_in(inner, outer)
                ):
                    if outer in self._hidden:
                        inside_hidden.append(inner)
                    if is_secret and not self._differ_by_blanks(inner, outer):
                        found.append(_less(self._vector(outer), self._vector(inner)))
        self._hidden.update(inside_hidden)
        return found

    def _differ_by_blanks(self, inner: Region, outer: Region) -> bool:
        """The number of cells that are blank in the files is no secret."""
        try:
            for subject in sorted(subject for factor in inner for subject in factor.subjects):
                if self._space.domains[subject].is_blank:
                    outer = overlap(outer, self._space.present(subject))
        except TooManyAtomsError:
            return False
        return lies_in(outer, inner)


def _parts(factors: Sequence[Factor]) -> Array:
    """Gives the same number to the atoms that are in the same factors."""
    packed = np.packbits([factor.marks.ravel() for factor in factors], axis=0)
    keys = np.ascontiguousarray(packed.T).view(f"V{len(packed)}").ravel()
    return np.asarray(np.unique(keys, return_inverse=True)[1]).reshape(factors[0].shape)


def _atoms_by_subject(region: Region) -> Iterator[tuple[int, list[int]]]:
    for factor in region:
        for axis, subject in enumerate(factor.subjects):
            by_atom = np.moveaxis(factor.marks, axis, 0).reshape(factor.shape[axis], -1)
            yield subject, np.flatnonzero(by_atom.any(axis=1)).tolist()
