"""The commands of an encrypted map."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fedcomp.compiler.chains import MapSpec
from fedcomp.compiler.plan import Role
from fedcomp.core.values import Array
from fedcomp.crypto import sealing, tfhe
from fedcomp.executors.commands.registry import Aggregator, Frame, command, only, parts
from fedcomp.executors.protocol import Opaque, Payload, PerClient


def _context(frame: Frame, spec: MapSpec) -> tuple[object, ...]:
    return ("circuit key", spec, tfhe.round_up_cohort(frame.invited), frame.party.roster)


@command(Role.SERVER)
def compile_circuit(frame: Frame, spec: MapSpec) -> tuple[tfhe.ServerHalf, Opaque]:
    """Also gives the id of the keys that the server has, so that they are not sent again."""
    toolbox = frame.party.toolbox
    half = toolbox.cached(
        _context(frame, spec),
        lambda: tfhe.ServerHalf.create(toolbox.worker, spec.circuit(frame.invited)),
    )
    return half, Opaque("key id", (half.key_id or b"",))


@command(Role.KEYHOLDER)
def make_circuit_key(frame: Frame, spec: MapSpec, known: Opaque) -> list[Any]:
    party, context = frame.party, _context(frame, spec)

    def make() -> tuple[tfhe.KeyHolderHalf, bytes, list[Payload]]:
        half = tfhe.KeyHolderHalf.generate(party.toolbox.worker, spec.circuit(frame.invited))
        signature = sealing.sign(party.identity, party.roster, context, half.evaluation_keys)
        return half, signature, frame.seal(context, half.secret, list(party.roster.clients_by_name))

    half, signature, sealed = party.toolbox.cached(context, make)
    public = (b"", b"") if only(known) == half.key_id else (half.evaluation_keys, signature)
    return [half, Opaque("evaluation key", public), *sealed]


@command(Role.SERVER)
def start_circuit(
    frame: Frame, spec: MapSpec, half: tfhe.ServerHalf, public: Opaque, *values: Array
) -> list[Aggregator]:
    keys, signature = parts(public, 2)
    if keys or signature:
        sealing.verify(frame.party.roster, _context(frame, spec), keys, signature)
        half.load_keys(keys)
    return [_Evaluation(half.start(values), is_summed=spec.spec.sum_dtypes is not None)]


class _Evaluation(Aggregator):
    def __init__(self, evaluation: tfhe.Evaluation, *, is_summed: bool) -> None:
        self._evaluation, self._is_summed = evaluation, is_summed
        self._clients: list[str] = []

    def add(self, client: str, operands: Sequence[Opaque]) -> None:
        self._evaluation.add(only(operands[0]))
        self._clients.append(client)

    def finish(self, operands: Sequence[Array]) -> list[Payload]:
        if self._is_summed:
            return [Opaque("ciphertext", (self._evaluation.finish(operands),))]
        results = zip(self._clients, self._evaluation.finish_each(), strict=True)
        return [PerClient({name: Opaque("ciphertext", (own,)) for name, own in results})]


@command(Role.CLIENT)
def unseal_circuit_key(
    frame: Frame, spec: MapSpec, box: Opaque, grant: Opaque
) -> list[tfhe.ClientHalf]:
    secret = frame.unseal(_context(frame, spec), box, grant)
    circuit = spec.circuit(frame.invited)
    return [tfhe.ClientHalf.from_secret(frame.party.toolbox.worker, circuit, secret)]


@command(Role.CLIENT)
def encrypt_for_circuit(
    frame: Frame, spec: MapSpec, half: tfhe.ClientHalf, *values: Array
) -> list[Opaque]:
    return [Opaque("ciphertext", (half.encrypt(values),))]


@command(Role.KEYHOLDER)
def open_circuit(
    frame: Frame,
    spec: MapSpec,
    half: tfhe.KeyHolderHalf,
    result: Opaque,
    *,
    aggregate: str,
    min_clients: int,
) -> list[Array]:
    frame.check_opening(tfhe.contributors_in(only(result)), min_clients)
    return half.decrypt(only(result))


@command(Role.CLIENT)
def decrypt_at_client(
    frame: Frame,
    spec: MapSpec,
    half: tfhe.ClientHalf,
    result: Opaque,
    *,
    aggregate: str,
    min_clients: int,
) -> list[Array]:
    if spec.spec.sum_dtypes is not None:
        frame.check_opening(tfhe.contributors_in(only(result)), min_clients)
    return half.decrypt(only(result))
