"""TensorFlow's arithmetic as tensor operations.

A rule takes the emitter, the node's attributes and its operands.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from fedcomp.local.tensorflow.emitter import Emitter, UnsupportedError, Value

Attributes: TypeAlias = Mapping[str, Any]
Rule: TypeAlias = Callable[..., Value | Sequence[Value]]

_SAME = {
    "Abs": "abs",
    "Add": "add",
    "AddV2": "add",
    "Atan": "arctan",
    "BitwiseAnd": "bitwise_and",
    "BitwiseOr": "bitwise_or",
    "BitwiseXor": "bitwise_xor",
    "Ceil": "ceil",
    "Cos": "cos",
    "Equal": "equal",
    "Exp": "exp",
    "Expm1": "expm1",
    "Floor": "floor",
    "Invert": "invert",
    "IsFinite": "isfinite",
    "IsNan": "isnan",
    "Less": "less",
    "LessEqual": "less_equal",
    "Log": "log",
    "Log1p": "log1p",
    "LogicalAnd": "bitwise_and",
    "LogicalNot": "invert",
    "LogicalOr": "bitwise_or",
    "Maximum": "maximum",
    "Minimum": "minimum",
    "Mul": "multiply",
    "Neg": "negative",
    "NotEqual": "not_equal",
    "Pow": "power",
    "Rint": "rint",
    "SelectV2": "where",
    "Sign": "sign",
    "Sin": "sin",
    "Sqrt": "sqrt",
    "Sub": "subtract",
    "Tanh": "tanh",
}


def _same(name: str) -> Rule:
    return lambda emit, _, *operands: emit(name, *operands)


def _divisor(y: Value) -> Value:
    """TensorFlow fails on an integer division by zero, and a tensor program cannot."""
    if y.dtype.kind in "iu" and (y.constant is None or not y.constant.all()):
        raise UnsupportedError("by an integer that may be zero")
    return y


def _floor_divide(emit: Emitter, _: Attributes, x: Value, y: Value) -> Value:
    if x.dtype.kind == "f":  # The quotient is rounded first: 1 // 0.1 is 10, and 9 in NumPy.
        return emit("floor", emit("divide", x, y))
    return emit("floor_divide", x, _divisor(y))


def _truncate_divide(emit: Emitter, _: Attributes, x: Value, y: Value) -> Value:
    if x.dtype.kind == "f":
        return emit("trunc", emit("divide", x, y))
    inexact = emit("not_equal", emit("remainder", x, _divisor(y)), 0)
    negative = emit("not_equal", emit("less", x, 0), emit("less", y, 0))
    correction = emit.cast(emit("bitwise_and", inexact, negative), x.dtype)
    return emit("add", emit("floor_divide", x, y), correction)


def _truncate_remainder(emit: Emitter, attributes: Attributes, x: Value, y: Value) -> Value:
    if x.dtype.kind == "f":
        return emit("multiply", emit("sign", x), emit("remainder", emit("abs", x), emit("abs", y)))
    return emit("subtract", x, emit("multiply", _truncate_divide(emit, attributes, x, y), y))


def _divide(emit: Emitter, attributes: Attributes, x: Value, y: Value) -> Value:
    return (
        _truncate_divide(emit, attributes, x, y) if x.dtype.kind in "iu" else emit("divide", x, y)
    )


def _divide_or_zero(emit: Emitter, _: Attributes, x: Value, y: Value) -> Value:
    is_zero = emit("equal", y, 0)
    return emit("where", is_zero, 0, emit("divide", x, emit("where", is_zero, 1, y)))


def _shift(name: str) -> Rule:
    """TensorFlow limits the distance, where NumPy shifts every bit out."""
    return lambda emit, _, x, y: emit(name, x, _clip(emit, y, 0, x.dtype.itemsize * 8 - 1))


def _clip(emit: Emitter, x: Value, low: Value | float, high: Value | float) -> Value:
    return emit("maximum", emit("minimum", x, high), low)


def _cast(emit: Emitter, attributes: Attributes, x: Value) -> Value:
    if attributes.get("Truncate"):
        raise UnsupportedError("with truncation")
    if x.dtype == np.float64 and attributes["DstT"] == np.float16:
        x = emit.cast(x, np.float32)  # TensorFlow rounds twice.
    return emit.cast(x, attributes["DstT"])


def _square(emit: Emitter, x: Value) -> Value:
    if x.dtype.kind == "c":
        raise UnsupportedError("of complex numbers")
    return emit("multiply", x, x)


def _sigmoid(emit: Emitter, _: Attributes, x: Value) -> Value:
    return emit("divide", 1, emit("add", emit("exp", emit("negative", x)), 1))


def _softplus(emit: Emitter, _: Attributes, x: Value) -> Value:
    tail = emit("log1p", emit("exp", emit("negative", emit("abs", x))))
    return emit("add", emit("maximum", x, 0), tail)


def _centred(emit: Emitter, x: Value) -> Value:
    return emit("subtract", x, _reduce(emit, "max", x, (x.rank - 1,), keep=True))


def _softmax(emit: Emitter, _: Attributes, x: Value) -> Value:
    powers = emit("exp", _centred(emit, x))
    return emit("divide", powers, _reduce(emit, "sum", powers, (x.rank - 1,), keep=True))


def _log_softmax(emit: Emitter, _: Attributes, x: Value) -> Value:
    total = _reduce(emit, "sum", emit("exp", _centred(emit, x)), (x.rank - 1,), keep=True)
    return emit("subtract", _centred(emit, x), emit("log", total))


def _select(emit: Emitter, _: Attributes, condition: Value, x: Value, y: Value) -> Value:
    """The older form of `where`, in which a vector of conditions picks whole rows."""
    while 0 < condition.rank < x.rank:
        condition = emit.index(condition, condition.rank, None)
    return emit("where", condition, x, y)


def _bias_add(emit: Emitter, attributes: Attributes, x: Value, bias: Value) -> Value:
    if attributes.get("data_format") == b"NCHW":
        for _ in range(x.rank - 2):
            bias = emit.index(bias, 1, None)
    return emit("add", x, bias)


def _matmul(emit: Emitter, attributes: Attributes, x: Value, y: Value) -> Value:
    def operand(matrix: Value, *flags: str) -> Value:
        if not any(map(attributes.get, flags)):
            return matrix
        if matrix.dtype.kind == "c":
            raise UnsupportedError("of complex numbers")
        *stack, rows, columns = range(matrix.rank)
        return emit("transpose", matrix, axes=(*stack, columns, rows))

    dtype = attributes.get("Tout", x.dtype)
    left, right = operand(x, "transpose_a", "adj_x"), operand(y, "transpose_b", "adj_y")
    return emit("matmul", emit.cast(left, dtype), emit.cast(right, dtype))


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise UnsupportedError("along an axis that is not there")
    return axis % rank


def _axes(x: Value, axes: Value) -> tuple[int, ...]:
    return tuple(sorted({axis_of(axis, x.rank) for axis in axes.integers()}))


def _reduce(emit: Emitter, name: str, x: Value, axes: tuple[int, ...], keep: bool) -> Value:
    result = emit(name, x, axes=axes) if axes else x
    for axis in axes if keep else ():
        result = emit.index(result, axis, None)
    return result


def _reduction(name: str) -> Rule:
    return lambda emit, attributes, x, axes: _reduce(
        emit, name, x, _axes(x, axes), attributes.get("keep_dims", False)
    )


def _logical_reduction(name: str) -> Rule:
    """`min` and `max` refuse an empty axis, whose `all` is true and whose `any` is false."""

    def rule(emit: Emitter, attributes: Attributes, x: Value, axes: Value) -> Value:
        along, keep = _axes(x, axes), attributes.get("keep_dims", False)
        if all(x.shape[axis] for axis in along):
            return _reduce(emit, name, x, along, keep)
        flags = emit.cast(emit("invert", x) if name == "min" else x, np.int64)
        count = _reduce(emit, "sum", flags, along, keep)
        return emit("equal" if name == "min" else "not_equal", count, 0)

    return rule


def _mean(emit: Emitter, attributes: Attributes, x: Value, axes: Value) -> Value:
    along = _axes(x, axes)
    # TensorFlow adds integers in 64 bits, and rounds their mean towards zero.
    wide = {"i": np.int64, "u": np.uint64}.get(x.dtype.kind) or np.promote_types(x.dtype, "f4")
    total = _reduce(emit, "sum", emit.cast(x, wide), along, attributes.get("keep_dims", False))
    count = emit.constant(math.prod(x.shape[axis] or 1 for axis in along), np.dtype(np.int64))
    for axis in along:
        if not x.shape[axis]:
            count = emit("multiply", count, emit("size", x, axis=axis))
    return emit.cast(_divide(emit, attributes, total, emit.cast(count, wide)), x.dtype)


def _position(name: str) -> Rule:
    return lambda emit, attributes, x, axis: emit.cast(
        emit(name, x, axis=axis_of(axis.integer(), x.rank)), attributes["output_type"]
    )


def _cumsum(emit: Emitter, attributes: Attributes, x: Value, axis: Value) -> Value:
    along = axis_of(axis.integer(), x.rank)

    def turned(value: Value) -> Value:
        return emit.index(value, along, (None, None, -1)) if attributes.get("reverse") else value

    x = turned(x)
    if attributes.get("exclusive") and x.size(along):
        shape = tuple(1 if each == along else x.size(each) for each in range(x.rank))
        zeros = emit("broadcast", emit.constant(0, x.dtype), shape=shape)
        x = emit("concatenate", zeros, emit.index(x, along, (None, -1, 1)), axis=along)
    return turned(emit("cumsum", x, axis=along))


def _bucketize(emit: Emitter, attributes: Attributes, x: Value) -> Value:
    edges = emit.constant(np.array(attributes["boundaries"], np.float32), np.dtype(np.float32))
    # The comparison is C++'s, of `x` with a float: only a float64 keeps its own width.
    dtype = np.float64 if x.dtype == np.float64 else np.float32
    below = emit("less", emit.index(emit.cast(x, dtype), x.rank, None), emit.cast(edges, dtype))
    return emit("sum", emit.cast(emit("invert", below), np.int32), axes=(x.rank,))


MATH_RULES: Mapping[str, Rule] = {
    **{theirs: _same(ours) for theirs, ours in _SAME.items()},
    "AddN": lambda emit, _, *parts: functools.reduce(functools.partial(emit, "add"), parts),
    "All": _logical_reduction("min"),
    "Any": _logical_reduction("max"),
    "ArgMax": _position("argmax"),
    "ArgMin": _position("argmin"),
    "BatchMatMul": _matmul,
    "BatchMatMulV2": _matmul,
    "BatchMatMulV3": _matmul,
    "BiasAdd": _bias_add,
    "Bucketize": _bucketize,
    "Cast": _cast,
    "ClipByValue": lambda emit, _, x, low, high: _clip(emit, x, low, high),
    "Cumsum": _cumsum,
    "Div": _divide,
    "DivNoNan": _divide_or_zero,
    "Elu": lambda emit, _, x: emit("where", emit("less", x, 0), emit("expm1", x), x),
    "FloorDiv": _floor_divide,
    "FloorMod": lambda emit, _, x, y: emit("remainder", x, _divisor(y)),
    "Greater": lambda emit, _, x, y: emit("less", y, x),
    "GreaterEqual": lambda emit, _, x, y: emit("less_equal", y, x),
    "IsInf": lambda emit, _, x: emit("equal", emit("abs", x), math.inf),
    "LeakyRelu": lambda emit, attributes, x: emit(
        "where", emit("less", 0, x), x, emit("multiply", x, attributes["alpha"])
    ),
    "LeftShift": _shift("left_shift"),
    "LogSoftmax": _log_softmax,
    "MatMul": _matmul,
    "Max": _reduction("max"),
    "Mean": _mean,
    "Min": _reduction("min"),
    "Mod": _truncate_remainder,
    "Prod": _reduction("prod"),
    "RealDiv": _divide,
    "Reciprocal": lambda emit, _, x: emit("divide", 1, x),
    "Relu": lambda emit, _, x: emit("maximum", x, 0),
    "Relu6": lambda emit, _, x: _clip(emit, x, 0, 6),
    "RightShift": _shift("right_shift"),
    "Round": lambda emit, _, x: emit("rint", x) if x.dtype.kind == "f" else x,
    "Rsqrt": lambda emit, _, x: emit("divide", 1, emit("sqrt", x)),
    "Select": _select,
    "Sigmoid": _sigmoid,
    "Softmax": _softmax,
    "Softplus": _softplus,
    "Square": lambda emit, _, x: _square(emit, x),
    "SquaredDifference": lambda emit, _, x, y: _square(emit, emit("subtract", x, y)),
    "Sum": _reduction("sum"),
    "TruncateDiv": _truncate_divide,
    "TruncateMod": _truncate_remainder,
}
