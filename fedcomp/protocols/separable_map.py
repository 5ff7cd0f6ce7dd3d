"""Separable maps: a masked sum at the sites, and an inner product under the server's BFV key.

The sites upload their side of the form under masks, so the server holds G + M. Each key holder
multiplies its part of M by the server's encrypted weights h, in place of releasing it. The server
takes those products from <G + M, h>. docs/schemes.md gives the method.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

from fedcomp.core.errors import CryptoError, FormatError, PrivacyError
from fedcomp.core.formatting import counted, format_bytes
from fedcomp.core.values import Array
from fedcomp.crypto import separable
from fedcomp.crypto.bfv import products
from fedcomp.crypto.bfv.tiling import Sizes
from fedcomp.crypto.encoding import Lane, Packing, round_up_cohort
from fedcomp.crypto.masks import seeds, vectors
from fedcomp.crypto.masks.vectors import Shape, Vector
from fedcomp.plans import basic
from fedcomp.plans.command import CommandSet, Effect, Spec, command
from fedcomp.plans.frame import Frame
from fedcomp.plans.keyholders import split_by_keyholder
from fedcomp.plans.kinds import Kind, Tensors
from fedcomp.plans.party import PartyResources
from fedcomp.plans.payloads import Opaque
from fedcomp.plans.plan import Operand
from fedcomp.plans.roles import Phase, Role
from fedcomp.plans.schedule import Schedule
from fedcomp.protocols import masked_sum, masking
from fedcomp.protocols.chain import Chain, operands_of
from fedcomp.protocols.interface import Cost, EncryptedProtocol, Job

# The limits hold for a cohort of this size, so that the choice of scheme does not depend on one.
_CLIENTS_FOR_LIMITS = 1024
_MAX_MODULI = 48
_MAX_UPLOAD_WORDS = 2**24
_MAX_RESULTS = 2**16
_MAX_MESSAGE_BYTES = 2**29
_MAX_WORK = 2**17
_SECONDS_FOR_WORK, _SECONDS_FOR_KEYS = 2e-4, 0.01

SERVER_KEY = Kind("server's key", secret=True)
WEIGHTS = Kind("encrypted weights")
PRODUCTS = Kind("encrypted products")
_OWN = Tensors(lambda spec: spec.form.own_types)
_HIDDEN = Tensors(lambda spec: spec.form.hidden_types)
_RESULTS = Tensors(lambda spec: [result.type for result in spec.form.results])


class Layout(NamedTuple):
    """For one capacity. The masked upload has a lane for each modulus, with its own products."""

    shape: Shape
    lanes: tuple[products.Products, ...]

    @property
    def moduli(self) -> list[int]:
        return [lane.modulus for lane in self.lanes]

    def split(self, row: Array) -> tuple[list[Array], Array]:
        """Cuts a lane's words into the clients' side of each result, and the spare words."""
        shapes = [(each.stacks, each.rows, each.terms) for each in self.lanes[0].sizes]
        *parts, spare = np.split(row, np.cumsum([*map(math.prod, shapes)]))
        return [*map(np.reshape, parts, shapes)], spare


@attrs.frozen(eq=False, slots=False)
class SeparableSpec(Spec):
    """Only the party that compiled it has `separation`. Its plan holds the two programs."""

    form: separable.Form
    name: str = attrs.field(eq=False)
    separation: separable.Separation | None = attrs.field(default=None, eq=False)

    def __attrs_post_init__(self) -> None:
        sizes = [Sizes(*result.sizes) for result in self.form.results]
        count = len(separable.choose_moduli(self.form, _CLIENTS_FOR_LIMITS))
        words = count * sum(each.stacks * each.rows * each.terms for each in sizes)
        results = sum(each.results for each in sizes)
        fits = count <= _MAX_MODULI and words <= _MAX_UPLOAD_WORDS and results <= _MAX_RESULTS
        if fits:
            lane = self.layout(_CLIENTS_FOR_LIMITS).lanes[0]
            largest = max(lane.question_bytes, lane.answer_bytes)
            fits = count * largest <= _MAX_MESSAGE_BYTES and count * lane.work <= _MAX_WORK
        if not fits:
            raise separable.NotSeparableError(
                "its inner products would be too large. Use narrower bounds, or fewer results"
            )

    @property
    def protocol(self) -> CommandSet:  # type: ignore[override]
        return PROTOCOL

    @property
    def is_always_masked(self) -> bool:
        return True

    def layout(self, clients: int) -> Layout:
        return _layout(self.form, round_up_cohort(clients))

    def shape(self, clients: int, keyholders: int) -> Shape:
        return self.layout(clients).shape

    def __str__(self) -> str:
        what = "histograms or sums" if self.form.has_histogram else "sums"
        return f"{counted(self.layout(1).shape.lanes[0].slots, 'number')} ({what}, for {self.name})"


@functools.lru_cache(maxsize=64)
def _layout(form: separable.Form, capacity: int) -> Layout:
    sizes = tuple(Sizes(*result.sizes) for result in form.results)
    words = sum(each.stacks * each.rows * each.terms for each in sizes)
    moduli = separable.choose_moduli(form, capacity)
    # It has no fields, since its words are meant to wrap around.
    packing = Packing((), capacity, tuple(Lane(modulus, words) for modulus in moduli), ())
    return Layout(Shape.of(packing), tuple(products.Products(each, sizes) for each in moduli))


@command(
    Role.CLIENT,
    takes=[masked_sum.PUBLIC_KEYS.received, _OWN],
    gives=[masked_sum.UPLOAD],
    effects=Effect.UPLOADS,
    says=lambda spec: (
        f"masks {spec}. The server weighs their sum over the sites with hidden values, and if it "
        "cheats, it can read that whole sum"
    ),
)
def mask_factors(frame: Frame, spec: SeparableSpec, keys: Opaque, *values: Array) -> list[Opaque]:
    layout = spec.layout(frame.invited)
    fresh, sealed_seeds = masking.new_seeds(frame, layout.shape, keys.parts, for_sites=False)
    upload, start = Vector(layout.shape, vectors.Kind.MASKED), 0
    for result in spec.form.results:
        side = separable.clients_residues(result, values, layout.moduli)
        for lane, words in enumerate(side):
            upload.rows[lane][start : start + words.size] = words.reshape(-1)
        start += side[0].size
    upload.add_masks(fresh)
    return [masked_sum.UPLOAD.pack(upload.finish(1), *sealed_seeds)]


class _Question(NamedTuple):
    """What the server keeps of one lane."""

    asker: products.Asker
    weights: Sequence[Array]


@command(
    Role.SERVER,
    takes=[_HIDDEN],
    gives=[SERVER_KEY, WEIGHTS],
    says="encrypts its weights, under a key of its own for this call",
)
def encrypt_weights(frame: Frame, spec: SeparableSpec, *values: Array) -> list[Any]:
    layout = spec.layout(frame.invited)
    sides = [separable.hidden_residues(each, values, layout.moduli) for each in spec.form.results]
    pairs = zip(layout.lanes, zip(*sides, strict=True), strict=True)
    kept = [_Question(products.Asker(lane), weights) for lane, weights in pairs]
    return [kept, WEIGHTS.pack(*(asker.ask(weights) for asker, weights in kept))]


@command(
    Role.KEYHOLDER,
    takes=[masked_sum.CALL_KEY, masked_sum.SEEDS.received, WEIGHTS.received],
    gives=[PRODUCTS],
    effects=Effect.OPENS,
    every_keyholder=True,
    says="multiplies the sum of the cohort's masks by the server's encrypted weights",
)
def weigh_masks(
    frame: Frame, spec: SeparableSpec, key: seeds.CallKey, given: Opaque, weights: Opaque
) -> list[Opaque]:
    layout = spec.layout(frame.invited)
    questions = WEIGHTS.unpack(weights, len(layout.lanes))
    masks, for_sites = masking.cohort_masks(frame, layout.shape, key, given.parts)
    if for_sites:
        raise PrivacyError("The sites signed this sum for themselves, so it cannot be weighed.")
    parts = []
    for lane, question, row in zip(layout.lanes, questions, masks.rows, strict=True):
        values, spare = layout.split(row)
        parts += [products.answer(lane, question, values), spare.tobytes()]
    return [PRODUCTS.pack(*parts)]


@command(
    Role.SERVER,
    takes=[SERVER_KEY, masked_sum.TOTAL, PRODUCTS],
    gives=[_RESULTS],
    says="weighs the masked sum, and takes off the key holders' products",
)
def weigh_total(
    frame: Frame,
    spec: SeparableSpec,
    kept: Sequence[_Question],
    total: masked_sum.KeptTotal,
    answers: Opaque,
) -> list[Array]:
    layout = spec.layout(frame.invited)
    clients, rows = total.clients, total.rows
    replies = split_by_keyholder(PRODUCTS, answers, frame.keyholders, 2 * len(rows))
    by_lane = [
        _unmasked_products(layout, lane, kept[lane], row, [x[2 * lane :][:2] for x in replies])
        for lane, row in enumerate(rows)
    ]
    pairs = zip(spec.form.results, zip(*by_lane, strict=True), strict=True)
    label = f"The sum of the result of {spec.name}"
    return [
        separable.to_result(each, found, layout.moduli, clients, label) for each, found in pairs
    ]


def _unmasked_products(
    layout: Layout, lane: int, kept: _Question, row: Array, replies: Sequence[Sequence[bytes]]
) -> list[Array]:
    modulus = layout.moduli[lane]
    masked, spare = layout.split(row)
    pairs = zip(masked, kept.weights, strict=True)
    totals = [separable.inner_products(*pair, modulus).astype(np.int64) for pair in pairs]
    left = spare.astype(object)
    for answer, spare_masks in replies:
        if len(spare_masks) != spare.nbytes:
            raise CryptoError("A key holder's reply is damaged or incomplete.")
        left -= np.frombuffer(spare_masks, spare.dtype).astype(object)
        for total, product in zip(totals, kept.asker.read(answer), strict=True):
            total -= product.astype(np.int64)
    if (left % modulus).any():
        raise CryptoError(
            "The masks do not cancel: a key holder's reply is not that of these uploads."
        )
    return totals


class _SeparableMaps(EncryptedProtocol):
    name, title = "separable", "BFV inner products"
    commands = (
        masked_sum.make_mask_key,
        mask_factors,
        masked_sum.start_masked_sum,
        encrypt_weights,
        weigh_masks,
        weigh_total,
    )
    trust = (
        "In a separable map no client holds a key. If one key holder is honest, a server that "
        "cheats learns at most the whole cohort's histograms and sums that it weighs, and nothing "
        "finer. A histogram shows every value that some client has, though not whose it is.",
        "Only the server can read the hidden values. A key holder that cheats, and also sees the "
        "outcome, can learn something of them.",
    )
    keyholder_sees = (
        "Of a separable map a key holder sees only random seeds, ciphertexts under the server's "
        "key, and who took part."
    )
    hides_servers_values = True

    def spec_of(self, chain: Chain) -> SeparableSpec:
        each, dtypes = chain.each, chain.sum_dtypes
        assert each is not None
        assert dtypes is not None
        operands = [*chain.client_operands, *operands_of(each, each.inputs[1:])]
        roles, ranges = (tuple(getattr(x, name) for x in operands) for name in ("role", "range"))
        found = separable.separate(each.program, roles, ranges, dtypes)
        skipped = roles.count("client")  # The server's operands start after the clients' own.
        inputs = tuple(index - skipped for index in found.at_server.inputs)
        found = found._replace(at_server=found.at_server._replace(inputs=inputs))
        return SeparableSpec(found.form, each.program.name, found)

    def encode_spec(self, spec: SeparableSpec) -> tuple[Any, ...]:
        return spec.form.to_parts(), spec.name

    def decode_spec(self, parts: tuple[Any, ...]) -> SeparableSpec:
        match parts:
            case (tuple(form), str(name)):
                return SeparableSpec(separable.Form.from_parts(form), name)
        raise FormatError("It does not have the parts of a separable map.")

    def schedule(self, plan: Schedule, job: Job) -> Sequence[Operand]:
        spec, number = job.spec, job.round
        setup, keyholders = plan.turn(0, Phase.KEYHOLDER), plan.turn(number, Phase.KEYHOLDER)
        server, clients = plan.turn(number, Phase.PREPARE), plan.turn(number, Phase.CLIENTS)
        form, at_client, at_server = spec.separation
        key, public = setup.add(masked_sum.make_mask_key, spec)

        hidden = server.add(basic.run, at_server.program, *at_server.pick(job.before_sum))
        kept, weights = server.add(encrypt_weights, spec, *hidden[: len(form.hidden_types)])
        [running] = server.add(masked_sum.start_masked_sum, spec)
        public = server.send(setup.send(public))

        own = clients.add(basic.run, at_client.program, *at_client.pick(job.values))
        [upload] = clients.add(mask_factors, spec, public, *own[: len(form.own_types)])
        total, sealed_seeds = plan.fold(number, running, [clients.send(upload)])

        sent = map(plan.turn(number, Phase.FINISH).send, (sealed_seeds, weights))
        [answers] = keyholders.add(weigh_masks, spec, key, *sent, **job.opening)
        server = plan.turn(number + 1, Phase.PREPARE)
        return server.add(weigh_total, spec, kept, total, keyholders.send(answers))

    def largest_message(self, spec: Any, clients: int, keyholders: int, role: Role) -> int:
        layout = spec.layout(clients)
        if role is not Role.KEYHOLDER:
            return int(layout.shape.message_bytes)
        each = (max(lane.question_bytes, lane.answer_bytes) for lane in layout.lanes)
        return int(layout.shape.message_bytes + sum(each))

    def measure(self, spec: SeparableSpec, clients: int, resources: PartyResources) -> Cost:
        layout = spec.layout(clients)
        upload, lanes = layout.shape.message_bytes + seeds.MESSAGE_BYTES, layout.lanes
        sent = sum(lane.question_bytes for lane in lanes)
        margin = math.floor(-math.log2(sum(2.0**-lane.margin_bits for lane in lanes)))
        return Cost(
            upload,
            f"BFV inner products, with no bootstrap, because the map is separable. Each client "
            f"masks {spec}, in {counted(len(lanes), 'residue')}: {upload:,} bytes, however many "
            f"rows it has. Each key holder gets {format_bytes(sent)} of encrypted weights, and "
            f"floods its answer's noise with a margin of {margin} bits",
            errors=tuple(float(clients * result.error) for result in spec.form.results),
            seconds=sum(_SECONDS_FOR_KEYS + _SECONDS_FOR_WORK * lane.work for lane in lanes),
        )


PROTOCOL = _SeparableMaps()
