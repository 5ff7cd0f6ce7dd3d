"""The columns of a model, made from its formula's terms."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Mapping, Sequence

import attrs

from fedcomp.analytics.models.formula import MAX_TERMS
from fedcomp.analytics.models.setting import Setting
from fedcomp.analytics.notices import METHOD, RULE
from fedcomp.analytics.queries.counts import Count
from fedcomp.analytics.queries.moments import Profile
from fedcomp.analytics.queries.search import quantiles
from fedcomp.analytics.queries.steps import Steps
from fedcomp.analytics.study.binding import constant_numbers
from fedcomp.analytics.study.variables import Variable
from fedcomp.core.errors import InvalidValueError
from fedcomp.expressions.nodes import Constant, Node, call, error_at
from fedcomp.expressions.sources import EVERYONE

# The quantiles at which the outer knots lie, by the number of knots, as is usual after Harrell.
# The other knots are evenly spaced between them.
_OUTER_SHARES = {3: 0.1, 4: 0.05, 5: 0.05, 6: 0.05, 7: 0.025}


@attrs.frozen
class Column:
    """A column of the design, or a reference level. `variable` names its term in the formula."""

    variable: str
    name: str
    label: str
    node: Node
    level: str | None = None


def columns_of(variable: Variable) -> list[Column]:
    name, label = variable.name, variable.label
    if variable.levels is None:
        return [Column(name, name, label, variable.node)]
    return [
        Column(name, f"{name}={level}", f"{label}: {level}", variable.has_level(level), level)
        for level in variable.levels
    ]


def read_knots(variable: Variable, given: Node) -> list[float] | int:
    """The knots, or how many to place."""
    if variable.levels is not None:
        raise error_at(given.at, f"rcs() takes a number, and {variable.name} is a category.")
    knots = given.value if isinstance(given, Constant) else constant_numbers(given, "knots")
    if (len(knots) if isinstance(knots, list) else knots) not in _OUTER_SHARES:
        raise error_at(given.at, f"A spline has 3 to {max(_OUTER_SHARES)} knots.")
    return knots if isinstance(knots, list) else int(knots)


def place_knots(
    setting: Setting, variable: Variable, profile: Profile, count: list[float] | int
) -> Steps[list[float]]:
    if isinstance(count, list):
        return count
    limits = setting.limits
    if (outer := max(_OUTER_SHARES[count], limits.outer_share(setting.size))) > _OUTER_SHARES[
        count
    ]:
        text = (
            f"The outer knots of {variable.name} are moved in, away from its most extreme values."
        )
        setting.note(RULE, text, column=variable.name)
    found = yield from quantiles(
        setting.patients,
        variable.node,
        EVERYONE,
        profile,
        [outer + (1 - 2 * outer) * index / (count - 1) for index in range(count)],
        tolerance=1e-9,
        digits=limits.digits_of(variable.node),
        rows_apart=limits.bin_size,
    )
    if len(set(found.values)) < count:
        raise InvalidValueError(f"{variable.name} has too many ties for {count} knots. List them.")
    return found.values


def spline_parts(knots: Sequence[float]) -> list[list[tuple[float, float]]]:
    """Each is a sum of weights times the cubes of how far a value is past a knot.

    This is the truncated power basis, over the square of the distance between the outer knots.
    """
    *inner, before_last, last = knots
    unit, gap = 1 / ((last - knots[0]) * (last - knots[0])), last - before_last
    return [
        [
            (unit, knot),
            (-unit * (last - knot) / gap, before_last),
            (unit * (before_last - knot) / gap, last),
        ]
        for knot in inner
    ]


def spline_columns(variable: Variable, knots: Sequence[float]) -> list[Column]:
    def cube(knot: float) -> Node:
        return call("**", call("max", call("-", variable.node, knot), 0), 3)

    columns = columns_of(variable)
    for order, part in enumerate(spline_parts(knots), 1):
        node = call("score", 0, *(item for weight, knot in part for item in (weight, cube(knot))))
        name, label = variable.name + "'" * order, f"{variable.label}, spline part {order}"
        columns.append(Column(variable.name, name, label, node))
    return columns


@attrs.frozen(eq=False)
class Category:
    """A category as it is fitted. `fitted_as` has, for each level with rows, what it is part of."""

    variable: Variable
    rows: list[int]
    fitted_as: dict[str, str]

    @property
    def conditions(self) -> dict[str, Node]:
        return {level: self.variable.has_level(level) for level in self.variable.levels or ()}


def without_rare_levels(setting: Setting, variable: Variable, sizes: Sequence[Count]) -> Category:
    """Leaves out the levels that no row has, and joins a thin one to its neighbour."""
    levels, name = variable.levels or (), variable.name
    used = [index for index in range(len(levels)) if sizes[index]]
    for level in (level for index, level in enumerate(levels) if index not in used):
        setting.note(METHOD, f"{name}={level} is left out: no complete row has it.", column=name)
    spans = setting.limits.join_thin([sizes[index].patients for index in used])
    groups = [used[span.start : span.stop] for span in spans]
    names = [" or ".join(levels[index] for index in group) for group in groups]
    for joined in (joined for joined, group in zip(names, groups, strict=True) if len(group) > 1):
        text = f"In {name}, {joined} is one level, since a part of it has {setting.limits.few}."
        setting.note(RULE, text, column=name)
    pairs = [(old, new) for new, group in enumerate(groups) for old in group]
    if len(groups) < len(levels):
        # Rows outside the analysis can have the other levels, or one that no site has named.
        others = [(old, 0) for old in range(len(levels) + variable.is_open) if old not in used]
        value = call("recode", variable.node, *itertools.chain(*pairs, *others))
        variable = attrs.evolve(variable, levels=tuple(names), value=value)
    rows = [sum(int(sizes[index]) for index in group) for group in groups]
    return Category(variable, rows, {levels[old]: names[new] for old, new in pairs})


def expand(
    terms: Sequence[Sequence[str]],
    columns: Mapping[str, Sequence[Column]],
    references: Mapping[str, str],
) -> list[Column]:
    """As in R, a category keeps its reference level in a term whose rest is not in the model."""
    present = {frozenset(), *map(frozenset, terms)}
    design: list[Column] = []
    for term in terms:
        options = []
        for name in term:
            left_out = references.get(name) if frozenset(term) - {name} in present else None
            options.append([c for c in columns[name] if c.level is None or c.level != left_out])
        if len(design) + math.prod(map(len, options)) > MAX_TERMS:
            raise InvalidValueError(f"The model has more than {MAX_TERMS} terms.")
        design += [functools.reduce(_times, parts) for parts in itertools.product(*options)]
    return design


def _times(left: Column, right: Column) -> Column:
    return Column(
        f"{left.variable}:{right.variable}",
        f"{left.name}:{right.name}",
        f"{left.label} × {right.label}",
        call("*", left.node, right.node),
    )
