"""Sums under public-key BFV, with masks beneath it in a deployment. See docs/schemes.md.

The masks ride in extra parts of the same messages, so a plan is the same with them and without.
"""

from __future__ import annotations

import collections
import functools
import itertools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import attrs

from fedcomp.core.errors import CostWarning, CryptoError, PrivacyError
from fedcomp.core.structural import ADDED_LATER
from fedcomp.core.values import Array
from fedcomp.crypto import bfv, sealing
from fedcomp.crypto.encoding import Field, Summand
from fedcomp.crypto.masks import vectors
from fedcomp.crypto.masks.seeds import CallKey
from fedcomp.plans.aggregator import Aggregator
from fedcomp.plans.command import CommandSet, Effect, command
from fedcomp.plans.frame import Frame
from fedcomp.plans.kinds import Kind, Running
from fedcomp.plans.party import Party, Resource
from fedcomp.plans.payloads import Opaque, Payload
from fedcomp.plans.plan import Operand, Plan
from fedcomp.plans.roles import Phase, Role
from fedcomp.plans.schedule import Schedule
from fedcomp.protocols import masking, sealed
from fedcomp.protocols.interface import Cost, Job
from fedcomp.protocols.sums import SUMMANDS, TOTALS, SumProtocol, SumSpec, warn_if_unbounded

SECRET_KEY = Kind("secret key", secret=True)
PUBLIC_KEY = Kind("public key", public=True)
CIPHERTEXT = Kind("ciphertext")
MASKED_SUM = Kind("masked sum")
MASK_SEED = Kind("mask seed")

_BOUNDED_BYTES_A_VALUE = 16
_LARGE_UPLOAD = 4_000_000


@attrs.frozen(eq=False, slots=False)
class BfvSpec(SumSpec):
    # Sites have approved plans by digests that cover this name and the fields alone.
    stored_name = "SumSpec"
    protocol: CommandSet = attrs.field(eq=False)
    fields: tuple[Field, ...]
    noise: tuple[float, ...] = attrs.field(default=(), metadata=ADDED_LATER)
    is_tagged: bool = attrs.field(default=False, metadata=ADDED_LATER)

    def layout(self, clients: int, keyholders: int = 1) -> bfv.Layout:
        capacity = self.capacity(clients, keyholders)
        if capacity not in self._layouts:
            self._layouts[capacity] = bfv.choose_layout(self.summed_fields, capacity)
        return self._layouts[capacity]

    @functools.cached_property
    def _layouts(self) -> dict[int, bfv.Layout]:
        return {}  # Capacities are powers of two, so it stays small.


class Encryptors(Resource):
    """A client's worker processes, and the encrypted zeros that it made ahead."""

    def __init__(self, processes: int | None) -> None:
        self.workers, self.zeros = bfv.Workers(processes), bfv.Reserve()

    def prepare(self, should_stop: Callable[[], bool]) -> None:
        self.zeros.fill(should_stop, self.workers)

    def close(self) -> None:
        self.workers.close()
        self.zeros.clear()


def _layout(frame: Frame, spec: BfvSpec) -> bfv.Layout:
    return spec.layout(frame.invited, frame.keyholders)


def _is_masked(frame: Frame, spec: BfvSpec) -> bool:
    return frame.party.masks_every_sum or spec.is_always_masked


class _Secrets(NamedTuple):
    """Only the first key holder has BFV keys, and only a masked sum has a key for its seeds."""

    bfv_keys: bfv.SecretKeys | None
    call_key: CallKey | None


@command(
    Role.KEYHOLDER,
    gives=[SECRET_KEY, PUBLIC_KEY],
    every_keyholder=True,
    says="makes the keys of a sum",
)
def make_sum_key(frame: Frame, spec: BfvSpec) -> tuple[_Secrets, Opaque]:
    bfv_keys, call_key, parts = None, None, list[bytes]()
    if frame.party.name == frame.party.roster.keyholders[0].name:
        bfv_keys, public = _key_pair(frame.party, _layout(frame, spec).key_spec)
        parts += public.parts
    if _is_masked(frame, spec):
        call_key, signed = masking.call_key(frame)
        parts += signed
    return _Secrets(bfv_keys, call_key), PUBLIC_KEY.pack(*parts)


