"""Holds a study or a job to its approval, for as long as it runs at a site."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Generic, TypeVar

import attrs

from fedcomp.analytics.engine import summing
from fedcomp.approval.checks import Proposal, data_name, kind_of, tables_of
from fedcomp.core.errors import FedcompError, PrivacyError
from fedcomp.core.structural import digest_of
from fedcomp.deployment.messages import Refusal, RefusedError, refusing_as
from fedcomp.deployment.trust.approvals import Approvals, RunApproval
from fedcomp.deployment.trust.kit import Kit
from fedcomp.deployment.trust.pins import Pins
from fedcomp.deployment.trust.policy import SitePolicy
from fedcomp.plans.plan import Plan

_P = TypeVar("_P", bound=Proposal)
_A = TypeVar("_A", bound=RunApproval)


def not_approved(asked: Proposal) -> RefusedError:
    files = " ".join(f"{name}=FILE" for name in (asked.data, *tables_of(asked)))
    return RefusedError(
        f"The {kind_of(asked)} {asked.title or 'with no title'!r} is not approved. To read it, "
        f"run: fedcomp review KIT {asked.digest[:12]} --data {files}",
        Refusal.NOT_APPROVED,
    )


@attrs.define(eq=False)
class UnderApproval(Generic[_P, _A]):
    """The approval is None only for a study, at a site that requires none."""

    _kit: Kit
    _policy: SitePolicy
    _proposal: _P
    _approval: _A | None
    _sums: str | None
    _data_at_start: bytes | None = attrs.field(default=None, init=False)

    @property
    def digest(self) -> str:
        return self._proposal.digest

    @property
    def sites(self) -> tuple[str, ...]:
        return self._proposal.sites

    @property
    def data_name(self) -> str:
        return data_name(self._proposal)

    @property
    def kind(self) -> str:
        return kind_of(self._proposal)

    @property
    def tables(self) -> Sequence[str]:
        return tables_of(self._proposal)

    @property
    def _min_rows(self) -> int:
        return self._policy.min_rows or (self._approval.default_min_rows if self._approval else 1)

    def commit_to(self, data: bytes) -> bytes:
        salt = self._approval.salt if self._approval else self._kit.salt.hex()
        return bytes.fromhex(RunApproval.commit_to_rows(salt, data, self._min_rows))

    def check_in_force(self, data: bytes) -> None:
        if approval := self._approval:
            if Approvals(self._kit.folder).find(type(approval), approval.fingerprint) != approval:
                withdrawn = (
                    f"The approval of the {approval.kind} {approval.fingerprint} was withdrawn."
                )
                raise RefusedError(withdrawn, Refusal.NOT_APPROVED)
            with refusing_as(Refusal.EXPIRED):
                approval.check_in_force()
            with refusing_as(Refusal.DATA_CHANGED):
                approval.check_data(data)
        self._data_at_start = self._data_at_start or data
        if data != self._data_at_start:
            changed = f"The data set {self.data_name!r} changed during the run."
            raise RefusedError(changed, Refusal.DATA_CHANGED)

    def _checked(self, commitments: Mapping[str, bytes]) -> str:
        """Returns a digest that changes when any site's data or min_rows does."""
        self._ask_pins(Pins.check, commitments)
        return digest_of(tuple(sorted(commitments.items()))).hex()

    def pin(self, commitments: Mapping[str, bytes]) -> None:
        self._ask_pins(Pins.pin, commitments)

    def _ask_pins(self, method: Callable[..., object], commitments: Mapping[str, bytes]) -> None:
        if self._approval:
            with refusing_as(Refusal.APPROVE_AGAIN):
                in_hex = {site: each.hex() for site, each in commitments.items()}
                method(Pins(self._kit.folder), self._approval, in_hex)


def plan_of_sum(length: int, min_clients: int, sums: str | None) -> Plan:
    try:
        plan: Plan = summing.plan_of_sum(length, min_clients, sums)
    except FedcompError as error:
        raise PrivacyError(f"A run's sums cannot be made that way. {error.message}") from None
    return plan
