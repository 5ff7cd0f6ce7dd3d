"""Sets of patients as regions of all the rows that there could be, whatever they are called.

Conditions compare a few *subjects*, such as columns, with constants. The constants cut a subject's
values into *atoms*, on each of which every condition is constant. A region is a product of
factors, each marking some atoms. Two conditions that pick the same atoms give the same region.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeAlias

import attrs
import numpy as np

from fedcomp.analytics.rules.units import in_own_units
from fedcomp.core.errors import InvalidValueError
from fedcomp.core.values import Array
from fedcomp.expressions.evaluation import Rows, evaluate
from fedcomp.expressions.functions import is_true
from fedcomp.expressions.nodes import COMPARISONS, Call, Constant, Name, Node
from fedcomp.expressions.sources import replaced, sources_of

_LOGIC = ("and", "or", "not", "missing")
_AGAINST_CONSTANTS = (*COMPARISONS, "in", "bin")
_MOST_ATOMS = 2**18


@attrs.frozen
class Domain:
    """What a subject's values can be. A missing one `is_blank` if the file's cell is."""

    values: tuple[float, ...] | None = None
    is_whole: bool = False
    can_be_missing: bool = True
    is_blank: bool = False


@attrs.frozen(cache_hash=True)
class Factor:
    """Marks some of the combinations of its subjects' atoms. The subjects are given by number."""

    subjects: tuple[int, ...]
    shape: tuple[int, ...]
    content: bytes

    @property
    def marks(self) -> Array:
        return np.frombuffer(self.content, np.bool_).reshape(self.shape)


Region: TypeAlias = frozenset[Factor]
EMPTY: Region = frozenset([Factor((), (), b"\0")])


def region_of(subjects: tuple[int, ...], marks: Array) -> Region:
    """Leaves out the subjects that make no difference, and splits off those that act alone."""
    if not marks.any():
        return EMPTY
    for axis in reversed(range(marks.ndim)):
        if (marks == marks.take([0], axis)).all():
            subjects, marks = subjects[:axis] + subjects[axis + 1 :], marks.take(0, axis)
    for axis in range(marks.ndim if marks.ndim > 1 else 0):
        others = tuple(each for each in range(marks.ndim) if each != axis)
        alone, rest = marks.any(others, keepdims=True), marks.any(axis, keepdims=True)
        if (marks == (alone & rest)).all():
            return region_of(subjects, alone) | region_of(subjects, rest)
    return frozenset([Factor(subjects, marks.shape, marks.tobytes())] if subjects else [])


class TooManyAtomsError(Exception):
    pass


@functools.lru_cache(2**14)
def _merged(first: Factor, second: Factor) -> Region:
    sizes = dict(zip(first.subjects + second.subjects, first.shape + second.shape, strict=True))
    if math.prod(sizes.values()) > _MOST_ATOMS:
        raise TooManyAtomsError
    subjects = tuple(sorted(sizes))
    left, right = (
        each.marks.reshape([sizes[s] if s in each.subjects else 1 for s in subjects])
        for each in (first, second)
    )
    return region_of(subjects, left & right)


def overlap(first: Region, second: Region) -> Region:
    factors, waiting = set(first), list(second - first)
    while waiting:
        new = waiting.pop()
        if old := next((each for each in factors if set(each.subjects) & set(new.subjects)), None):
            factors.remove(old)
            waiting += _merged(old, new)
        else:
            factors.add(new)
    return EMPTY if factors >= EMPTY else frozenset(factors)


def lies_in(inner: Region, outer: Region) -> bool:
    try:
        return overlap(inner, outer) == inner
    except TooManyAtomsError:
        return False


@functools.lru_cache(2**14)
def _terms_of(factor: Factor) -> list[tuple[tuple[tuple[int, int], ...], int]]:
    steps = factor.marks.astype(np.int64)
    for axis in range(steps.ndim):
        steps = np.diff(steps, axis=axis, prepend=0)
    return [
        (tuple((s, a) for s, a in zip(factor.subjects, at, strict=True) if a), int(steps[*at]))
        for at in np.argwhere(steps).tolist()
    ]


def terms_of(region: Region) -> Iterator[tuple[frozenset[tuple[int, int]], int]]:
    """The region as a sum of products of "the subject is at least this atom", which is unique."""
    for parts in itertools.product(*map(_terms_of, region)):
        steps = frozenset(step for own, _ in parts for step in own)
        yield steps, math.prod(weight for _, weight in parts)


def _is_constant(node: Node) -> bool:
    return not sources_of(node)


