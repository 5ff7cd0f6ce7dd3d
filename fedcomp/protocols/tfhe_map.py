"""Maps under TFHE, with any sum and map after them. docs/schemes.md gives the method."""

from __future__ import annotations

import functools
import threading
from collections.abc import Iterable, Sequence
from typing import Any

import attrs
import numpy as np

from fedcomp.core.errors import FormatError
from fedcomp.core.formatting import counted, format_bytes
from fedcomp.core.ranges import Range
from fedcomp.core.structural import digest_of
from fedcomp.core.types import TensorType
from fedcomp.core.values import Array
from fedcomp.crypto import tfhe
from fedcomp.local.program import Program
from fedcomp.local.tensor import TensorProgram
from fedcomp.plans.aggregator import Aggregator
from fedcomp.plans.command import CommandSet, Effect, Spec, command
from fedcomp.plans.frame import Frame
from fedcomp.plans.helpers import Helpers
from fedcomp.plans.kinds import Kind, Running, Tensors
from fedcomp.plans.party import PartyResources, Resource
from fedcomp.plans.payloads import Opaque, Payload, PerParty
from fedcomp.plans.plan import Operand
from fedcomp.plans.roles import Phase, Role
from fedcomp.plans.schedule import Schedule
from fedcomp.protocols import sealed
from fedcomp.protocols.chain import Chain, operands_of
from fedcomp.protocols.interface import Cost, EncryptedProtocol, Job

_DEFAULT_KEY_BYTES = 2**30
_FRAMING_BYTES_A_ROW = 320
# Upper bounds: an uploaded ciphertext is a seed and one word.
_BYTES_A_CIPHERTEXT, _FRAMING_BYTES = 512, 2**20


@attrs.frozen(eq=False, slots=False)
class MapSpec(Spec):
    spec: tfhe.CircuitSpec
    max_key_bytes: int

    @property
    def protocol(self) -> CommandSet:  # type: ignore[override]
        return PROTOCOL

    @property
    def is_summed(self) -> bool:
        return self.spec.sum_dtypes is not None

    @property
    def programs(self) -> tuple[Program, ...]:
        return tuple(program for program in (self.spec.each, self.spec.after) if program)

    def circuit(self, clients: int) -> tfhe.Circuit:
        capacity = tfhe.round_up_cohort(clients)
        return tfhe.lower(self.spec, capacity, max_key_bytes=self.max_key_bytes)


def _types_with(operands: Sequence[tfhe.Operand], *roles: str) -> list[TensorType]:
    return [operand.type for operand in operands if operand.role in roles]


CIRCUIT = Kind("circuit", secret=True)
SECRET_KEY = Kind("secret key", secret=True)
KEY_ID = Kind("key id", public=True)
EVALUATION_KEY = Kind("evaluation key", public=True)
CIPHERTEXT = Kind("ciphertext", for_one_client=True)
_FROM_CLIENT = Tensors(lambda each: _types_with(each.spec.each_operands, "client", "public"))
_BEFORE_SUM = Tensors(lambda each: _types_with(each.spec.each_operands, "public", "hidden"))
_AFTER_SUM = Tensors(lambda each: _types_with(each.spec.after_operands, "hidden"))
_RESULTS = Tensors(lambda each: each.spec.result_types)


class _Concrete(Resource):
    """A party's worker process, started when it is first needed."""

    def __init__(self, processes: int | None) -> None:
        self._lock = threading.Lock()
        self._worker: tfhe.Worker | None = None

    def worker(self) -> tfhe.Worker:
        with self._lock:
            self._worker = self._worker or tfhe.Worker()
            return self._worker

    def close(self) -> None:
        with self._lock:
            worker, self._worker = self._worker, None
        if worker:
            worker.close()


def _worker(frame: Frame) -> tfhe.Worker:
    return frame.party.resources.get(_Concrete).worker()


def _purpose(frame: Frame, spec: MapSpec) -> tuple[object, ...]:
    return ("circuit key", spec, tfhe.round_up_cohort(frame.invited), frame.party.roster)


@command(Role.SERVER, gives=[CIRCUIT, KEY_ID], says="compiles a circuit")
def compile_circuit(frame: Frame, spec: MapSpec) -> tuple[tfhe.ServerHalf, Opaque]:
    """Also gives the id of the keys that the server has, so that they are not sent again."""
    half = frame.party.resources.cached(
        _purpose(frame, spec),
        lambda: tfhe.ServerHalf.create(_worker(frame), spec.circuit(frame.invited)),
    )
    return half, KEY_ID.pack(half.key_id or b"")


