"""Plans: what each party does in each round."""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterator
from typing import Any, TypeAlias

import attrs
import numpy as np

from fedcomp.core.formatting import printable
from fedcomp.core.location import Location
from fedcomp.core.structural import Structural
from fedcomp.core.types import StructType, Type
from fedcomp.core.values import Array
from fedcomp.language.printing import format_param
from fedcomp.local.program import Program
from fedcomp.plans.command import Command, Effect, Spec
from fedcomp.plans.roles import Phase, Role


@attrs.frozen
class Ref:
    """A value that the acting party holds."""

    id: str

    def __str__(self) -> str:
        return self.id


@attrs.frozen
class Placeholder:
    """One of the call's inputs, by its index among `slots` of the parameter type."""

    index: int

    def __str__(self) -> str:
        return f"input{self.index}"


Operand: TypeAlias = Array | Ref | Placeholder


@attrs.frozen(eq=False, slots=False)
class Action(Structural):
    """`target` is what the command works with: a program, a type, a sum or a circuit."""

    command: Command = attrs.field(eq=lambda command: command.name)
    target: Any
    args: tuple[Operand, ...]
    kwargs: tuple[tuple[str, Operand | str | int], ...]
    results: tuple[str, ...]
    at: Location | None = attrs.field(default=None, eq=False)

    def operands(self) -> Iterator[Operand]:
        yield from self.args
        yield from (v for _, v in self.kwargs if isinstance(v, (np.ndarray, Ref, Placeholder)))

    def keyword(self, name: str) -> Any:
        return dict(self.kwargs)[name]

    def __str__(self) -> str:
        shown = [*map(format_param, self.args), *(f"{k}={format_param(v)}" for k, v in self.kwargs)]
        is_shown = isinstance(self.target, (str, Type)) or hasattr(self.target, "name")
        target = f"[{format_param(self.target)}]" if is_shown else ""
        results = f"{', '.join(self.results)} = " if self.results else ""
        return f"{results}{self.command.name}{target}({', '.join(shown)})"


@attrs.frozen(eq=False, slots=False)
class Round(Structural):
    """One tuple of actions for each Phase, and so one exchange with each party."""

    phases: tuple[tuple[Action, ...], ...]


@attrs.frozen(eq=False, slots=False)
class Plan(Structural):
    """Round 0 makes keys. Round 1 fixes the cohort: the clients that answer in it."""

    parameter: Type | None
    result: Type
    rounds: tuple[Round, ...]
    min_clients: int

    def actions(self, role: Role | None = None) -> Iterator[tuple[int, Phase, Action]]:
        for number, each in enumerate(self.rounds):
            for phase in Phase:
                if role in (None, phase.role):
                    yield from ((number, phase, action) for action in each.phases[phase])

    @functools.cached_property
    def views(self) -> dict[Role, Plan]:
        """The part of the plan that each role is sent. The server's own steps stay with it."""

        def view(role: Role) -> Plan:
            rounds = tuple(
                Round(tuple(each.phases[phase] if phase.role is role else () for phase in Phase))
                for each in self.rounds
            )
            return attrs.evolve(self, rounds=rounds)

        return {role: view(role) for role in Role}

    @functools.cached_property
    def turns(self) -> dict[Role, list[tuple[int, Phase]]]:
        """The rounds and phases in which each role has something to do."""
        return {
            role: list(dict.fromkeys((n, p) for n, p, _ in self.actions(role))) for role in Role
        }

    @functools.cached_property
    def last_uses(self) -> dict[int, list[str]]:
        """By an action's `id`, the values that its party can drop once it is done."""
        last: dict[tuple[Role, str], tuple[Phase, Action]] = {}
        for _, phase, action in self.actions():
            used = [operand.id for operand in action.operands() if isinstance(operand, Ref)]
            last.update({(phase.role, name): (phase, action) for name in (*used, *action.results)})
        each_upload = {name for _, p, a in self.actions() if p is Phase.FOLD for name in a.results}
        dying: dict[int, list[str]] = {}
        for (_, name), (phase, action) in last.items():
            if phase is not Phase.FOLD or name in each_upload:
                dying.setdefault(id(action), []).append(name)
        return dying

    @functools.cached_property
    def left_unrounded(self) -> frozenset[str]:
        """The values that are read once, by a command that `rounds`, in the turn that made them."""
        readers: dict[object, list[tuple[int, Action]]] = collections.defaultdict(list)
        for number, _, action in self.actions(Role.CLIENT):
            for operand in action.operands():
                if isinstance(operand, Ref):
                    readers[operand.id].append((number, action))
        return frozenset(
            name
            for number, _, action in self.actions(Role.CLIENT)
            for name in action.results
            if [(n, reader.command.rounds) for n, reader in readers[name]] == [(number, True)]
        )

    @functools.cached_property
    def spent_inputs(self) -> dict[Program, list[int]]:
        """For each program, the positions of the inputs that its last run is the last to use."""
        found = {}
        for _, _, action in self.actions():
            if isinstance(action.target, Program):
                dying = {Ref(name) for name in self.last_uses.get(id(action), ())}
                refs = (each for each in enumerate(action.args) if isinstance(each[1], Ref))
                found[action.target] = [at for at, ref in refs if ref in dying]
        return found

    @functools.cached_property
    def programs(self) -> tuple[Program, ...]:
        """Every program that is run in the clear, with those within them."""
        targets = dict.fromkeys(a.target for _, _, a in self.actions())
        return tuple(part for t in targets if isinstance(t, Program) for part in t.walk())

    @functools.cached_property
    def inputs_used(self) -> frozenset[int]:
        operands = (operand for _, _, action in self.actions() for operand in action.operands())
        return frozenset(operand.index for operand in operands if isinstance(operand, Placeholder))

    @functools.cached_property
    def needs_clients(self) -> bool:
        return bool(self.turns[Role.CLIENT]) or Effect.COUNTS_CLIENTS in self.effects

    @functools.cached_property
    def commands(self) -> frozenset[Command]:
        return frozenset(action.command for _, _, action in self.actions())

    @functools.cached_property
    def effects(self) -> Effect:
        """Every effect that some command of the plan declares."""
        return functools.reduce(Effect.__or__, (c.effects for c in self.commands), Effect.NONE)

    @functools.cached_property
    def specs(self) -> tuple[Spec, ...]:
        """Every encrypted sum and map."""
        targets = (action.target for _, _, action in self.actions())
        return tuple(dict.fromkeys(target for target in targets if isinstance(target, Spec)))

    def __str__(self) -> str:
        lines, last = [], None
        for number, phase, action in self.actions():
            if last != (number, phase):
                lines.append(f"round {number}, {phase.role.value} ({phase.name.lower()}):")
            lines.append(printable(f"  {action}"))
            last = (number, phase)
        return "\n".join(lines)


def slots(spec: Type | None) -> list[Type]:
    """Cuts a parameter or result into the parts that one party holds whole."""
    if isinstance(spec, StructType):
        return [slot for child in spec for slot in slots(child)]
    return [] if spec is None else [spec]
