"""`federated_select` as private information retrieval: the server does not learn the keys.

A client encrypts a 1 at each of its keys, under a BFV key of its own. The server multiplies that by
its whole table, and the client decrypts its rows. No key holder takes part.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from fedcomp.core.errors import BoundsError, CryptoError, FormatError, InvalidValueError
from fedcomp.core.formatting import format_bytes
from fedcomp.core.types import SequenceType, TensorType, leaf_types, tensor_types
from fedcomp.core.values import Array, Leaf
from fedcomp.crypto.bfv import products
from fedcomp.crypto.bfv.tiling import Sizes
from fedcomp.local.composite import Lookup
from fedcomp.plans.aggregator import Aggregator
from fedcomp.plans.command import CommandSet, Effect, Spec, command
from fedcomp.plans.frame import Frame
from fedcomp.plans.kinds import Kind, Running, Tensors
from fedcomp.plans.party import PartyResources
from fedcomp.plans.payloads import Opaque, Payload, PerParty
from fedcomp.plans.plan import Operand
from fedcomp.plans.roles import Phase, Role
from fedcomp.plans.schedule import Schedule
from fedcomp.protocols import clear, select_rows
from fedcomp.protocols.interface import Cost, EncryptedProtocol, Job

_MODULUS = 2**32
_MAX_MESSAGE_BYTES = 2**28
_LEAST_BYTES_A_WORD = 24
_COUNT, _TABLE_SIZE = struct.Struct("<I"), struct.Struct("<II")

TABLE_SIZE = Kind("size of the table", public=True)
# It is bytes, so that Dask can keep it between rounds. Only an upload's results can leave a client.
CLIENT_KEY = Kind("client's key")
KEYS = Kind("encrypted keys")
ROWS = Kind("encrypted rows", for_one_client=True)
_ASKING = [CLIENT_KEY, TABLE_SIZE.received, Tensors(lambda spec: [spec.keys])]


@attrs.frozen(eq=False, slots=False)
class SelectSpec(Spec):
    """Only the party that compiled it has `lookup`, which stays at the server."""

    keys: TensorType
    result: SequenceType
    lookup: Lookup | None = attrs.field(default=None, eq=False)

    def __attrs_post_init__(self) -> None:
        if not TensorType(np.int32, [None]).is_assignable_from(self.keys):
            raise FormatError("The keys of a selection are a vector of int32.")
        tensor_types(leaf_types(self.result.element), "An encrypted federated_select")

    @property
    def protocol(self) -> CommandSet:  # type: ignore[override]
        return PROTOCOL

    @property
    def is_summed(self) -> bool:
        return False


def _products(rows: int, width: int, keys: int) -> products.Products:
    """With no rows or no keys there is one of each, so that the messages look as usual."""
    sizes = Sizes(1, max(width, 1), max(keys, 1), max(rows, 1))
    if max(sizes.rows, sizes.terms) * sizes.columns <= _MAX_MESSAGE_BYTES // _LEAST_BYTES_A_WORD:
        found = products.Products(_MODULUS, (sizes,))
        if max(found.question_bytes, found.answer_bytes) <= _MAX_MESSAGE_BYTES:
            return found
    raise InvalidValueError(select_rows.TOO_LARGE)


def _numbers(layout: struct.Struct, part: bytes) -> tuple[int, ...]:
    if len(part) != layout.size:
        raise CryptoError("A message of federated_select is damaged or incomplete.")
    return layout.unpack(part)


@command(
    Role.SERVER,
    takes=[clear.TABLE],
    gives=[Running([KEYS], [ROWS]), TABLE_SIZE],
    says="starts to multiply each client's encrypted keys by its table",
)
def start_selection(frame: Frame, spec: SelectSpec, table: Array) -> list[Any]:
    return [_Selection(table), TABLE_SIZE.pack(_TABLE_SIZE.pack(*table.shape))]


class _Selection(Aggregator):
    def __init__(self, table: Array) -> None:
        self._table = table
        self._answers: dict[str, Opaque] = {}

    def add(self, client: str, upload: Sequence[Opaque]) -> None:
        count, question = KEYS.unpack(upload[0], 2)
        lane = _products(*self._table.shape, *_numbers(_COUNT, count))
        self._answers[client] = ROWS.pack(products.answer(lane, question, [self._table.T[None]]))

    def finish(self, last: Sequence[Any]) -> list[Payload]:
        return [PerParty(self._answers)]


@command(Role.CLIENT, gives=[CLIENT_KEY], says="makes a key of its own for this selection")
def make_client_key(frame: Frame, spec: SelectSpec) -> list[Opaque]:
    return [CLIENT_KEY.pack(*products.new_keys(_MODULUS))]


def _asker(key: Opaque, size: Opaque, keys: Array) -> tuple[products.Asker, int]:
    """Also returns the table's number of rows."""
    rows, width = _numbers(_TABLE_SIZE, *TABLE_SIZE.unpack(size))
    return products.Asker(_products(rows, width, keys.size), CLIENT_KEY.unpack(key, 2)), rows