def _is_made_of_atoms(node: Node) -> bool:
    """Whether its value is the same throughout each combination of its subjects' atoms."""
    if not isinstance(node, Call):
        return isinstance(node, Constant)
    if node.function in _AGAINST_CONSTANTS and all(map(_is_constant, node.arguments[1:])):
        return True
    if node.function in COMPARISONS and _is_constant(node.arguments[0]):
        return True
    if node.function == "recode":
        inside = node.arguments[0]
        return _is_made_of_atoms(inside) or (
            isinstance(inside, Call) and inside.function == "level"
        )
    is_opaque = node.function in ("level", "site")
    return node.function in _LOGIC or (
        not is_opaque and all(map(_is_made_of_atoms, node.arguments))
    )


def _subjects_in(node: Node, constants: Iterable[float] = ()) -> Iterator[tuple[Node, list[float]]]:
    """Each subject, with the constants that it is compared with."""
    if _is_constant(node):
        return
    if not (isinstance(node, Call) and _is_made_of_atoms(node)):
        yield node, list(constants)
        return
    own = [float(_value_of(each, {})[0]) for each in node.arguments if _is_constant(each)]
    for argument in node.arguments:
        yield from _subjects_in(argument, own if node.function not in _LOGIC else [0.0])


def _value_of(node: Node, subjects: Mapping[Node, Array]) -> Array:
    names = {subject: str(index) for index, subject in enumerate(subjects)}
    columns = dict(zip(names.values(), subjects.values(), strict=True))
    count = max(map(len, columns.values()), default=1)
    named = replaced(node, {subject: Name(name) for subject, name in names.items()})
    return evaluate(named, Rows(count, "", columns.__getitem__, columns.__getitem__))


def _conjuncts(node: Node) -> Iterator[Node]:
    match node:
        case Call("and", parts):
            for part in parts:
                yield from _conjuncts(part)
        case _:
            yield node


def _atoms(domain: Domain, constants: set[float]) -> Array:
    """One value from each atom. A missing one comes first."""
    points = sorted(each for each in constants if math.isfinite(each)) or [0.0]
    if domain.values is not None:
        values = list(domain.values)
    elif domain.is_whole:
        values = sorted({float(math.floor(p) + step) for p in points for step in (-1, 0, 1)})
    else:
        middles = (low / 2 + high / 2 for low, high in itertools.pairwise(points))
        values = sorted({math.nextafter(points[0], -math.inf), *points, *middles})
        values.append(math.nextafter(points[-1], math.inf))
    return np.array([math.nan] * domain.can_be_missing + values or [math.nan])


class Space:
    """The atoms of all the `conditions` that a study's counts have."""

    def __init__(self, conditions: Iterable[Node], domains: Mapping[Node, Domain]) -> None:
        constants: dict[Node, set[float]] = {}
        for condition in map(in_own_units, conditions):
            for subject, own in _subjects_in(condition, [0.0]):
                constants.setdefault(subject, set()).update(own)
        self._numbers = {subject: index for index, subject in enumerate(constants)}
        self.domains = [domains.get(subject, Domain()) for subject in constants]
        self._atoms = [*map(_atoms, self.domains, constants.values())]
        self._regions: dict[Node, Region] = {}
        self._opaque: dict[object, Region] = {}

    def opaque(self, key: object) -> Region:
        """A set of which nothing is known, but that it is the same wherever `key` is."""
        if key not in self._opaque:
            self.domains.append(Domain(can_be_missing=False))
            self._opaque[key] = region_of((len(self.domains) - 1,), np.array([False, True]))
        return self._opaque[key]

    def present(self, subject: int) -> Region:
        return region_of((subject,), ~np.isnan(self._atoms[subject]))

    def region(self, conditions: Iterable[Node]) -> Region:
        region: Region = frozenset()
        for conjunct in (part for each in conditions for part in _conjuncts(in_own_units(each))):
            try:
                region = overlap(region, self._region_of(conjunct))
            # Recoding fails on a value that the data turned out not to have.
            except (TooManyAtomsError, InvalidValueError):
                region = overlap(region, self.opaque(conjunct))
        return region

    def _region_of(self, condition: Node) -> Region:
        if condition not in self._regions:
            found = {self._numbers[subject]: subject for subject, _ in _subjects_in(condition)}
            numbers = tuple(sorted(found))
            atoms = [self._atoms[number] for number in numbers]
            if math.prod(map(len, atoms)) > _MOST_ATOMS:
                raise TooManyAtomsError
            grids = zip(numbers, np.meshgrid(*atoms, indexing="ij"), strict=True)
            values = _value_of(condition, {found[number]: grid.ravel() for number, grid in grids})
            marks = is_true(values).reshape([*map(len, atoms)])
            self._regions[condition] = region_of(numbers, marks)
        return self._regions[condition]
