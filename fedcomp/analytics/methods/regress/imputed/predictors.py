"""What predicts a column: all else in the analysis, in the form in which the analysis has it."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence

import attrs

from fedcomp.analytics.methods.regress.imputed.layout import Layout
from fedcomp.analytics.models import design
from fedcomp.analytics.queries.counts import Count
from fedcomp.analytics.queries.moments import Profile
from fedcomp.analytics.study.variables import Variable
from fedcomp.expressions.nodes import Node, call, to_text
from fedcomp.expressions.sources import EVERYONE


@attrs.frozen
class Predictor:
    """`differs` holds in the rows in which it has not its usual value. It `reads` some columns.

    With the other predictors, a product gives sums in each of the `cells` of its factors' levels.
    """

    node: Node
    differs: Node
    reads: frozenset[Variable] = frozenset()
    cells: tuple[Node, ...] = ()

    def __mul__(self, other: Predictor) -> Predictor:
        left, right = sorted((self, other), key=lambda each: to_text(each.node))
        pairs = itertools.product(left.cells or [left.differs], right.cells or [right.differs])
        return Predictor(
            call("*", left.node, right.node),
            call("and", left.differs, right.differs),
            left.reads | right.reads,
            tuple(call("and", *pair) for pair in pairs),
        )


@attrs.frozen(eq=False)
class Predictors:
    """Each variable has a profile if it is a number, and else the sizes of its levels."""

    layout: Layout
    profiles: Mapping[Variable, Profile]
    sizes: Mapping[Variable, Sequence[Count]]
    knots: Mapping[Node, Sequence[float]]
    hazards: Sequence[Node]

    def of(self, column: Variable) -> Iterator[Sequence[Predictor]]:
        """Gives each predictor by itself, but all the levels of a category together."""
        layout = self.layout
        for variable in dict.fromkeys([*layout.made_of, *self._beside(column)]):
            if column not in self._reads(variable):
                levels = self._levels(variable)
                yield from [levels] if len(levels) > 1 else ([p] for p in self._parts(variable))
        yield from ([each] for each in self._hazards)
        label, outcome = layout.outcome, self._hazards
        if label and column not in self._reads(label):
            outcome += self._parts(label)
        for term in layout.interactions:
            others = [self._parts(each) for each in term if column not in self._reads(each)]
            # Where a column's effect on the outcome varies, so does the outcome's on the column.
            factors = others if len(others) == len(term) else [*others, outcome]
            for parts in itertools.product(*factors):
                yield [functools.reduce(Predictor.__mul__, parts)]

    def products(self, column: Variable) -> Iterator[Sequence[Predictor]]:
        """Lets the others' effects vary with the hazard, and with what the column interacts with.

        Without these, the column's own effect is drawn further towards zero.
        """
        others = [each for each in self.layout.made_of if column not in self._reads(each)]
        terms = [t for t in self.layout.interactions if not set(t) <= set(others)]
        partners = [each for each in others if any(each in term for term in terms)]
        pairs = [
            pair for pair in itertools.combinations(others, 2) if not {*pair}.isdisjoint(partners)
        ]
        factors = [(self._parts(one), self._parts(other)) for one, other in pairs]
        factors += [(self._parts(each), self._hazards) for each in others]
        return ([one * other] for pair in factors for one, other in itertools.product(*pair))

    def _reads(self, variable: Variable) -> frozenset[Variable]:
        return frozenset(self.layout.made_of.get(variable, [variable]))

    def _beside(self, column: Variable) -> Iterator[Variable]:
        """The other columns of each variable that is made from this one."""
        return itertools.chain(*(own for own in self.layout.made_of.values() if column in own))

    @property
    def _hazards(self) -> list[Predictor]:
        return [Predictor(node, EVERYONE) for node in self.hazards]

    def _counts(self, variable: Variable) -> Sequence[int]:
        """The rows at each level, of a category or of a number that has two codes."""
        if (profile := self.profiles.get(variable)) is None:
            return self.sizes[variable]
        counts: list[int] = profile.codes.tolist()
        return counts if profile.is_coded and sum(map(bool, counts)) <= 2 else []

    def _levels(self, variable: Variable) -> list[Predictor]:
        """From the commonest."""
        counts = self._counts(variable)
        codes = sorted(filter(counts.__getitem__, range(len(counts))), key=lambda c: -counts[c])
        flags = (call("==", variable.node, code) for code in codes)
        return [Predictor(flag, flag, self._reads(variable)) for flag in flags]

    def _parts(self, variable: Variable) -> list[Predictor]:
        if self._counts(variable):
            cells = tuple(each.differs for each in self._levels(variable))
            return [attrs.evolve(each, cells=cells) for each in self._levels(variable)[1:]]
        profile, node, reads = self.profiles[variable], variable.node, self._reads(variable)
        if not profile.std > 0:
            return []
        standard = call("/", call("-", node, profile.mean), profile.std)
        parts = [Predictor(standard, call("!=", node, profile.usual or 0), reads)]
        for part in (
            design.spline_columns(variable, self.knots[node])[1:] if node in self.knots else ()
        ):
            parts.append(
                Predictor(call("/", part.node, profile.std), call("!=", part.node, 0), reads)
            )
        return parts