@command(
    Role.KEYHOLDER,
    takes=[KEY_ID.received],
    gives=[SECRET_KEY, EVALUATION_KEY, *sealed.BOX_AND_GRANTS],
    says="makes a circuit's keys, and seals the secret one to every site",
)
def make_circuit_key(frame: Frame, spec: MapSpec, known: Opaque) -> list[Any]:
    purpose, clients = _purpose(frame, spec), frame.party.roster.clients_by_name

    def make() -> tuple[tfhe.KeyHolderHalf, bytes, list[Payload]]:
        half = tfhe.KeyHolderHalf.generate(_worker(frame), spec.circuit(frame.invited))
        signature = frame.sign(purpose, half.evaluation_keys)
        return half, signature, sealed.seal(frame, purpose, half.secret, clients)

    half, signature, box_and_grants = frame.party.resources.cached(purpose, make)
    if KEY_ID.unpack(known) == (half.key_id,):
        return [half, EVALUATION_KEY.pack(b"", b""), *box_and_grants]
    return [half, EVALUATION_KEY.pack(half.evaluation_keys, signature), *box_and_grants]


@command(
    Role.SERVER,
    takes=[CIRCUIT, EVALUATION_KEY, _BEFORE_SUM],
    gives=[Running([CIPHERTEXT], [CIPHERTEXT], last=[_AFTER_SUM])],
    says="starts to run a circuit on the clients' ciphertexts",
)
def start_circuit(
    frame: Frame, spec: MapSpec, half: tfhe.ServerHalf, public: Opaque, *values: Array
) -> list[Aggregator]:
    keys, signature = EVALUATION_KEY.unpack(public, 2)
    if keys or signature:
        frame.verify(_purpose(frame, spec), keys, signature)
        half.load_keys(keys)
    spread = frame.party.resources.get(Helpers).spread
    helpers = functools.partial(spread, _run_batch) if spread else None
    evaluation = half.start(values, clients=frame.invited, helpers=helpers)
    return [_Evaluation(evaluation, is_summed=spec.is_summed)]


def _run_batch(resources: PartyResources, batches: tfhe.Batches, uploads: list[bytes]) -> Any:
    return batches.run(resources.get(_Concrete).worker(), uploads)


class _Evaluation(Aggregator):
    def __init__(self, evaluation: tfhe.Evaluation, *, is_summed: bool) -> None:
        self._evaluation, self._is_summed = evaluation, is_summed
        self._clients: list[str] = []

    def add(self, client: str, upload: Sequence[Opaque]) -> None:
        self._evaluation.add(CIPHERTEXT.unpack(upload[0])[0])
        self._clients.append(client)

    def finish(self, last: Sequence[Array]) -> list[Payload]:
        if self._is_summed:
            return [CIPHERTEXT.pack(self._evaluation.finish(last))]
        results = zip(self._clients, self._evaluation.finish_each(), strict=True)
        return [PerParty({name: CIPHERTEXT.pack(result) for name, result in results})]


@command(
    Role.CLIENT,
    takes=sealed.BOX_AND_GRANT,
    gives=[SECRET_KEY],
    says="unseals a circuit's secret key, which every site holds",
)
def unseal_circuit_key(
    frame: Frame, spec: MapSpec, box: Opaque, grant: Opaque
) -> list[tfhe.ClientHalf]:
    [secret] = sealed.unseal(frame, _purpose(frame, spec), box, grant)
    return [tfhe.ClientHalf.from_secret(_worker(frame), spec.circuit(frame.invited), secret)]


def _describe_upload(spec: MapSpec) -> str:
    types = ", ".join(map(str, _types_with(spec.spec.each_operands, "client")))
    text = f"encrypts {types} for a map at the server, under a key that every site holds"
    if isinstance(spec.spec, tfhe.RowsSpec):
        text += f", and shows its number of rows rounded up to a multiple of {spec.spec.block_rows}"
    return text


