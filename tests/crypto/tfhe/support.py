"""Short ways to build a spec, run it, and say what NumPy gives."""

import math
import os
import subprocess
import sys

import numpy as np

from fedcomp.core.bounds import Bounds
from fedcomp.core.types import TensorType
from fedcomp.crypto import tfhe
from fedcomp.crypto.tfhe.lowering.layout import WORD_BITS
from fedcomp.local.tensor import trace


def operand(role, dtype, low=None, high=None, step=None, shape=(), label=None):
    spec = TensorType(dtype, shape)
    bounds = None if low is None else Bounds(low, high, step=step).range_for(spec.dtype)
    return tfhe.Operand(spec, bounds, role, label or f"{role}_value")


COHORT = operand("cohort", np.int64)


def traced(function, types):
    return trace(lambda args: function(*args), list(types), "program")[0]


def spec_of(each, *operands, after=None, after_operands=(), summed=True, precompute=True):
    program = traced(each, [o.type for o in operands])
    types = [TensorType(sum_dtype(t.dtype), t.shape) for t in program.output_types]
    dtypes = tuple(t.dtype for t in types) if summed else None
    if after is not None:
        after = traced(after, [*types, *(o.type for o in after_operands)])
    return tfhe.CircuitSpec(program, operands, dtypes, after, tuple(after_operands), precompute)


def sum_dtype(dtype):
    return dtype if dtype.kind == "f" or dtype == np.int32 else np.dtype(np.int64)


def threshold_count(low=0, high=127.5, step=0.5, dtype=np.float32, **options):
    return spec_of(
        lambda reading, limit: (reading > limit).astype(np.int32),
        operand("client", dtype, low, high, step, label="reading"),
        operand("hidden", dtype, low, high, step, label="limit"),
        **options,
    )


def linear_score(step):
    return spec_of(
        lambda x, weights, bias: (x @ weights + bias > 0).astype(np.int32),
        operand("client", np.float32, -4, 4, step, (10,), "features"),
        operand("hidden", np.float32, -2, 2, step, (10,), "weights"),
        operand("hidden", np.float32, -8, 8, step, label="bias"),
    )


def child_environment(**more):
    return {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), **more}


def run_python(code, **options):
    command = [sys.executable, "-c", code]
    return subprocess.run(
        command, capture_output=True, text=True, env=child_environment(), timeout=120, **options
    )


def in_the_clear(spec, clients, server, after=()):
    """Takes what `simulate` does, and gives what it should."""
    outputs = []
    for values in clients:
        mine, theirs, inputs = iter(values), iter(server), []
        for each in spec.each_operands:
            if each.role == "public":
                next(theirs)
            inputs.append(next(theirs if each.role == "hidden" else mine))
        outputs.append(spec.each.run(inputs))
    if spec.sum_dtypes is None:
        return [array for arrays in outputs for array in arrays]
    sums = [exact_sum(*pair) for pair in zip(zip(*outputs), spec.sum_dtypes, strict=True)]  # noqa: B905
    if spec.after is None:
        return sums
    hidden = iter(after)
    rest = [len(clients) if o.role == "cohort" else next(hidden) for o in spec.after_operands]
    return spec.after.run([*sums, *rest])


def exact_sum(arrays, dtype):
    columns = np.stack(arrays).reshape(len(arrays), -1).T.tolist()
    add = math.fsum if dtype.kind == "f" else sum
    return np.array([add(column) for column in columns], dtype).reshape(arrays[0].shape)


def assert_close(circuit, actual, expected):
    assert len(actual) == len(expected)
    for position, (found, wanted) in enumerate(zip(actual, expected, strict=True)):
        bound = circuit.error_bounds[position % len(circuit.error_bounds)]
        assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
        if bound:
            np.testing.assert_allclose(found.astype(float), wanted.astype(float), 0, bound)
        else:
            np.testing.assert_array_equal(found, wanted)


def check_simulated(worker, circuit, clients, server=(), after=()):
    actual = tfhe.simulate(worker, circuit, clients, server, after)
    assert_close(circuit, actual, in_the_clear(circuit.spec, clients, server, after))
    return actual


class Federation:
    """The three roles with real keys, each on the worker given for it."""

    def __init__(self, circuit, server_worker, secret_worker):
        self.circuit = circuit
        self.holder = tfhe.KeyHolderHalf.generate(secret_worker, circuit)
        self.client = tfhe.ClientHalf(
            secret_worker, circuit, self.holder.client_specs, self.holder.seed
        )
        self.server = tfhe.ServerHalf.create(server_worker, circuit)
        self.server.load_keys(self.holder.evaluation_keys)

    def check(self, clients, server=(), after=()):
        evaluation = self.server.start(server)
        for values in clients:
            evaluation.add(self.client.encrypt(values))
        if self.circuit.is_summed:
            actual = self.holder.decrypt(evaluation.finish(after))
        else:
            actual = [a for each in evaluation.finish_each() for a in self.client.decrypt(each)]
        assert_close(self.circuit, actual, in_the_clear(self.circuit.spec, clients, server, after))
        return actual


def run_without_noise(circuit, clients, server=(), after=()):
    """Does on integers what the circuit's MLIR does on ciphertexts, with no need to compile."""
    width = circuit.layout.width
    shift = np.uint64(WORD_BITS - width)

    def stage(wires, arrays):
        arrays = [array.astype(np.uint64) for array in arrays]
        for matrix, offsets, tables in zip(arrays[::3], arrays[1::3], arrays[2::3], strict=False):
            index = ((wires @ matrix + offsets) >> shift).astype(np.int64) % (2 << width)
            found = np.concatenate([tables, -tables], 1)[np.arange(len(tables)), index]
            wires = np.concatenate([wires, found], 1)
        return wires @ arrays[-2] + arrays[-1]

    uploads = np.concatenate([circuit.encode_client(values) for values in clients])
    rows = stage(uploads.astype(np.uint64), circuit.each_arguments(server))
    if circuit.is_summed:
        rows = stage(rows.sum(0, keepdims=True), circuit.after_arguments(after, len(clients)))
    return [array for row in rows for array in circuit.decode(row, len(clients))]


def check_without_noise(circuit, clients, server=(), after=()):
    actual = run_without_noise(circuit, clients, server, after)
    assert_close(circuit, actual, in_the_clear(circuit.spec, clients, server, after))
    return actual
