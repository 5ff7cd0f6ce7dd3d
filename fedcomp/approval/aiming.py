"""Finds the expressions of a study that pick out a few of one site's patients."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence

import attrs
import numpy as np

from fedcomp.analytics.engine.planning import StudyPlan
from fedcomp.analytics.queries.rows import Patients, Selection, SiteTable
from fedcomp.analytics.rules.leverage import PATIENTS_A_PART, is_plain, parts_of
from fedcomp.analytics.rules.limits import MIN_CELL, MOST_LEVERAGE
from fedcomp.analytics.study.binding import CONDITIONS
from fedcomp.approval.spelling import Speller
from fedcomp.core.formatting import counted
from fedcomp.core.values import Array
from fedcomp.expressions.evaluation import Rows, evaluate
from fedcomp.expressions.functions import is_true
from fedcomp.expressions.nodes import Call, Constant, Node, call
from fedcomp.expressions.sources import columns_in, is_composite, is_source, sources_of
from fedcomp.tables.view import rows_of

# At a small site every group is small, so a few count only if they are at most such a share.
FEWEST_PATIENTS = 20
_SHARE, _SHARE_BY_ITSELF = 1 / 5, 1 / FEWEST_PATIENTS
# A column with no more values is a list of codes, whose rare levels the rules look after.
_MOST_CODES = 10
# So many times steeper than its inputs, or smaller than the rest, is no measurement of anything.
_STEEPER, _SMALLER = 20, 1000
_EXACT = 1e-9


class Sample:
    """A site's table, as a study reads it."""

    def __init__(self, study: StudyPlan, table: SiteTable) -> None:
        self.table, self.least = table, max(study.limits.min_cell, MIN_CELL)
        self.rows = rows_of(table.reader, table.site, frozenset(table.reader.schema.columns))
        self.values = functools.lru_cache(64)(lambda node: evaluate(node, self.rows))
        self.spell = Speller(study)

    def patients(self, marked: Array) -> int:
        return self.table.size(marked)[1]

    def meeting(self, where: Node) -> Array:
        return self.table.marks(Patients((Selection(where),), in_full=True))

    def few(
        self, marked: Array, among: Array, share: float = _SHARE, *, or_none: bool = False
    ) -> str | None:
        """Says how many the `marked` are, if they are few."""
        if (count := self.patients(marked & among)) >= self.least or not (count or or_none):
            return None
        if max(count, 1) > share * (everyone := self.patients(among)):
            return None
        return f"{count or 'none'} of {counted(everyone, 'patient')} here"

    def is_measured(self, node: Node) -> bool:
        values = self.values(node)
        return len(np.unique(values[~np.isnan(values)])) > _MOST_CODES


def _function(node: Node) -> str:
    return node.function if isinstance(node, Call) and not is_source(node) else ""


def _arguments(node: Node) -> Sequence[Node]:
    return node.arguments if isinstance(node, Call) and not is_source(node) else ()


def _operands(node: Node, joint: str) -> list[Node]:
    if _function(node) != joint:
        return [node]
    return [operand for each in _arguments(node) for operand in _operands(each, joint)]


def _without_level_for_missing(node: Node) -> Node:
    """A model's subgroups are a column's own, and one for those who lack it, however few."""
    match node:
        case Call(
            "if_else",
            (
                Call("missing", (inner,)),
                Constant(),
                Call("if_else", (Call("in", (tested, *codes)), kept, Constant())),
            ),
        ) if inner == tested == kept and codes == [*map(Constant, range(len(codes)))]:
            return inner
    return node


def differ(first: Array, second: Array) -> Array:
    """Marks the rows that have both values, and not the same."""
    return np.asarray(np.abs(first - second) > 1e-12 * np.abs(first))


