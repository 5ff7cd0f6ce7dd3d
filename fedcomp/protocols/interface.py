"""What the compiler, `explain`, the file format and a deployment ask of a protocol."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import Any

import attrs

from fedcomp.plans.command import CommandSet
from fedcomp.plans.party import Party, PartyResources
from fedcomp.plans.plan import Operand, Plan
from fedcomp.plans.roles import Role
from fedcomp.plans.schedule import Schedule
from fedcomp.protocols.chain import Chain


@attrs.frozen(kw_only=True)
class Job:
    """One aggregate to schedule. The clients have their `values` in round `round`."""

    spec: Any
    round: int
    values: Sequence[Operand]
    name: str = ""
    min_clients: int = 0
    # The clients read the result, and the server must not.
    to_clients: bool = False
    # The server's operands of the maps before and after the sum, and when it has the latter.
    before_sum: Sequence[Operand] = ()
    after_sum: Sequence[Operand] = ()
    last_round: int = 0

    @property
    def opening(self) -> dict[str, Any]:
        """The keyword arguments of a command that OPENS this aggregate."""
        return {"aggregate": self.name, "min_clients": self.min_clients}


@attrs.frozen
class Cost:
    """For one aggregate and cohort. `errors` bounds what approximation adds to each result."""

    upload_bytes: int
    description: str
    # None for a scheme that cannot fail by chance.
    failure_probability: float | None = attrs.field(default=None, kw_only=True)
    failure_unit: str = attrs.field(default="a call", kw_only=True)
    errors: tuple[float, ...] | None = attrs.field(default=None, kw_only=True)
    bootstraps: int = attrs.field(default=0, kw_only=True)
    key_bytes: int = attrs.field(default=0, kw_only=True)
    # An estimate of the server's CPU time, where that is what a call takes.
    seconds: float = attrs.field(default=0.0, kw_only=True)
    # A client uploads `upload_bytes` for each block of so many rows. Zero if it has no blocks.
    block_rows: int = attrs.field(default=0, kw_only=True)


class Protocol(CommandSet, abc.ABC):
    """One way to get an aggregate from the clients: its commands, and the order to run them in."""

    @abc.abstractmethod
    def schedule(self, plan: Schedule, job: Job) -> Sequence[Operand]:
        """Adds the job's actions, and returns its results. They are used from the next round."""


class EncryptedProtocol(Protocol):
    """`name` is what policies and types call it, and `title` is for people."""

    title: str
    # What must be trusted, in sentences for `explain`.
    trust: Sequence[str]
    # What a key holder sees of an aggregate that it opens. None means the result itself.
    keyholder_sees: str | None = None
    # It evaluates programs on ciphertexts, under a key that every client holds. Such keys take
    # seconds to make, so they serve many calls, and a result may wait for a later round.
    runs_maps = False
    # What the clients give or get depends on values that the server keeps from them, so a server
    # that cheats can learn more than the plan shows. A site must allow `encrypted_maps`.
    hides_servers_values = False
    # It can open a result to the clients, past the server, as `hide_sums` needs.
    opens_to_clients = False
    # Its sums lie under the key holders' masks, and so can carry privacy noise, or serve a run.
    can_mask = False
    # One client's upload keeps every core busy, so simulated clients gain nothing from threads.
    uses_every_core = False

    @abc.abstractmethod
    def spec_of(self, chain: Chain) -> Any:
        """Returns the Spec that is the target of the chain's commands."""

    @abc.abstractmethod
    def encode_spec(self, spec: Any) -> tuple[Any, ...]:
        """As nested tuples of numbers, text, dtypes, ranges, types and tensor programs."""

    @abc.abstractmethod
    def decode_spec(self, parts: tuple[Any, ...]) -> Any:
        """Undoes `encode_spec`. The parts come from another party, so it must check them."""

    @abc.abstractmethod
    def measure(self, spec: Any, clients: int, resources: PartyResources) -> Cost: ...

    @abc.abstractmethod
    def largest_message(self, spec: Any, clients: int, keyholders: int, role: Role) -> int:
        """The bytes of the largest value that a client, or a key holder, makes for `spec`.

        A deployment adds a few kB for each party. It reads no larger reply, and a party declines
        a plan whose messages would not fit its memory.
        """

    def check(self, spec: Any, clients: int) -> None:
        """Raises CompileError if it cannot run `spec` for so many clients, and warns of costs."""

    def prepare(self, plan: Plan, keyholder: Party, client: Party, invited: int) -> None:
        """Does the part of a call that needs no data, for simulated clients that share a party."""


def protocols_of(plan: Plan) -> list[EncryptedProtocol]:
    found = {spec.protocol.name: spec.protocol for spec in plan.specs}
    return [protocol for protocol in found.values() if isinstance(protocol, EncryptedProtocol)]
