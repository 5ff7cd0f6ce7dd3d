"""A column, or an expression of columns, whose meaning is settled."""

from __future__ import annotations

import enum

import attrs

from fedcomp.core.errors import InvalidValueError
from fedcomp.expressions.nodes import Name, Node, call
from fedcomp.tables.schema import ColumnRule
from fedcomp.tables.spelling import level_of

MAX_GROUPS = 20


class Holds(enum.Enum):
    """What an analysis needs a number to be, in the words of the data dictionary."""

    FLAG = "0 or 1"
    GRADE = "a whole number for each level, from 0 on"
    COUNT = "a count"
    TIME = "a length of time, not negative"


@attrs.frozen
class Variable:
    """With `is_open`, the levels came from the sites, which keep their rare ones back.

    `value` is how the sites work it out, if it is not a column of their files. For a category,
    that gives the index of the level. `opposite` names the rows that fail a condition.
    """

    name: str
    label: str = attrs.field(eq=False)
    levels: tuple[str, ...] | None = None
    is_open: bool = False
    rule: ColumnRule = attrs.field(factory=ColumnRule, eq=False)
    value: Node | None = None
    is_date: bool = False
    is_condition: bool = False
    has_numeric_codes: bool = False
    is_ordered: bool = False
    opposite: str = ""

    @property
    def node(self) -> Node:
        if self.value is not None:
            return self.value
        return Name(self.name) if self.levels is None else call("level", Name(self.name))

    def has_level(self, level: str) -> Node:
        return call("==", self.node, (self.levels or ()).index(level))

    def level_named(self, value: str) -> str | None:
        listed = self.rule.levels or {level: (level_of(level),) for level in self.levels or ()}
        return ColumnRule(levels=listed).level_named(value)

    def no_such_level(self, value: str) -> str:
        advice = " List any rare ones in a schema." if self.is_open else ""
        return (
            f"{self.name or 'This'} has no level {value!r}. "
            f"It has: {', '.join(self.levels or ())}.{advice}"
        )

    def level(self, value: str) -> str:
        if self.levels is None:
            raise InvalidValueError(f"{self.name} is a number. Name it in --categorical.")
        if (level := self.level_named(value)) is None:
            raise InvalidValueError(self.no_such_level(value))
        return level

    def groups(self) -> dict[str, Node]:
        """Each group that it splits the rows into, and the condition for being in it."""
        if self.levels is None:
            if not self.is_condition:
                raise InvalidValueError(
                    f"{self.name} is a number. Group by a condition, or by cut()."
                )
            failing = self.opposite or f"not {self.name}"
            return {failing: call("not", self.node), self.name: self.node}
        if len(self.levels) > MAX_GROUPS:
            raise InvalidValueError(
                f"{self.name} has more than the {MAX_GROUPS} levels that --by takes."
            )
        return {level: self.has_level(level) for level in self.levels}

    def unnamed_level_error(self) -> InvalidValueError:
        return InvalidValueError(
            f"{self.name} has a level that is too rare for any site to name. List its `levels` in "
            "a schema."
        )

    def as_event(self, reference: str | None = None) -> Variable:
        """For a category of two levels, gives the condition that it is not the reference."""
        if self.levels is None:
            return self
        reference = reference or self.rule.reference
        first, *others = self.levels
        if len(others) == 1 and reference is not None:
            event = first if self.level(reference) != first else others[0]
        elif len(others) == 1 and (not self.is_open or self.is_ordered):
            event = others[0]
        elif {level.casefold() for level in self.levels} in ({"no", "yes"}, {"false", "true"}):
            event = max(self.levels, key=str.casefold)
        else:
            raise InvalidValueError(
                f"{self.name} has the levels {', '.join(self.levels)}. Say which is the event, as "
                f"in '{self.name}=={self.levels[-1]}'."
            )
        return Variable(
            f"{self.name}=={event}",
            f"{self.label}: {event}",
            value=self.has_level(event),
            is_condition=True,
            opposite=f"{self.name}!={event}",
        )