def _key_pair(party: Party, key_spec: bfv.KeySpec) -> tuple[bfv.SecretKeys, Opaque]:
    def make() -> tuple[bfv.SecretKeys, Opaque]:
        keys, purpose = bfv.SecretKeys.generate(key_spec), ("sum key", key_spec)
        signature = sealing.sign(party.identity, party.roster, purpose, keys.public_bytes)
        return keys, PUBLIC_KEY.pack(keys.public_bytes, signature)

    return party.resources.cached(("sum key", key_spec, party.roster), make)


def _public_keys(party: Party, layout: bfv.Layout, message: Opaque) -> bfv.PublicKeys:
    roster, key_spec = party.roster, layout.key_spec
    public, signature = PUBLIC_KEY.unpack(message, max(2, len(message.parts)))[:2]

    def check_and_load() -> bfv.PublicKeys:
        sealing.verify(roster.keyholders[0], roster, ("sum key", key_spec), public, signature)
        return bfv.PublicKeys.load(key_spec, public)

    return party.resources.cached((key_spec, roster, public, signature), check_and_load)


@command(
    Role.CLIENT,
    takes=[PUBLIC_KEY.received, SUMMANDS],
    gives=[CIPHERTEXT],
    effects=Effect.UPLOADS,
    rounds=True,
    says=lambda spec: f"encrypts {spec} for a sum, under the key holder's public key",
)
def encrypt_sum(frame: Frame, spec: BfvSpec, public: Opaque, *values: Summand) -> list[Opaque]:
    layout, encryptors = _layout(frame, spec), frame.party.resources.get(Encryptors)
    keys = _public_keys(frame.party, layout, public)
    seeds, sealed_seeds = list[bytes](), list[bytes]()
    if _is_masked(frame, spec):
        for_sites = frame.action.results[0] in _uploads_for_sites(frame.call.plan)
        seeds, sealed_seeds = masking.new_seeds(
            frame, layout.shape, public.parts[2:], for_sites=for_sites
        )
    zeros, summands = (
        encryptors.zeros.stock_for(layout, keys),
        masking.summands(frame, spec, values),
    )
    upload = bfv.encrypt(
        layout, keys, summands, zeros=zeros, workers=encryptors.workers, seeds=seeds
    )
    return [CIPHERTEXT.pack(upload, *sealed_seeds)]


def _uploads_for_sites(view: Plan) -> set[str]:
    """The uploads whose sums the sites will unseal, and so the server must not read.

    An upload does not name its sum, and adding that would change approved fingerprints. But a
    plan numbers its values in the order that it made them, one sum after another.
    """
    steps = (
        action for _, _, action in view.actions() if action.command in (encrypt_sum, unseal_sum)
    )
    in_order = sorted(steps, key=lambda action: (len(action.results[0]), action.results[0]))
    hidden = {
        upload.results[0]
        for upload, then in itertools.pairwise(in_order)
        if (upload.command, then.command) == (encrypt_sum, unseal_sum)
        and upload.target == then.target
    }
    if len(hidden) != sum(action.command == unseal_sum for action in in_order):
        raise PrivacyError("The plan's numbering does not show which sum it hides from the server.")
    return hidden


@command(
    Role.SERVER,
    takes=[PUBLIC_KEY],
    gives=[Running([CIPHERTEXT], [CIPHERTEXT, MASK_SEED])],
    effects=Effect.MERGES,
    says="starts a sum of ciphertexts",
)
def start_sum(frame: Frame, spec: BfvSpec, public: Opaque) -> list[Aggregator]:
    layout = _layout(frame, spec)
    accumulator = bfv.Accumulator(layout, _public_keys(frame.party, layout, public))
    return [
        _EncryptedSum(accumulator, masking.SealedSeeds(frame) if _is_masked(frame, spec) else None)
    ]