@command(
    Role.CLIENT,
    takes=_ASKING,
    gives=[KEYS],
    effects=Effect.UPLOADS,
    says=lambda spec: f"encrypts the keys of a selection, {spec.keys}, and shows their number",
)
def encrypt_keys(
    frame: Frame, spec: SelectSpec, key: Opaque, size: Opaque, keys: Array
) -> list[Opaque]:
    asker, rows = _asker(key, size, keys)
    if keys.size and not 0 <= keys.min() <= keys.max() < rows:
        raise BoundsError("A key of federated_select is negative or above max_key.")
    question = asker.ask([keys[None, :, None] == np.arange(rows)])
    return [KEYS.pack(_COUNT.pack(keys.size), question)]


@command(
    Role.CLIENT,
    takes=[*_ASKING, ROWS.received],
    gives=[Tensors(lambda spec: [spec.result])],
    says=lambda spec: f"decrypts the {spec.result} that the server gives it for its keys",
)
def decrypt_rows(
    frame: Frame, spec: SelectSpec, key: Opaque, size: Opaque, keys: Array, rows: Opaque
) -> list[Leaf]:
    [words] = _asker(key, size, keys)[0].read(*ROWS.unpack(rows))
    types = tensor_types(leaf_types(spec.result.element), "federated_select")
    return [[select_rows.read_row(types, row) for row in words[0].T[: keys.size]]]


class _PrivateSelect(EncryptedProtocol):
    name, title = "select", "BFV retrieval"
    commands = (start_selection, make_client_key, encrypt_keys, decrypt_rows)
    trust = (
        "In federated_select a server that cheats can give each client another table, and learn "
        "something of the keys from whether a client then fails, or from a later sum. A client "
        "that cheats can read the whole table.",
    )
    hides_servers_values = opens_to_clients = True

    def spec_of(self, lookup: Lookup) -> SelectSpec:  # type: ignore[override]
        return SelectSpec(lookup.keys, lookup.result, lookup)

    def encode_spec(self, spec: SelectSpec) -> tuple[Any, ...]:
        return spec.keys, spec.result

    def decode_spec(self, parts: tuple[Any, ...]) -> SelectSpec:
        match parts:
            case (TensorType() as keys, SequenceType() as result):
                return SelectSpec(keys, result)
        raise FormatError("It does not have the parts of a selection.")

    def schedule(self, plan: Schedule, job: Job) -> Sequence[Operand]:
        spec, number, (keys, *at_server) = job.spec, job.round, job.values
        server, clients = plan.turn(number, Phase.PREPARE), plan.turn(number, Phase.CLIENTS)
        [table] = server.add(clear.list_rows, spec.lookup, *at_server)
        running, size = server.add(start_selection, spec, table)
        asking = (*clients.add(make_client_key, spec), server.send(size), keys)
        [upload] = clients.add(encrypt_keys, spec, *asking)
        [rows] = plan.fold(number, running, [clients.send(upload)])
        server, clients = plan.turn(number + 1, Phase.PREPARE), plan.turn(number + 1, Phase.CLIENTS)
        return clients.add(decrypt_rows, spec, *asking, server.send(rows))

    def largest_message(self, spec: Any, clients: int, keyholders: int, role: Role) -> int:
        """The table's size is known only when the call runs."""
        return _MAX_MESSAGE_BYTES

    def measure(self, spec: SelectSpec, clients: int, resources: PartyResources) -> Cost:
        least = _products(1, 1, 1).question_bytes
        return Cost(
            least,
            f"private retrieval under BFV. A client uploads {format_bytes(least)} for a small "
            "table, and beyond that about 40 bytes times the table's rows times its keys. The "
            "server works through the whole table for each client",
        )


PROTOCOL = _PrivateSelect()
