"""A command declares, once, all that the rest of fedcomp knows of it.

The checker, the budget of openings, the audit log, a site's review and Dask all read these
declarations. None of them knows a protocol's commands by name.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs

from fedcomp.core.errors import PrivacyError
from fedcomp.core.structural import Structural
from fedcomp.local.program import Program
from fedcomp.plans.kinds import Declared, Kind, Running, Tensors, TensorsForEachClient
from fedcomp.plans.roles import Phase, Role


class Effect(enum.Flag):
    NONE = 0
    # A client protects its values for the server. Only such a result may leave a client as bytes.
    UPLOADS = enum.auto()
    # It uses a secret to reveal an aggregate. A key holder checks, budgets and logs that first.
    OPENS = enum.auto()
    # The aggregate that it starts can be added up in parts, on several machines.
    MERGES = enum.auto()
    COUNTS_CLIENTS = enum.auto()


_PHASES = {
    Role.SERVER: (Phase.PREPARE, Phase.FINISH),
    Role.CLIENT: (Phase.CLIENTS,),
    Role.KEYHOLDER: (Phase.KEYHOLDER,),
}
_OPENING_KEYWORDS = {"aggregate": str, "min_clients": int}


@attrs.frozen(kw_only=True)
class Command:
    """`code(frame, target, *operands)` returns the results. `says` tells a person what it does.

    With several key holders, only the first runs a key holder's command, unless it is declared
    for `every_keyholder`. The server then gets all their parts in one value, or else what
    `join(target, invited, keyholders, so_far, next)` makes of them as they arrive.

    One that `rounds` can take a tensor as `Unrounded`.
    """

    name: str
    phases: tuple[Phase, ...]
    code: Callable[..., Sequence[Any]] = attrs.field(eq=False, repr=False)
    says: str | Callable[[Any], str] = attrs.field(eq=False, repr=False)
    takes: tuple[Declared, ...] = attrs.field(default=(), converter=tuple, eq=False)
    gives: tuple[Declared, ...] = attrs.field(default=(), converter=tuple, eq=False)
    effects: Effect = Effect.NONE
    # The class of its target. By default, that is a Spec of the protocol that lists the command.
    target: Any = attrs.field(default=None, eq=False)
    keywords: Mapping[str, type] = attrs.field(factory=dict, eq=False)
    every_keyholder: bool = False
    rounds: bool = attrs.field(default=False, eq=False)
    join: Callable[..., Any] | None = attrs.field(default=None, eq=False, repr=False)

    def __attrs_post_init__(self) -> None:
        if reason := _false_effects(self):
            raise PrivacyError(f"The command {self.name} cannot be used. {reason}")

    @property
    def roles(self) -> set[Role]:
        return {phase.role for phase in self.phases}

    @property
    def all_keywords(self) -> Mapping[str, type]:
        if Effect.OPENS in self.effects:
            return {**_OPENING_KEYWORDS, **self.keywords}
        return self.keywords

    @property
    def answers_each_client(self) -> bool:
        """It starts an aggregate whose results, in the clear, differ by client."""
        results = (
            each for item in self.gives if isinstance(item, Running) for each in item.results
        )
        return any(isinstance(result, TensorsForEachClient) for result in results)

    def describe(self, target: Any) -> str:
        return self.says if isinstance(self.says, str) else self.says(target)


def command(
    *roles: Role, says: str | Callable[[Any], str], **declarations: Any
) -> Callable[[Callable[..., Sequence[Any]]], Command]:
    """Makes a function the code of a Command of the same name, which these roles may run."""
    phases = tuple(phase for role in roles for phase in _PHASES[role])
    settings = {"phases": phases, "says": says, **declarations}
    return lambda code: Command(name=code.__name__, code=code, **settings)


def _false_effects(declared: Command) -> str | None:
    """What a command takes and gives shows its effects, so none can be left out."""
    roles, effects = declared.roles, declared.effects
    taken = [kind for kind in declared.takes if isinstance(kind, Kind)]
    uses_secret = any(kind.secret for kind in taken)
    reads_upload = any(kind.is_received and not kind.public for kind in taken)
    reads_values = any(isinstance(item, Tensors) for item in declared.takes)
    gives_values = any(isinstance(item, Tensors) for item in declared.gives)
    gives_bytes = any(isinstance(kind, Kind) and not kind.secret for kind in declared.gives)
    if Effect.OPENS not in effects:
        if Role.KEYHOLDER in roles and (uses_secret or reads_upload):
            if gives_values or gives_bytes:
                return "It can reveal what a key holder is sent, and does not declare OPENS."
        elif Role.CLIENT in roles and uses_secret and gives_values:
            return "It turns a secret into values in the clear, and does not declare OPENS."
    if Role.CLIENT in roles and reads_values and gives_bytes and Effect.UPLOADS not in effects:
        return "It turns a client's values into bytes, and does not declare UPLOADS."
    if Effect.UPLOADS in effects and roles != {Role.CLIENT}:
        return "Only a client uploads."
    if Effect.OPENS in effects and Role.SERVER in roles:
        return "The server has no secret, and so opens nothing."
    if Effect.MERGES in effects and [*map(type, declared.gives)] != [Running]:
        return "Only a command that starts one aggregate can declare MERGES."
    return None


class CommandSet:
    """What a plan knows of a protocol."""

    name: str
    commands: Sequence[Command]


class Spec(Structural):
    """What one encrypted aggregate computes, before the cohort's size fixes its parameters."""

    protocol: CommandSet

    @property
    def is_summed(self) -> bool:
        """If not, it gives each client a result of its own, which no key holder may open."""
        return True

    @property
    def is_always_masked(self) -> bool:
        """Its uploads are bound to what the clients were told, even in a plain simulation."""
        return False

    @property
    def programs(self) -> tuple[Program, ...]:
        """The programs that it runs under encryption."""
        return ()
