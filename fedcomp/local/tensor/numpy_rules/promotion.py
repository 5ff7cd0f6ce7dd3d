"""Which dtype an operation works in, and how its operands get there."""

from __future__ import annotations

from typing import Any

import numpy as np

from fedcomp.core.bounds import Bounds
from fedcomp.core.errors import TracingError, TypeMismatchError
from fedcomp.core.types import STRING, DType, to_dtype
from fedcomp.local.tensor.tracer import (
    Tracer,
    as_constant,
    emit,
    implements,
    is_traced,
    is_weak,
    lift,
)

_WEAK_DTYPES = {int: np.int64, float: np.float64, complex: np.complex128}
_KIND_ORDER = {"b": 0, "i": 1, "u": 1, "f": 2, "c": 3}


def dtype_of(value: Any) -> DType:
    if type(value) in _WEAK_DTYPES:
        return np.dtype(_WEAK_DTYPES[type(value)])
    return lift(value).dtype if is_traced(value) else to_dtype(as_constant(value).dtype)


def promote(*values: Any) -> DType:
    """The common dtype by NEP 50, whichever NumPy is installed: Python numbers only add a kind."""
    dtypes = [dtype_of(value) for value in values]
    if any(dtype == STRING for dtype in dtypes):
        if not all(dtype == STRING for dtype in dtypes):
            raise TypeMismatchError("Strings cannot be combined with numbers.")
        return STRING
    strong = [dtype for dtype, value in zip(dtypes, values, strict=True) if not is_weak(value)]
    if not strong:
        return np.result_type(*dtypes)
    result = np.result_type(*strong)
    for dtype in dtypes:
        if dtype.kind == "c" and result.kind == "f":
            result = np.result_type(result, np.complex64)
        elif _KIND_ORDER[dtype.kind] > _KIND_ORDER[result.kind]:
            result = np.result_type(result, dtype)
    return result


@implements(Tracer.astype)
def cast(value: Any, dtype: Any) -> Tracer:
    """As `astype`, except that a Python integer must fit. `float` and `int` mean 64 bits."""
    try:
        dtype = to_dtype(np.dtype(dtype))
    except TypeError:
        raise TypeMismatchError("A traced value can only be cast to a NumPy number type.") from None
    if (dtype == STRING) != (dtype_of(value) == STRING):
        raise TracingError("A cast between strings and numbers cannot be traced.")
    if dtype == STRING:
        return lift(value)
    if isinstance(value, Tracer) and value.dtype == dtype:
        return Tracer(value.builder, value.id)
    if is_traced(value):
        if is_weak(value) and value.dtype.kind == "i" and dtype.kind in "iu" and dtype != np.int64:
            limits = np.iinfo(dtype)
            value = emit("bounded", value, bounds=Bounds(limits.min, limits.max))
        return emit("cast", value, dtype=dtype)
    if type(value) is int and not fits(value, dtype):
        raise TypeMismatchError(
            f"The Python integer {value} does not fit {dtype}. Widen the array with .astype first."
        )
    with np.errstate(over="ignore"):
        array = np.array(value, dtype) if type(value) is int else as_constant(value).astype(dtype)
    return emit("constant", value=array)


def fits(number: int, dtype: DType) -> bool:
    if dtype.kind in "iu":
        return bool(np.iinfo(dtype).min <= number <= np.iinfo(dtype).max)
    return number.bit_length() < 1024