@command(
    Role.CLIENT,
    takes=[SECRET_KEY, _FROM_CLIENT],
    gives=[CIPHERTEXT],
    effects=Effect.UPLOADS,
    says=_describe_upload,
)
def encrypt_for_circuit(
    frame: Frame, spec: MapSpec, half: tfhe.ClientHalf, *values: Array
) -> list[Opaque]:
    return [CIPHERTEXT.pack(half.encrypt(values))]


_DECRYPTS: dict[str, Any] = {
    "takes": [SECRET_KEY, CIPHERTEXT.received],
    "gives": [_RESULTS],
    "effects": Effect.OPENS,
    "says": "decrypts a circuit's result",
}


@command(Role.KEYHOLDER, **_DECRYPTS)
def open_circuit(
    frame: Frame, spec: MapSpec, half: tfhe.KeyHolderHalf, result: Opaque
) -> list[Array]:
    [ciphertext] = CIPHERTEXT.unpack(result)
    frame.check_contributors(tfhe.contributors_in(ciphertext))
    return half.decrypt(ciphertext)


@command(Role.CLIENT, **_DECRYPTS)
def decrypt_at_client(
    frame: Frame, spec: MapSpec, half: tfhe.ClientHalf, result: Opaque
) -> list[Array]:
    [ciphertext] = CIPHERTEXT.unpack(result)
    if spec.is_summed:
        frame.check_contributors(tfhe.contributors_in(ciphertext))
        frame.was_told(digest_of(ciphertext))
    return half.decrypt(ciphertext)


class _TfheMaps(EncryptedProtocol):
    name, title = "tfhe", "TFHE"
    commands = (
        compile_circuit,
        make_circuit_key,
        start_circuit,
        unseal_circuit_key,
        encrypt_for_circuit,
        open_circuit,
        decrypt_at_client,
    )
    trust = (
        "Under TFHE every party must follow the protocol, and the server does not collude with the "
        "first key holder. Such a sum or map cannot be masked.",
        "Under TFHE every client holds the circuit's secret key, so a server that colludes with "
        "one client can read every client's input to the circuit.",
    )
    runs_maps = hides_servers_values = opens_to_clients = True

    def spec_of(self, chain: Chain) -> MapSpec:
        each, after = chain.each, chain.after
        assert each is not None
        params = chain.encrypt.params
        circuit = _circuit_spec(
            [params[name] for name in ("max_rows", "block_rows") if name in params],
            each.params["program"],
            _to_operands([*chain.client_operands, *operands_of(each, each.inputs[1:])]),
            chain.sum_dtypes,
            after.params["program"] if after else None,
            _to_operands(operands_of(after, after.inputs[1:]) if after else ()),
            each.params.get("precompute", True),
        )
        return MapSpec(circuit, params.get("max_key_bytes", _DEFAULT_KEY_BYTES))

    def schedule(self, plan: Schedule, job: Job) -> Sequence[Operand]:
        spec, number, last = job.spec, job.round, job.last_round
        compiling, setup = plan.turn(0, Phase.FINISH), plan.turn(0, Phase.KEYHOLDER)
        circuit, known = compiling.add(compile_circuit, spec)
        secret, public, *parts = setup.add(make_circuit_key, spec, compiling.send(known))
        server, clients = plan.turn(number, Phase.PREPARE), plan.turn(number, Phase.CLIENTS)
        [running] = server.add(start_circuit, spec, circuit, setup.send(public), *job.before_sum)
        [key] = clients.add(unseal_circuit_key, spec, *sealed.relay(plan, parts, 0, number))
        [upload] = clients.add(encrypt_for_circuit, spec, key, *job.values)
        upload = clients.send(upload)
        [result] = plan.fold(number, running, [upload], last=job.after_sum, last_round=last)
        if job.to_clients:
            result = plan.turn(last + 1, Phase.PREPARE).send(result)
            clients = plan.turn(last + 1, Phase.CLIENTS)
            return clients.add(decrypt_at_client, spec, key, result, **job.opening)
        result, keyholder = (
            plan.turn(last, Phase.FINISH).send(result),
            plan.turn(last, Phase.KEYHOLDER),
        )
        opened = keyholder.add(open_circuit, spec, secret, result, **job.opening)
        return [keyholder.send(value) for value in opened]

    def check(self, spec: MapSpec, clients: int) -> None:
        spec.circuit(clients)

    def largest_message(self, spec: MapSpec, clients: int, keyholders: int, role: Role) -> int:
        """Only compiling would give the size of the keys, so their limit stands in for it."""
        if role is Role.KEYHOLDER:
            return spec.max_key_bytes + _FRAMING_BYTES
        size = _BYTES_A_CIPHERTEXT * len(spec.circuit(clients).layout.each.sources)
        if isinstance(spec.spec, tfhe.RowsSpec):
            size = spec.spec.padded(spec.spec.max_rows) * (size + _FRAMING_BYTES_A_ROW)
        return size + _FRAMING_BYTES

    def measure(self, spec: MapSpec, clients: int, resources: PartyResources) -> Cost:
        circuit = spec.circuit(clients)
        cost = tfhe.estimate(resources.get(_Concrete).worker(), circuit)
        return Cost(
            cost.upload_bytes,
            _describe_cost(spec.spec, cost),
            failure_probability=cost.failure_probability,
            errors=tuple(float(np.max(bound, initial=0)) for bound in circuit.error_bounds),
            bootstraps=cost.bootstraps,
            key_bytes=cost.evaluation_key_bytes,
            seconds=cost.seconds,
            block_rows=spec.spec.block_rows if isinstance(spec.spec, tfhe.RowsSpec) else 0,
        )

    def encode_spec(self, spec: MapSpec) -> tuple[Any, ...]:
        circuit = spec.spec
        before, after = (
            tuple((each.type, each.range, each.role, each.label) for each in operands)
            for operands in (circuit.each_operands, circuit.after_operands)
        )
        settings: tuple[int, ...] = (circuit.precompute, spec.max_key_bytes)
        if isinstance(circuit, tfhe.RowsSpec):
            settings += (circuit.max_rows, circuit.block_rows)
        return (circuit.each, before, circuit.sum_dtypes, circuit.after, after, *settings)

    def decode_spec(self, parts: tuple[Any, ...]) -> MapSpec:
        match parts:
            case (
                TensorProgram() as each,
                tuple(before),
                tuple() | None as dtypes,
                TensorProgram() | None as last,
                tuple(after),
                bool(precompute),
                int(max_key_bytes),
                *rows,
            ) if all(isinstance(dtype, np.dtype) for dtype in dtypes or ()):
                circuit = _circuit_spec(
                    rows, each, _to_operands(before), dtypes, last, _to_operands(after), precompute
                )
                return MapSpec(circuit, max_key_bytes)
        raise FormatError("It does not have the parts of an encrypted map.")