class _EncryptedSum(Aggregator):
    def __init__(self, accumulator: bfv.Accumulator, seeds: masking.SealedSeeds | None) -> None:
        self._accumulator, self._seeds = accumulator, seeds

    def add(self, client: str, upload: Sequence[Opaque]) -> None:
        expected = len(self._seeds.keyholders) if self._seeds else 0
        ciphertext, *sealed_seeds = CIPHERTEXT.unpack(upload[0], 1 + expected)
        self._add(1, ciphertext, f"The upload of {client} claims to hold several clients' values.")
        if self._seeds:
            self._seeds.add(sealed_seeds)

    def partial(self) -> list[Any]:
        return [
            (self._accumulator.to_bytes(), dict(self._seeds.by_keyholder) if self._seeds else {})
        ]

    def merge(self, count: int, totals: Sequence[Any]) -> None:
        ciphertext, sealed_seeds = totals[0]
        self._add(
            count, ciphertext, f"A partial sum does not hold exactly its group's {count} clients."
        )
        if self._seeds:
            self._seeds.merge(sealed_seeds)

    def finish(self, last: Sequence[Any]) -> list[Payload]:
        masked, seed = self._accumulator.masked()
        total = self._seeds.messages(CIPHERTEXT, masked) if self._seeds else CIPHERTEXT.pack(masked)
        return [total, MASK_SEED.pack(seed)]

    def _add(self, count: int, ciphertext: bytes, if_miscounted: str) -> None:
        before = self._accumulator.count
        self._accumulator.add(ciphertext)
        if self._accumulator.count != before + count:
            raise CryptoError(if_miscounted)


def _add_release(
    spec: BfvSpec, invited: int, keyholders: int, so_far: Opaque, new: Opaque
) -> Opaque:
    """Keeps what the first key holder decrypted, and the others' releases."""
    shape = spec.layout(invited, keyholders).shape
    releases = vectors.fold_releases(shape, [*so_far.parts[1:], *MASKED_SUM.unpack(new)])
    return MASKED_SUM.pack(*so_far.parts[:1], *releases)


@command(
    Role.KEYHOLDER,
    takes=[SECRET_KEY, CIPHERTEXT.received],
    gives=[MASKED_SUM],
    effects=Effect.OPENS,
    every_keyholder=True,
    join=_add_release,
    says="releases the cohort's masks, and decrypts a sum that the server has masked",
)
def open_sum(frame: Frame, spec: BfvSpec, secrets: _Secrets, given: Opaque) -> list[Any]:
    layout, approve = _layout(frame, spec), frame.check_contributors
    if secrets.call_key is None:
        assert secrets.bfv_keys is not None
        [total] = CIPHERTEXT.unpack(given)
        return [MASKED_SUM.pack(bfv.open_masked(layout, secrets.bfv_keys, total, approve))]
    sealed_seeds = given.parts[1:] if secrets.bfv_keys else given.parts
    masks, for_sites = masking.release(frame, spec, layout.shape, secrets.call_key, sealed_seeds)
    if secrets.bfv_keys:
        message = bfv.open_masked(layout, secrets.bfv_keys, given.parts[0], approve, masks.rows)
    else:
        message = masks.finish(len(frame.cohort))
    return [masking.addressed(MASKED_SUM, message, for_sites=for_sites)]


@command(
    Role.KEYHOLDER,
    takes=[MASKED_SUM],
    gives=sealed.BOX_AND_GRANTS,
    keywords={"aggregate": str},
    every_keyholder=True,
    says="seals its part of a masked sum to the clients",
)
def seal_sum(frame: Frame, spec: BfvSpec, opened: Any) -> list[Payload]:
    is_masked = _is_masked(frame, spec)
    message = masking.message_to_seal(opened) if is_masked else MASKED_SUM.unpack(opened)[0]
    return sealed.seal(frame, sealed.purpose_of_sum(frame), message, frame.cohort)


@command(
    Role.CLIENT,
    takes=sealed.BOX_AND_GRANT,
    gives=[MASKED_SUM],
    keywords={"aggregate": str},
    says="unseals a masked sum, which the server cannot read",
)
def unseal_sum(frame: Frame, spec: BfvSpec, boxes: Opaque, grants: Opaque) -> list[Opaque]:
    purpose = sealed.purpose_of_sum(frame)
    return [MASKED_SUM.pack(*sealed.unseal(frame, purpose, boxes, grants, frame.keyholders))]


