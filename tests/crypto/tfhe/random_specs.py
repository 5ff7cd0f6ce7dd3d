"""Random tensor programs, dealt to random roles."""

import contextlib

import attrs
import numpy as np

from fedcomp.core.bounds import Bounds
from fedcomp.core.errors import BoundsError, CompileError, FedcompError, ResultOverflowError
from fedcomp.core.ranges import Range
from fedcomp.core.types import TensorType
from fedcomp.crypto import tfhe
from fedcomp.local.tensor import Builder, apply_bounds
from tests.crypto.tfhe.support import COHORT, in_the_clear, operand, spec_of, sum_dtype, traced
from tests.local.tensor.random_programs import REAL_DTYPES, draw_values, pick, random_case

CAPACITY = 3
SHAPES = ((), (), (), (3,), (3,), (1,), (2, 1))
COMMON_DTYPES = tuple(map(np.dtype, ["bool", "int8", "int32", "int32", "float32", "float32"]))
AFTERS = (
    lambda total, n, k: total / n,
    lambda total, n, k: total >= k,
    lambda total, n, k: np.argmax(total.reshape(-1)),
    lambda total, n, k: np.maximum(total, k),
    lambda total, n, k: total / n > 0.5,
    lambda total, n, k: abs(total - n),
    lambda total, n, k: total * total.sum(),
)


def random_spec(rng, *, summed=None, precompute=None, with_after=True):
    small = rng.random() < 0.6
    dtypes = pick(rng, [COMMON_DTYPES, COMMON_DTYPES, REAL_DTYPES])
    case = random_case(rng, length=rng.integers(1, 9), dtypes=dtypes, shapes=SHAPES, small=small)
    # The result that most depends on others makes the best test.
    reads = case.program.dependencies()
    chosen = max(range(len(reads)), key=lambda i: (len(reads[i]), i))
    program, kept = case.program.select_outputs([chosen])
    roles = ["client", *(pick(rng, ["client", "hidden", "hidden", "public"]) for _ in kept[1:])]
    operands = tuple(
        tfhe.Operand(spec, case.ranges[number], role, f"x{number}")
        for spec, number, role in zip(
            program.input_types, kept, rng.permutation(roles), strict=False
        )
    )
    operands = tuple(attrs.evolve(each, role=str(each.role)) for each in operands)
    summed = rng.random() < 0.6 if summed is None else summed
    precompute = rng.random() < 0.4 if precompute is None else precompute
    (output,) = program.output_types
    total = TensorType(sum_dtype(output.dtype), output.shape)
    after, after_operands = None, ()
    if summed and with_after and output.size and rng.random() < 0.5:
        limit = Range(np.int32(-4), np.int32(9), 1)
        after_operands = (COHORT, tfhe.Operand(TensorType(np.int32), limit, "hidden", "k"))
        after = traced(pick(rng, AFTERS), [total, *(each.type for each in after_operands)])
    sums = (total.dtype,) if summed else None
    return tfhe.CircuitSpec(program, operands, sums, after, after_operands, precompute)


_UNARY = (
    *(np.negative, abs, np.sign, np.square, np.floor, np.ceil, np.rint, np.trunc),
    lambda a: np.tanh(a / 8),
    lambda a: np.sqrt(abs(a)),
    lambda a: a // 4,
    lambda a: a % 8,
    lambda a: a // -3,
    lambda a: a * 0.1,
    lambda a: a / 4,
    lambda a: a >> 2,
    lambda a: ~a,
    lambda a: a.clip(-5, 20),
    lambda a: a.astype(np.int32),
    lambda a: a.astype(np.int8),
    lambda a: a.astype(np.float32),
    lambda a: a.astype(bool),
    lambda a: a > 3,
    lambda a: a > 0.255,
    lambda a: a == 2,
    lambda a: a.sum(),
    lambda a: a.max(),
    lambda a: a.argmin(),
    lambda a: np.cumsum(a),
    lambda a: apply_bounds(a, Bounds(-10, 30, step=4, clip=True)),
    lambda a: np.take(np.array([5, -2, 40, 7]), a.astype(np.int32).clip(-4, 3)),
)
_BINARY = (
    *(np.add, np.add, np.subtract, np.multiply, np.minimum, np.maximum, np.dot),
    *(np.less, np.greater_equal, np.equal, np.not_equal, np.bitwise_and, np.bitwise_xor),
    lambda a, b: np.where(a > 0, b, a),
    lambda a, b: a / (abs(b) + 1),
    lambda a, b: (a > b).astype(np.int32) * 100,
)