def _circuit_spec(rows: Sequence[object], *fields: Any) -> tfhe.CircuitSpec:
    match rows:
        case []:
            return tfhe.CircuitSpec(*fields)
        case [int(), int()]:
            all_fields: list[Any] = [*fields, *rows]
            return tfhe.RowsSpec(*all_fields)
    raise FormatError("A map over rows has a greatest number of rows, and a size of block.")


def _describe_cost(spec: tfhe.CircuitSpec, cost: tfhe.Cost) -> str:
    keys = f"{format_bytes(cost.evaluation_key_bytes)} of evaluation keys"
    total = f"{counted(cost.bootstraps, 'bootstrap')} at the server"
    if not isinstance(spec, tfhe.RowsSpec):
        return f"TFHE, {total}, {keys}, {cost.upload_bytes:,} bytes a client, {_cpu(cost.seconds)}"
    return (
        f"TFHE, {keys}. Each block of {counted(spec.block_rows, 'row')} takes "
        f"{cost.upload_bytes:,} bytes, {counted(cost.bootstraps_per_client, 'bootstrap')} and "
        f"{_cpu(cost.seconds_per_client)}. The most rows, {spec.max_rows:,}, take up to {total} "
        f"and {_cpu(cost.seconds)}"
    )


def _cpu(seconds: float) -> str:
    if seconds < 0.1:
        return "under 0.1 s of CPU"
    return f"about {float(f'{seconds:.2g}'):,.12g} s of CPU"


def _to_operands(descriptions: Iterable[object]) -> tuple[tfhe.Operand, ...]:
    operands = []
    for description in descriptions:
        match description:
            case (TensorType() as tensor, Range() | None as known, str(role), str(label)):
                operands.append(tfhe.Operand(tensor, known, role, label))
            case _:
                raise FormatError("An operand of a map has a type, a range, a role and a label.")
    return tuple(operands)


PROTOCOL = _TfheMaps()
