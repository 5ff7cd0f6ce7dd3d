"""The table of commands, and what they work with."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import attrs

from fedcomp.compiler.plan import Role
from fedcomp.core.errors import CohortError, CryptoError, ExecutionError
from fedcomp.crypto import sealing
from fedcomp.executors.party import Party
from fedcomp.executors.protocol import (
    Opaque,
    PartialSum,
    Payload,
    PerClient,
    Request,
    Rows,
    Uploads,
)


@attrs.define(eq=False)
class Frame:
    """One party at work on one request."""

    party: Party
    request: Request
    results: dict[int, Payload] = attrs.field(factory=dict)

    @property
    def invited(self) -> int:
        return self.request.call.invited

    def check_opening(self, contributors: int, min_clients: int) -> None:
        cohort = self.request.clients
        if self.party.role is Role.KEYHOLDER:
            known = self.party.roster.clients_by_name.keys() & set(cohort)
            if not contributors == len(cohort) == len(known):
                raise CryptoError("An aggregate does not hold exactly the clients named with it.")
        if contributors < min_clients:
            raise CohortError(
                f"The aggregate holds {contributors} clients' values, and min_clients is "
                f"{min_clients}, so it stays closed."
            )

    def seal(self, context: object, message: bytes, recipients: Sequence[str]) -> list[Payload]:
        party = self.party
        box, grants = sealing.seal(party.identity, party.roster, context, message, recipients)
        each = {name: Opaque("sealed", (grant,)) for name, grant in grants.items()}
        return [Opaque("sealed", (box,)), PerClient(each)]

    def unseal(self, context: object, box: Opaque, grant: Opaque) -> bytes:
        party = self.party
        return sealing.unseal(party.identity, party.roster, context, only(box), only(grant))


def parts(payload: Opaque, count: int) -> tuple[bytes, ...]:
    if not isinstance(payload, Opaque) or len(payload.parts) != count:
        raise CryptoError("A message does not have the parts that its place in the plan needs.")
    return payload.parts


def only(payload: Opaque) -> bytes:
    return parts(payload, 1)[0]


class Aggregator(abc.ABC):
    """The server's running aggregate, which takes each client's upload as it arrives."""

    @abc.abstractmethod
    def add(self, client: str, operands: Sequence[Any]) -> None: ...

    def add_group(self, clients: Sequence[str], operands: Sequence[Any]) -> None:
        """Takes the reply of one client, or of a Group with all of its clients' uploads."""
        if any(isinstance(operand, PartialSum) for operand in operands):
            return self.merge(len(clients), [operand.total for operand in operands])
        if len(clients) > 1 and not any(isinstance(o, (Rows, Uploads)) for o in operands):
            raise ExecutionError("A group sent one value for all of its clients.")
        for index, client in enumerate(clients):
            self.add(client, [own_part(operand, index) for operand in operands])

    def partial(self) -> list[Any]:
        """What another aggregator can `merge` in place of the uploads so far: one an operand."""
        raise ExecutionError("This aggregate has no partial sums.")

    def merge(self, count: int, totals: Sequence[Any]) -> None:
        raise ExecutionError("This aggregate takes no partial sums.")

    @abc.abstractmethod
    def finish(self, operands: Sequence[Any]) -> list[Any]: ...


def own_part(value: Any, index: int) -> Any:
    """What the client at `index` of a Group has of a value."""
    if isinstance(value, Rows):
        return value.array[index, ...]
    return value.each[index] if isinstance(value, Uploads) else value


# A command takes the frame, the action's target and its operands, and returns its results.
Command = Callable[..., Sequence[Any]]
_Function = TypeVar("_Function", bound=Command)
_COMMANDS: dict[tuple[str, Role], Command] = {}


def command(*roles: Role) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        _COMMANDS.update({(function.__name__, role): function for role in roles})
        return function

    return register


def command_for(name: str, role: Role) -> Command:
    if (name, role) not in _COMMANDS:
        raise ExecutionError(f"A {role.value} has no command named {name!r}.")
    return _COMMANDS[name, role]
