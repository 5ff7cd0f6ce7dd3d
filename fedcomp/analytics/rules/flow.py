"""Which numbers of the flow chart are published."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from fedcomp.analytics.rules.limits import Limits
from fedcomp.analytics.rules.subtraction import Size
from fedcomp.expressions.nodes import Call, Node
from fedcomp.expressions.sources import is_composite


def shown_steps(
    sizes: Sequence[Size],
    criteria: Sequence[Node],
    limits: Limits,
    is_blank: Callable[[Node], bool],
    shows_last: bool,
) -> list[bool]:
    """`sizes` has all the rows, and then those that each criterion leaves.

    A step whose count is hidden joins a neighbour. If that is not enough, the first number goes.
    """
    last = len(criteria)

    def counts_blanks(criterion: Node) -> bool:
        match criterion:
            case Call("not", (Call("missing", (column,)),)):
                return is_blank(column)
        return False

    def is_safe(before: int, after: int) -> bool:
        lost, between = sizes[before].less(sizes[after]), criteria[before:after]
        is_known = shows_last or after < last
        if limits.are_off or (is_known and all(map(counts_blanks, between))):
            return True
        if not lost.rows:
            return is_known and not any(map(is_composite, between))
        return not limits.is_thin(lost.at_least)

    kept = [last]
    for step in reversed(range(last)):
        if is_safe(step, kept[-1]):
            kept.append(step)
    if kept[-1] > 0 and len(kept) > 1 and is_safe(0, kept[-2]):
        kept[-1] = 0
    return [step in kept and (shows_last or step < last) for step in range(last + 1)]
