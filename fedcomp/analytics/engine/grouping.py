"""Finds the groups within which each analysis's figures give a column's sum.

A table gives the sums in each of its groups. So does a linear model: its residuals add up to zero
at each level of a term, which ties the outcome's sum there to those of the other terms. That
equation is of use only if the level's sums are also in a table, or if the term stands alone. The
errors of a model of few terms give those sums too.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import attrs

from fedcomp.analytics.engine.planning import Planned
from fedcomp.analytics.methods.interface import Declaration, LinearModel
from fedcomp.analytics.rules.census import Gaps
from fedcomp.analytics.rules.sets import Within
from fedcomp.analytics.study.variables import Variable
from fedcomp.expressions.nodes import Node, call
from fedcomp.expressions.sources import columns_in


@attrs.frozen(eq=False)
class Grouping:
    """Columns that have the same one of the `names` count as one."""

    gaps: Mapping[Variable, Gaps]
    names: Mapping[str, str]

    def of(self, analyses: Sequence[Planned]) -> dict[str, Within]:
        declared = {each.name: each.declaration for each in analyses}
        shown = [*dict.fromkeys(by for each in declared.values() for by in self._shown(each))]
        return {name: self._within(each, shown) for name, each in declared.items()}

    def _within(self, declared: Declaration, shown: Sequence[Variable]) -> Within:
        model, tabulated = self._model(declared), self._tabulated(declared)
        splits = [*tabulated, *(model.terms if model else ())]
        shared = (by for by in shown if any(self._splits_alike(each, by) for each in splits))
        return Within(
            groups=tuple(group for by in shared for group in _groups(by)),
            outcome=self._inputs(model.outcome) if model and not tabulated else None,
            is_table=bool(declared.describes),
            only_outcome=bool(model and model.has_link and not tabulated),
            is_solvable=bool(model and model.is_solvable),
        )

    def _shown(self, declared: Declaration) -> Iterator[Variable]:
        yield from self._tabulated(declared)
        if model := self._model(declared):
            yield from filter(self._has_groups, model.alone)

    def _tabulated(self, declared: Declaration) -> list[Variable]:
        listed = declared.groups_by if declared.sums_by is None else declared.sums_by
        return [] if declared.only_counts else [*filter(self._has_groups, listed)]

    def _model(self, declared: Declaration) -> LinearModel | None:
        model = declared.linear_model
        return None if model and model.unless_flag and self._is_flag(model.outcome) else model

    def _is_flag(self, variable: Variable) -> bool:
        return variable.is_condition or self._codes(variable) <= {0, 1}

    def _codes(self, variable: Variable) -> frozenset[int | None]:
        return self.gaps[variable].codes if variable in self.gaps else frozenset([None])

    def _has_groups(self, variable: Variable) -> bool:
        is_coded = self._is_flag(variable) or self._codes(variable) <= {1, 2}
        return is_coded or variable.levels is not None

    def _splits_alike(self, term: Variable, by: Variable) -> bool:
        """A number may be a category's codes, but `age` as a slope does not split at 65."""
        is_split = self._has_groups(term) or by.value is None
        return is_split and self._inputs(term) == self._inputs(by)

    def _inputs(self, variable: Variable) -> frozenset[str]:
        return frozenset(self.names[each] for each in columns_in(variable.node))


def _groups(by: Variable) -> list[Node]:
    if by.levels is not None:
        return [*map(by.has_level, by.levels)]
    condition = by.node if by.is_condition else call("==", by.node, 1)
    return [call("not", condition), condition]