@attrs.frozen(eq=False)
class Search:
    """Looks at expressions `among` some of the rows. Each finding is a sentence."""

    sample: Sample
    among: Array

    def in_choice(self, node: Node) -> Iterator[str]:
        """Of a criterion or a `where`. That it leaves out only a few is ordinary."""
        yield from self._within(node, in_number=False)
        yield from self._by_itself(node, (True,))

    def in_column(self, node: Node, is_category: bool) -> Iterator[str]:
        node = _without_level_for_missing(node) if is_category else node
        while _function(node) == "recode":
            node = _arguments(node)[0]
        if _function(node) in CONDITIONS:
            yield from self._within(node, in_number=False)
            yield from self._by_itself(node, (True, False))
        elif is_category:
            for argument in _arguments(node):
                yield from self._in_number(argument)
        else:
            yield from self._in_number(node)

    def _side(self, node: Node, truth: bool) -> Array:
        values = self.sample.values(node)
        return np.asarray(is_true(values) if truth else values == 0)

    def _said(self, node: Node, truth: bool, few: str) -> str:
        return f"{self.sample.spell(node)} is {'true' if truth else 'false'} for {few}"

    def _by_itself(self, node: Node, truths: Sequence[bool]) -> Iterator[str]:
        sample, is_pointed = self.sample, is_composite(node)
        if is_pointed or any(map(sample.is_measured, sources_of(node))):
            for truth in truths:
                marked, or_none = self._side(node, truth), is_pointed and truth
                if few := sample.few(marked, self.among, _SHARE_BY_ITSELF, or_none=or_none):
                    yield f"{self._said(node, truth, few)}, so it could ask about one person."

    def _within(self, node: Node, in_number: bool) -> Iterator[str]:
        joint = _function(node)
        if joint in ("and", "or"):
            operands = _operands(node, joint)
            if is_composite(node):
                yield from self._beside(operands, joint)
            for operand in operands:
                yield from self._within(operand, in_number=False)
        elif joint == "not":
            yield from self._within(_arguments(node)[0], in_number=False)
        elif joint in CONDITIONS:
            for argument in _arguments(node):
                yield from self._in_number(argument)
        else:
            yield from self._in_number(node)
        for truth in (True, False) if in_number else ():
            if few := self.sample.few(self._side(node, truth), self.among):
                said = self._said(node, truth, few)
                yield f"{said}. Inside a number, that can carry their values into a result."

    def _beside(self, operands: list[Node], joint: str) -> Iterator[str]:
        """Only those who meet one side of `and`, or fail one of `or`, are asked the other."""
        rests = itertools.combinations(operands, len(operands) - 1)
        joined = (functools.reduce(functools.partial(call, joint), rest) for rest in rests)
        for part in dict.fromkeys([*operands, *joined]):
            if few := self.sample.few(self._side(part, joint == "and"), self.among):
                said = self._said(part, joint == "and", few)
                yield f"{said}. Beside another column, that asks about them."

    def _in_number(self, node: Node) -> Iterator[str]:
        if is_plain(node) or not sources_of(node):
            return
        if _function(node) in CONDITIONS:
            yield from self._within(node, in_number=True)
            return
        for argument in _arguments(node):
            yield from self._in_number(argument)
        if _function(node) not in ("bin", "recode"):
            has = self.among & ~np.isnan(self.sample.values(node))
            for check in (self._sparse, self._switching, self._steep, self._packed):
                if has.any() and (found := check(node, has)):
                    yield f"{self.sample.spell(node)} {found}"

    def _sparse(self, node: Node, has: Array) -> str | None:
        values = self.sample.values(node)
        is_other = has & (values != np.median(values[has]))
        if (
            not is_other.any()
            and is_composite(node)
            and self.sample.patients(has) >= FEWEST_PATIENTS
        ):
            return "is the same for every patient here, so it may be about a few at another site."
        few = self.sample.few(is_other, has)
        return few and f"is the same for all but {few}, so its sum is about them."

    def _switching(self, node: Node, has: Array) -> str | None:
        """min(), max() and coalesce() hold a condition that is not written out."""
        function, sample = _function(node), self.sample
        if function in ("min", "max") or (function == "coalesce" and is_composite(node)):
            for argument in _arguments(node):
                if few := sample.few(sample.values(node) != sample.values(argument), has):
                    other = sample.spell(argument)
                    return f"equals {other} for all but {few}, so the difference is about them."
        return None

    def _steep(self, node: Node, has: Array) -> str | None:
        sample, parts = self.sample, [*dict.fromkeys(parts_of(node))]
        for part in parts:
            has = has & ~np.isnan(sample.values(part))
        if np.count_nonzero(has) < PATIENTS_A_PART * len(parts):
            return None

        def share_of_the_many(part: Node) -> float:
            values = _centred(sample.values(part)[has])
            squares = np.sort(values**2)
            return float(squares[: 1 - sample.least].sum() / squares.sum()) if squares.any() else 1

        of_inputs = min(map(share_of_the_many, sources_of(node)))
        if share_of_the_many(node) < min(1 - MOST_LEVERAGE, of_inputs / _STEEPER):
            return f"is so steep that fewer than {sample.least} patients here make up its sum."
        # A smooth function, as bmi is, sets an outlier as far apart as its inputs' products do.
        inputs = [_centred(sample.values(each)[has]) for each in dict.fromkeys(sources_of(node))]
        products = [a * b for a, b in itertools.combinations_with_replacement(inputs, 2)]
        rest = 1 - _leverages([sample.values(part)[has] for part in parts])
        smooth = (1 - _leverages([*inputs, *products])) / _STEEPER
        if (rest <= np.minimum(1 - MOST_LEVERAGE, np.maximum(smooth, _EXACT))).any():
            return "sets one patient here apart from all the others, with what it is made of."
        return None

    def _packed(self, node: Node, has: Array) -> str | None:
        """Whether one column moves it by less than the steps that the others make."""
        values = self.sample.values(node)[has]
        for column in sorted(columns_in(node)) if is_composite(node) else ():
            rest = evaluate(node, _holding(self.sample.rows, column))[has]
            is_known = ~np.isnan(rest)
            steps = np.unique(rest[is_known])
            if len(steps) < 2 or not differ(values, rest).any():
                continue
            room = np.ptp(steps) / _SMALLER
            if len(steps) > _MOST_CODES:
                room = max(room, np.diff(steps).min())
            if np.ptp((values - rest)[is_known]) < room:
                return f"packs {column} into its last digits, where it can be read off."
        return None


def _centred(values: Array) -> Array:
    centred = values - np.median(values)
    return np.asarray(centred / (np.abs(centred).max() or 1))


def _leverages(columns: Sequence[Array]) -> Array:
    table = np.column_stack([np.ones(len(columns[0])), *map(_centred, columns)])
    basis, sizes, _ = np.linalg.svd(table, full_matrices=False)
    return np.asarray((basis[:, sizes > _EXACT * sizes[0]] ** 2).sum(axis=1))


def _holding(rows: Rows, column: str) -> Rows:
    """The same rows, all with the column's middle value."""

    def held(name: str, values: Array) -> Array:
        if name != column or not len(known := np.sort(values[~np.isnan(values)])):
            return values
        return np.full_like(values, known[len(known) // 2])

    return attrs.evolve(
        rows,
        numbers=lambda name: held(name, rows.numbers(name)),
        levels=lambda name: held(name, rows.levels(name)),
    )
