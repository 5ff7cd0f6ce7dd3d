"""Sums under masks alone: the fast path. docs/schemes.md gives the method."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import attrs

from fedcomp.core.errors import CryptoError, FormatError
from fedcomp.core.formatting import counted
from fedcomp.core.values import Array
from fedcomp.crypto import encoding
from fedcomp.crypto.encoding import Summand
from fedcomp.crypto.masks import seeds, vectors
from fedcomp.crypto.masks.layout import choose_packing
from fedcomp.crypto.masks.vectors import Shape, Vector
from fedcomp.plans.aggregator import Aggregator
from fedcomp.plans.command import Effect, command
from fedcomp.plans.frame import Frame
from fedcomp.plans.kinds import Kind, Running
from fedcomp.plans.payloads import Opaque, Payload
from fedcomp.plans.plan import Operand
from fedcomp.plans.roles import Phase, Role
from fedcomp.plans.schedule import Schedule
from fedcomp.protocols import masking, sealed
from fedcomp.protocols.chain import Chain
from fedcomp.protocols.interface import Cost, Job
from fedcomp.protocols.sums import SUMMANDS, TOTALS, SumProtocol, SumSpec, warn_if_unbounded

CALL_KEY = Kind("secret key", secret=True)
PUBLIC_KEYS = Kind("mask key", public=True)
UPLOAD = Kind("masked upload")
TOTAL = Kind("masked total")
SEEDS = Kind("sealed seeds")
RELEASE = Kind("release")


@attrs.frozen(eq=False, slots=False)
class MaskedSpec(SumSpec):
    to_clients: bool = attrs.field(default=False, kw_only=True)

    @property
    def is_always_masked(self) -> bool:
        return True

    def shape(self, clients: int, keyholders: int) -> Shape:
        capacity = self.capacity(clients, keyholders)
        if capacity not in self._shapes:
            self._shapes[capacity] = Shape.of(choose_packing(self.summed_fields, capacity))
        return self._shapes[capacity]

    @functools.cached_property
    def _shapes(self) -> dict[int, Shape]:
        return {}  # Capacities are powers of two, so it stays small.


def _shape(frame: Frame, spec: MaskedSpec) -> Shape:
    return spec.shape(frame.invited, frame.keyholders)


@command(
    Role.KEYHOLDER,
    gives=[CALL_KEY, PUBLIC_KEYS],
    every_keyholder=True,
    says="makes a key for this call, to which sites seal their seeds",
)
def make_mask_key(frame: Frame, spec: MaskedSpec) -> list[Any]:
    key, public = masking.call_key(frame)
    return [key, PUBLIC_KEYS.pack(*public)]


def _describe_upload(spec: MaskedSpec) -> str:
    readers = "the sites" if spec.to_clients else "the server"
    return f"masks {spec} for a sum that {readers} will read, with a seed for each key holder"


@command(
    Role.CLIENT,
    takes=[PUBLIC_KEYS.received, SUMMANDS],
    gives=[UPLOAD],
    effects=Effect.UPLOADS,
    rounds=True,
    says=_describe_upload,
)
def mask_sum(frame: Frame, spec: MaskedSpec, keys: Opaque, *values: Summand) -> list[Opaque]:
    shape = _shape(frame, spec)
    fresh, sealed_seeds = masking.new_seeds(frame, shape, keys.parts, for_sites=spec.to_clients)
    upload = Vector(shape, vectors.Kind.MASKED)
    encoding.encode(shape.packing, masking.summands(frame, spec, values), out=upload.rows)
    upload.add_masks(fresh)
    return [UPLOAD.pack(upload.finish(1), *sealed_seeds)]


@command(
    Role.SERVER,
    gives=[Running([UPLOAD], [TOTAL, SEEDS])],
    effects=Effect.MERGES,
    says="starts a sum of masked uploads",
)
def start_masked_sum(frame: Frame, spec: MaskedSpec) -> list[Aggregator]:
    is_sent = isinstance(spec, MaskedSpec) and spec.to_clients
    return [_MaskedSum(_shape(frame, spec), masking.SealedSeeds(frame), is_sent=is_sent)]


@attrs.frozen(eq=False, repr=False)
class KeptTotal:
    """A masked total that stays at the server, and so is never made into a message."""

    clients: int
    rows: Sequence[Array]


class _MaskedSum(Aggregator):
    def __init__(self, shape: Shape, sealed_seeds: masking.SealedSeeds, *, is_sent: bool) -> None:
        self._shape, self._seeds, self._is_sent = shape, sealed_seeds, is_sent
        self._total, self._count = Vector(shape, vectors.Kind.MASKED), 0

    def add(self, client: str, upload: Sequence[Opaque]) -> None:
        message, *sealed_seeds = UPLOAD.unpack(upload[0], 1 + len(self._seeds.keyholders))
        self._add(1, message, f"The upload of {client} claims to hold several clients' values.")
        self._seeds.add(sealed_seeds)

    def partial(self) -> list[Any]:
        return [(self._total.finish(self._count), dict(self._seeds.by_keyholder))]

    def merge(self, count: int, totals: Sequence[Any]) -> None:
        message, sealed_seeds = totals[0]
        self._add(count, message, f"A partial sum does not hold its group's {count} clients.")
        self._seeds.merge(sealed_seeds)

    def finish(self, last: Sequence[Any]) -> list[Any]:
        sealed_seeds = self._seeds.messages(SEEDS)
        if self._is_sent:
            return [TOTAL.pack(self._total.finish(self._count)), sealed_seeds]
        return [KeptTotal(self._count, self._total.rows), sealed_seeds]

    def _add(self, count: int, message: bytes, if_miscounted: str) -> None:
        contributors, rows = self._shape.read(vectors.Kind.MASKED, message)
        if contributors != count:
            raise CryptoError(if_miscounted)
        self._total.add(rows)
        self._count += count


def _add_releases(
    spec: MaskedSpec, invited: int, keyholders: int, first: Opaque, second: Opaque
) -> Opaque:
    releases = (*first.parts, *RELEASE.unpack(second))
    return RELEASE.pack(*vectors.fold_releases(spec.shape(invited, keyholders), releases))


@command(
    Role.KEYHOLDER,
    takes=[CALL_KEY, SEEDS.received],
    gives=[RELEASE],
    effects=Effect.OPENS,
    every_keyholder=True,
    join=_add_releases,
    says="releases the sum of the cohort's masks",
)
def release_masks(frame: Frame, spec: MaskedSpec, key: seeds.CallKey, given: Opaque) -> list[Any]:
    masks, for_sites = masking.release(frame, spec, _shape(frame, spec), key, given.parts)
    return [masking.addressed(RELEASE, masks.finish(len(frame.cohort)), for_sites=for_sites)]


@command(
    Role.KEYHOLDER,
    takes=[RELEASE],
    gives=sealed.BOX_AND_GRANTS,
    keywords={"aggregate": str},
    every_keyholder=True,
    says="seals its release to the clients",
)
def seal_release(frame: Frame, spec: MaskedSpec, release: Any) -> list[Payload]:
    message = masking.message_to_seal(release)
    return sealed.seal(frame, sealed.purpose_of_sum(frame), message, frame.cohort)


@command(
    Role.CLIENT,
    takes=sealed.BOX_AND_GRANT,
    gives=[RELEASE],
    keywords={"aggregate": str},
    says="unseals the key holders' releases, which the server cannot read",
)
def unseal_releases(frame: Frame, spec: MaskedSpec, boxes: Opaque, grants: Opaque) -> list[Opaque]:
    purpose = sealed.purpose_of_sum(frame)
    return [RELEASE.pack(*sealed.unseal(frame, purpose, boxes, grants, frame.keyholders))]


@command(
    Role.SERVER,
    Role.CLIENT,
    takes=[TOTAL.received, RELEASE],
    gives=[TOTALS],
    says=lambda spec: f"takes the masks off the sum of {spec}",
)
def unmask_total(
    frame: Frame, spec: MaskedSpec, total: Opaque | KeptTotal, releases: Opaque
) -> list[Array]:
    shape = _shape(frame, spec)
    if isinstance(total, KeptTotal):
        clients, rows = total.clients, total.rows
    else:
        clients, masked = shape.read(vectors.Kind.MASKED, *TOTAL.unpack(total))
        rows = [row.copy() for row in masked]
    vectors.subtract_releases(shape, rows, clients, releases.parts)
    return masking.read_totals(frame, spec, shape, rows, clients)


class _MaskedSums(SumProtocol):
    name = title = "masks"
    commands = (
        make_mask_key,
        mask_sum,
        start_masked_sum,
        release_masks,
        seal_release,
        unseal_releases,
        unmask_total,
    )
    spec_class = MaskedSpec
    trust = (
        f"Masks are a stream cipher, not FHE. {masking.TRUST}",
        "Under masks, a server that colludes with clients learns only the others' sum.",
    )
    keyholder_sees = "Of a sum under masks a key holder sees only random seeds, and who took part."
    opens_to_clients = can_mask = True

    def spec_of(self, chain: Chain) -> SumSpec:
        plain = super().spec_of(chain)
        return MaskedSpec(self, plain.fields, plain.noise, to_clients=chain.goes_to_clients)

    def encode_spec(self, spec: Any) -> tuple[Any, ...]:
        return (spec.to_clients, super().encode_spec(spec))

    def decode_spec(self, parts: tuple[Any, ...]) -> SumSpec:
        match parts:
            case (bool(to_clients), tuple(rest)):
                plain = super().decode_spec(rest)
                return MaskedSpec(
                    self, plain.fields, plain.noise, plain.is_tagged, to_clients=to_clients
                )
        raise FormatError("It does not have the parts of a sum under masks.")

    def schedule(self, plan: Schedule, job: Job) -> Sequence[Operand]:
        spec, number = job.spec, job.round
        setup, keyholders = plan.turn(0, Phase.KEYHOLDER), plan.turn(number, Phase.KEYHOLDER)
        server, clients = plan.turn(number, Phase.PREPARE), plan.turn(number, Phase.CLIENTS)
        key, public = setup.add(make_mask_key, spec)
        [running] = server.add(start_masked_sum, spec)
        [upload] = clients.add(mask_sum, spec, server.send(setup.send(public)), *job.values)
        total, sealed_seeds = plan.fold(number, running, [clients.send(upload)])
        sealed_seeds = plan.turn(number, Phase.FINISH).send(sealed_seeds)
        [release] = keyholders.add(release_masks, spec, key, sealed_seeds, **job.opening)
        server, clients = plan.turn(number + 1, Phase.PREPARE), plan.turn(number + 1, Phase.CLIENTS)
        if not job.to_clients:
            return server.add(unmask_total, spec, total, keyholders.send(release))
        parts = keyholders.add(seal_release, spec, release, aggregate=job.name)
        parts = sealed.relay(plan, parts, number, number + 1)
        [releases] = clients.add(unseal_releases, spec, *parts, aggregate=job.name)
        return clients.add(unmask_total, spec, server.send(total), releases)

    def check(self, spec: MaskedSpec, clients: int) -> None:
        warn_if_unbounded(spec, self.cost(spec, clients).upload_bytes, bounded_bytes_a_value=4)

    def largest_message(self, spec: MaskedSpec, clients: int, keyholders: int, role: Role) -> int:
        return spec.shape(clients, keyholders).message_bytes

    def cost(self, spec: MaskedSpec, clients: int) -> Cost:
        shape = spec.shape(clients, keyholders=1)
        bits = sorted({8 * lane.dtype.itemsize for lane in shape.lanes})
        return Cost(
            shape.message_bytes + seeds.MESSAGE_BYTES,
            f"AES-256 masks on {counted(spec.size, 'value')}, in words of "
            f"{' and '.join(map(str, bits))} bits: {shape.message_bytes:,} bytes a client and "
            f"{seeds.MESSAGE_BYTES:,} more for each key holder, for up to "
            f"{shape.packing.capacity:,} clients",
        )


PROTOCOL = _MaskedSums()