@command(
    Role.SERVER,
    Role.CLIENT,
    takes=[MASKED_SUM, MASK_SEED.received],
    gives=[TOTALS],
    says=lambda spec: f"takes the masks off the sum of {spec}",
)
def unmask(frame: Frame, spec: BfvSpec, opened: Opaque, seed: Opaque) -> list[Array]:
    layout = _layout(frame, spec)
    decrypted, *releases = MASKED_SUM.unpack(opened, max(1, len(opened.parts)))
    rows, clients = bfv.without_servers_mask(layout, decrypted, *MASK_SEED.unpack(seed))
    if _is_masked(frame, spec):
        vectors.subtract_releases(layout.shape, rows, clients, releases)
    return masking.read_totals(frame, spec, layout.shape, rows, clients)


class _BfvSums(SumProtocol):
    name, title = "bfv", "BFV"
    commands = (make_sum_key, start_sum, encrypt_sum, open_sum, seal_sum, unseal_sum, unmask)
    spec_class = BfvSpec
    trust = (
        f"In a deployment, sites mask each BFV sum for every key holder. {masking.TRUST}",
        "Under BFV, a server that colludes with clients learns only the others' sum.",
    )
    keyholder_sees = (
        "Of a BFV sum the key holder decrypts only random numbers: the server masks it."
    )
    opens_to_clients = can_mask = uses_every_core = True

    def schedule(self, plan: Schedule, job: Job) -> Sequence[Operand]:
        spec, number = job.spec, job.round
        setup, keyholders = plan.turn(0, Phase.KEYHOLDER), plan.turn(number, Phase.KEYHOLDER)
        server, clients = plan.turn(number, Phase.PREPARE), plan.turn(number, Phase.CLIENTS)
        secret, public = setup.add(make_sum_key, spec)
        public = setup.send(public)
        [running] = server.add(start_sum, spec, public)
        [upload] = clients.add(encrypt_sum, spec, server.send(public), *job.values)
        total, seed = plan.fold(number, running, [clients.send(upload)])
        total = plan.turn(number, Phase.FINISH).send(total)
        [opened] = keyholders.add(open_sum, spec, secret, total, **job.opening)
        server, clients = plan.turn(number + 1, Phase.PREPARE), plan.turn(number + 1, Phase.CLIENTS)
        if not job.to_clients:
            return server.add(unmask, spec, keyholders.send(opened), seed)
        parts = keyholders.add(seal_sum, spec, opened, aggregate=job.name)
        parts, seed = sealed.relay(plan, parts, number, number + 1), server.send(seed)
        [opened] = clients.add(unseal_sum, spec, *parts, aggregate=job.name)
        return clients.add(unmask, spec, opened, seed)

    def cost(self, spec: BfvSpec, clients: int) -> Cost:
        layout = spec.layout(clients)
        return Cost(
            layout.upload_bytes,
            layout.describe(),
            failure_probability=layout.failure_probability,
            failure_unit="a ciphertext",
        )

    def largest_message(self, spec: BfvSpec, clients: int, keyholders: int, role: Role) -> int:
        layout = spec.layout(clients, keyholders)
        if role is Role.CLIENT:
            return layout.upload_bytes
        # A public key is a ciphertext under one more prime. A word takes at most 8 bytes.
        public_key = 3 * sum(each.ciphertext_bytes for each in layout.key_spec)
        return max(public_key, 8 * sum(layout.shape.words))

    def check(self, spec: BfvSpec, clients: int) -> None:
        upload = spec.layout(clients).upload_bytes
        if not warn_if_unbounded(spec, upload, _BOUNDED_BYTES_A_VALUE) and upload > _LARGE_UPLOAD:
            warnings.warn(
                f"A BFV sum of {spec.size:,} values uploads {upload / 1e6:,.1f} MB a client. "
                'With Encryption(sums="masks") it takes a fraction of the time, and fewer bytes.',
                CostWarning,
                stacklevel=2,
            )

    def prepare(self, plan: Plan, keyholder: Party, client: Party, invited: int) -> None:
        encryptors = client.resources.get(Encryptors)
        uploads = (action for _, _, action in plan.actions() if action.command == encrypt_sum)
        keyholders = len(client.roster.keyholders)
        layouts = collections.Counter(a.target.layout(invited, keyholders) for a in uploads)
        for layout, count in layouts.items():
            keys = _public_keys(client, layout, _key_pair(keyholder, layout.key_spec)[1])
            encryptors.zeros.stock_for(layout, keys, count * invited)
        encryptors.prepare(lambda: False)


PROTOCOL = _BfvSums()
