"""The sets of patients over which an analysis sums its columns, as the rules see them."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from fedcomp.analytics.engine.planning import Planned
from fedcomp.analytics.queries.rows import INCLUDED, Patients, Selection
from fedcomp.analytics.rules import splits
from fedcomp.analytics.rules.sets import Use
from fedcomp.analytics.study.variables import Variable
from fedcomp.expressions.nodes import Node, call
from fedcomp.expressions.sources import EVERYONE, all_of, columns_in, has, is_source, sources_of


def main_set(planned: Planned) -> Patients:
    declared = planned.declaration
    imputed = _imputed(planned)
    nodes = dict.fromkeys(each.node for each in (*declared.needs, *declared.groups_by))
    needs = (
        _once_imputed(node) if node in imputed else node
        for node in nodes
        if not (node in imputed and is_source(node))
    )
    return Patients((Selection(planned.where, tuple(needs)),))


def _imputed(planned: Planned) -> tuple[Node, ...]:
    declared = planned.declaration
    return tuple(each.node for each in declared.may_lack) if declared.imputes else ()


def _once_imputed(node: Node) -> Node:
    """Missing only where it is undefined though its columns are recorded, as log(0) is."""
    recorded = all_of(map(has, sources_of(node)))
    return call("only_if", 1, call("or", has(node), call("not", recorded)))


def _with(planned: Planned, variable: Variable) -> Patients:
    [main] = main_set(planned).selections
    return Patients((main, Selection(main.where, (*main.needs, variable.node))))


def _compared(planned: Planned) -> Patients:
    """A condition can be known without all its columns, as `a and b` is where `a` is false.

    Those rows add nothing to its count, so no other analysis should lose patients for their sake.
    """
    if not planned.method.reads_where:
        return main_set(planned)
    sources = (each for own in planned.declaration.needs for each in sources_of(own.node))
    return Patients((Selection(planned.where, tuple(dict.fromkeys(sources))),))


def uses_of(planned: Planned) -> Iterator[Use]:
    """The sets of patients over which an analysis would sum each column."""
    declared, is_primary = planned.declaration, planned.method.primary
    use = functools.partial(Use, planned.name, is_primary=is_primary)
    if not declared.only_counts:
        groups = tuple(group for by in declared.groups_by for group in by.groups().values())
        use = functools.partial(use, groups=groups, is_subgroup=planned.where != EVERYONE)
    if columns := frozenset().union(*(columns_in(each.node) for each in declared.needs)):
        yield use(None, columns, _compared(planned), imputed=_imputed(planned))
    for variable in declared.describes:
        yield use(variable.name, columns_in(variable.node), _with(planned, variable))


def grouping_of(planned: Planned) -> Iterator[Use]:
    """One patient who moves to another group changes the sums as a corrected value does."""
    declared = planned.declaration
    groups = (columns_in(each.node) for each in declared.groups_by)
    if columns := frozenset(declared.clusters).union(*groups):
        yield Use(planned.name, None, columns, main_set(planned), only_groups=True)


def splits_of(planned: Planned) -> Iterator[splits.Split]:
    declared, among = planned.declaration, main_set(planned)
    if declared.only_counts:
        return
    columns = frozenset[str]().union(*(use.columns for use in uses_of(planned)))
    if planned.where != EVERYONE:
        where = Variable(str(planned.method.where), "", value=planned.where)
        yield splits.Split(planned.name, where, INCLUDED, columns, is_term=False)
    for own in dict.fromkeys([*declared.needs, *declared.groups_by]):
        if own.value is not None and (own.is_condition or own.levels):
            yield splits.Split(planned.name, own, among, columns, is_term=bool(declared.needs))
