"""The commands of an encrypted sum."""

from __future__ import annotations

import collections
import functools
from collections.abc import Sequence
from typing import Any

from fedcomp.compiler.chains import SumSpec
from fedcomp.compiler.plan import Phase, Plan, Role
from fedcomp.core.errors import CryptoError
from fedcomp.core.values import Array
from fedcomp.crypto import bfv, sealing
from fedcomp.executors.commands.registry import Aggregator, Frame, command, only, parts
from fedcomp.executors.party import Party
from fedcomp.executors.protocol import Opaque, Payload


@command(Role.KEYHOLDER)
def make_sum_key(frame: Frame, spec: SumSpec) -> tuple[bfv.SecretKeys, Opaque]:
    return _key_pair(frame.party, spec.layout(frame.invited).key_spec)


def _key_pair(party: Party, key_spec: bfv.KeySpec) -> tuple[bfv.SecretKeys, Opaque]:
    def make() -> tuple[bfv.SecretKeys, Opaque]:
        keys = bfv.SecretKeys.generate(key_spec)
        signed = sealing.sign(
            party.identity, party.roster, ("sum key", key_spec), keys.public_bytes
        )
        return keys, Opaque("public key", (keys.public_bytes, signed))

    return party.toolbox.cached(("sum key", key_spec, party.roster), make)


def _public_keys(party: Party, layout: bfv.Layout, message: Opaque) -> bfv.PublicKeys:
    roster, key_spec = party.roster, layout.key_spec
    public, signature = parts(message, 2)

    def check_and_load() -> bfv.PublicKeys:
        sealing.verify(roster, ("sum key", key_spec), public, signature)
        return bfv.PublicKeys.load(key_spec, public)

    return party.toolbox.cached((key_spec, roster, public, signature), check_and_load)


@command(Role.CLIENT)
def encrypt_sum(frame: Frame, spec: SumSpec, public: Opaque, *values: Array) -> list[Opaque]:
    layout, toolbox = spec.layout(frame.invited), frame.party.toolbox
    keys = _public_keys(frame.party, layout, public)
    zeros = toolbox.zeros.stock_for(layout, keys)
    upload = bfv.encrypt(layout, keys, values, zeros=zeros, workers=toolbox.encryptors)
    return [Opaque("ciphertext", (upload,))]


def prepare_sums(plan: Plan, keyholder: Party, client: Party, invited: int) -> None:
    """Makes the keys and zeros of a plan's sums, for simulated clients that share a toolbox."""
    layouts = collections.Counter(
        action.target.layout(invited)
        for each in plan.rounds
        for action in each.phases[Phase.CLIENTS]
        if action.command == encrypt_sum.__name__
    )
    for layout, count in layouts.items():
        keys = _public_keys(client, layout, _key_pair(keyholder, layout.key_spec)[1])
        client.toolbox.zeros.stock_for(layout, keys, count * invited)
    client.toolbox.zeros.fill(lambda: False, client.toolbox.encryptors)


@command(Role.SERVER)
def start_sum(frame: Frame, spec: SumSpec, public: Opaque) -> list[Aggregator]:
    layout = spec.layout(frame.invited)
    return [_EncryptedSum(bfv.Accumulator(layout, _public_keys(frame.party, layout, public)))]


class _EncryptedSum(Aggregator):
    def __init__(self, accumulator: bfv.Accumulator) -> None:
        self._accumulator = accumulator

    def add(self, client: str, operands: Sequence[Opaque]) -> None:
        before = self._accumulator.count
        self._accumulator.add(only(operands[0]))
        if self._accumulator.count != before + 1:
            raise CryptoError(f"The upload of {client} claims to hold several clients' values.")

    def partial(self) -> list[bytes]:
        return [self._accumulator.to_bytes()]

    def merge(self, count: int, totals: Sequence[bytes]) -> None:
        before = self._accumulator.count
        self._accumulator.add(totals[0])
        if self._accumulator.count != before + count:
            raise CryptoError(f"A partial sum does not hold exactly its group's {count} clients.")

    def finish(self, operands: Sequence[Any]) -> list[Opaque]:
        masked, seed = self._accumulator.masked()
        return [Opaque("ciphertext", (masked,)), Opaque("mask seed", (seed,))]


@command(Role.KEYHOLDER)
def open_sum(
    frame: Frame,
    spec: SumSpec,
    keys: bfv.SecretKeys,
    total: Opaque,
    *,
    aggregate: str,
    min_clients: int,
) -> list[Opaque]:
    approve = functools.partial(frame.check_opening, min_clients=min_clients)
    opened = bfv.open_masked(spec.layout(frame.invited), keys, only(total), approve)
    return [Opaque("masked sum", (opened,))]


@command(Role.KEYHOLDER)
def seal_sum(frame: Frame, spec: SumSpec, opened: Opaque, *, aggregate: str) -> list[Payload]:
    context = ("sum", spec, frame.request.call.id, aggregate)
    return frame.seal(context, only(opened), frame.request.clients)


@command(Role.CLIENT)
def unseal_sum(
    frame: Frame, spec: SumSpec, box: Opaque, grant: Opaque, *, aggregate: str
) -> list[Opaque]:
    context = ("sum", spec, frame.request.call.id, aggregate)
    return [Opaque("masked sum", (frame.unseal(context, box, grant),))]


@command(Role.SERVER, Role.CLIENT)
def unmask(frame: Frame, spec: SumSpec, opened: Opaque, seed: Opaque) -> list[Array]:
    return bfv.unmask(spec.layout(frame.invited), only(opened), only(seed))
