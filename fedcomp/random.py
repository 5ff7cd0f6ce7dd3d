"""Random numbers in a `numpy_computation`: fresh for each client and call, from a secure source.

The parameters are those of NumPy's `Generator`. Any of them may be traced, and so may a size.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from fedcomp.core.bounds import Bounds
from fedcomp.core.errors import TracingError, TypeMismatchError, located
from fedcomp.local.tensor.numpy_rules.promotion import cast
from fedcomp.local.tensor.numpy_rules.shapes import broadcast_to, checked
from fedcomp.local.tensor.tracer import ACTIVE_BUILDER, Tracer, emit, is_traced, lift

__all__ = ["discrete_gaussian", "integers", "laplace", "normal", "uniform"]


def normal(loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
    """Draws from the normal distribution whose standard deviation is `scale`."""
    with located():
        _require_trace("normal")
        return _scaled("random_normal", cast(loc, np.float64), scale, size)


def laplace(loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
    """Draws from the Laplace distribution whose variance is `2 * scale**2`."""
    with located():
        _require_trace("laplace")
        return _scaled("random_laplace", cast(loc, np.float64), scale, size)


def discrete_gaussian(scale: Any, size: Any = None) -> Any:
    """Draws whole numbers, as float64, for differential privacy. `scale` is one number."""
    with located():
        _require_trace("discrete_gaussian")
        scale = cast(scale, np.float64)
        if scale.ndim:
            raise TypeMismatchError(f"A discrete Gaussian's scale is one number, not {scale.type}.")
        like = broadcast_to(lift(0.0), () if size is None else size)
        return emit("random_discrete_gaussian", like, scale)


def uniform(low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
    """Draws evenly from `[low, high)`. As in NumPy, rounding can give `high` itself."""
    with located():
        _require_trace("uniform")
        start, end = (
            cast(each, np.float64) if is_traced(each) else np.asarray(each, np.float64)
            for each in (low, high)
        )
        return _scaled("random_uniform", lift(start), end - start, size)


def integers(
    low: Any, high: Any = None, size: Any = None, dtype: Any = np.int64, endpoint: bool = False
) -> Any:
    """Draws evenly from `[low, high)`, or from `[0, low)`. With `endpoint`, the top is included."""
    with located():
        _require_trace("integers")
        if np.dtype(dtype).kind not in "iu":
            raise TypeMismatchError(f"fc.random.integers draws integers, not {np.dtype(dtype)}.")
        low, high = (0, low) if high is None else (low, high)
        low, high = (end if type(end) is int else _to_integers(end) for end in (low, high))
        first = _to_end(low, dtype)
        first = checked(first, low <= high if endpoint else low < high, "integers")
        last = _to_end(high if endpoint else high - 1, dtype)
        if size is not None:
            first, last = broadcast_to(first, size), broadcast_to(last, size)
        drawn = emit("random_integers", first, last)
        return Tracer(drawn.builder, drawn.id, is_scalar=True)


def _require_trace(name: str) -> None:
    if ACTIVE_BUILDER.get() is None:
        raise TracingError(
            f"fc.random.{name} works only inside a numpy_computation, where it draws anew for "
            "each client and call. Apply that computation with federated_map or federated_eval."
        )


def _scaled(op: str, centre: Tracer, scale: Any, size: Any) -> Tracer:
    holds = (lift(scale) if is_traced(scale) else np.asarray(scale)) >= 0
    scale = checked(cast(scale, np.float64), holds, "negative")
    shape = (centre + scale).shape if size is None else size
    standard = emit(op, broadcast_to(lift(0.0), shape))
    result: Tracer = broadcast_to(centre, shape) + broadcast_to(scale, shape) * standard
    # NumPy gives one draw as a Python float, which leaves a float32 that it is added to a float32.
    result.is_weak = size is None and result.ndim == 0
    return result


def _to_integers(end: Any) -> Any:
    end = lift(end) if is_traced(end) else np.asarray(end)
    if end.dtype.kind not in "iu":
        raise TypeMismatchError(f"The ends of fc.random.integers are integers, not {end.dtype}.")
    return int(end) if not is_traced(end) and end.ndim == 0 else end


def _to_end(end: Any, dtype: Any) -> Tracer:
    """Converts to `dtype`, which the end must fit."""
    if type(end) is not int and not np.can_cast(end.dtype, dtype):
        end = emit("bounded", end, bounds=Bounds(np.iinfo(dtype).min, np.iinfo(dtype).max))
    return cast(end, dtype)