def entangled_spec(rng, *, summed=None, precompute=None):
    """Mixes client and hidden values first, so that all that follows needs bootstraps."""
    dtype = pick(rng, [np.int32, np.int32, np.int16, np.float32, np.float32])

    def random_operand(role):
        step = pick(rng, [1, 0.25, 0.5, 0.1] if dtype is np.float32 else [1, 1, 3])
        low = rng.integers(-20, 4)
        high = low + pick(rng, [1, 3, 7, 12, 40, 300])
        return operand(role, dtype, low * step, high * step, step, pick(rng, [(), (), (2,)]))

    def function(x, y, h):
        mix = [np.add, np.subtract, np.multiply]
        values = [x, h, pick(rng, mix)(y, h), pick(rng, mix)(x, h) + y]
        for _ in range(rng.integers(1, 5)):
            with contextlib.suppress(TypeError, ValueError):
                if rng.random() < 0.55:
                    values.append(pick(rng, _UNARY)(values[-1]))
                else:
                    pair = [values[-1], pick(rng, values)][:: pick(rng, [1, -1])]
                    values.append(pick(rng, _BINARY)(*pair))
        return values[-1]

    return spec_of(
        function,
        *map(random_operand, ["client", "client", "hidden"]),
        summed=rng.random() < 0.5 if summed is None else summed,
        precompute=rng.random() < 0.5 if precompute is None else precompute,
    )


def compiled(spec):
    try:
        return tfhe.lower(spec, CAPACITY)
    except CompileError:
        return None


def random_values(rng, spec):
    """Returns the values of a random cohort, of the server, and for after the sum."""

    def draw(each):
        return draw_values(rng, each.range, each.type.shape)

    shared = [draw(each) for each in spec.each_operands]
    pairs = list(zip(spec.each_operands, shared, strict=True))
    clients = [
        [draw(each) if each.role == "client" else x for each, x in pairs if each.role != "hidden"]
        for _ in range(pick(rng, [1, 2, CAPACITY, CAPACITY]))
    ]
    server = [value for each, value in pairs if each.role != "client"]
    return clients, server, [draw(each) for each in spec.after_operands if each.role == "hidden"]


def check_or_excuse(check, circuit, values):
    """Returns False if the program is undefined at these values, and the circuit may say so."""
    spec = circuit.spec
    every_value = attrs.evolve(spec.each, outputs=range(len(spec.each.value_types)))
    unsummed = tfhe.CircuitSpec(every_value, spec.each_operands, None, None, (), True)
    try:
        with np.testing.assert_no_warnings():
            results = in_the_clear(spec, *values)
            steps = [in_the_clear(unsummed, [client], values[1]) for client in values[0]]
    except (FedcompError, AssertionError, OverflowError, ValueError):
        return False
    if any(_casts_wildly(spec.each, arrays) for arrays in steps):
        return False
    try:
        check(circuit, *values)
    except (BoundsError, ResultOverflowError):
        if all(np.isfinite(array).all() for arrays in (results, *steps) for array in arrays):
            raise
        return False
    return True


def _casts_wildly(program, values):
    """NumPy leaves it undefined what a float becomes in an integer type that cannot hold it."""
    for op in program.ops:
        if op.name == "cast" and op.type.dtype.kind in "iu":
            source, limits = values[op.inputs[0]], np.iinfo(op.type.dtype)
            if source.dtype.kind == "f" and np.any((source < limits.min) | (source > limits.max)):
                return True
    return False


def side_by_side(specs):
    """One spec that computes all of `specs`, none of which has a program after its sum."""
    builder, outputs = Builder(), []
    for spec in specs:
        values = [builder.input(each.type) for each in spec.each_operands]
        for op in spec.each.ops:
            values.append(builder.add(op.name, [values[i] for i in op.inputs], **dict(op.params)))
        outputs += [values[i] for i in spec.each.outputs]
    first = specs[0]
    sums = first.sum_dtypes and tuple(dtype for spec in specs for dtype in spec.sum_dtypes)
    operands = tuple(each for spec in specs for each in spec.each_operands)
    program = builder.finish("packed", outputs)
    return tfhe.CircuitSpec(program, operands, sums, None, (), first.precompute)
