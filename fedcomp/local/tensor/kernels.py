"""The operations that run only in the clear. To add one, add an entry to `STACKED` or `_UFUNCS`.

An entry needs no other rule. Range analysis takes its result to be any value of its dtype, a
batch of clients runs it row by row, it is stored by name, and circuits refuse it.

Sites run these on plans from a server that they do not trust. So an entry must set every element
of its result, check each index and size itself, and keep data out of its errors.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from fedcomp.core.errors import CompileError, InvalidValueError
from fedcomp.core.types import TensorType
from fedcomp.core.values import Array
from fedcomp.local.tensor import draws
from fedcomp.local.tensor.definition import (
    ANY,
    NUMBER,
    REAL,
    OpDef,
    broadcast_shapes,
    checked_indices,
    elementwise_type,
    is_axis,
    is_int,
    known_axes,
    one_of,
    require,
    shared_dtype,
    tuple_of,
)
from fedcomp.local.tensor.stacked import LAPACK, Stacked

# What `check` can say. A plan names one, so that a server cannot write a site's errors.
REASONS = {
    "sizes": "The sizes of two arrays do not match.",
    "empty": "An array is empty, or holds only NaN.",
    "index": "An index is out of range. Limit it with np.clip.",
    "negative": "A count, a weight or a scale is negative or NaN.",
    "bincount": "np.bincount takes integers from 0 up, and below minlength if that is given. "
    "Raise minlength, or limit them with np.clip.",
    "integers": "fc.random.integers needs low < high.",
}
PAD_MODES = ("edge", "reflect", "symmetric", "wrap", "mean", "median", "minimum", "maximum")
PICKING_METHODS = ("lower", "higher", "nearest", "inverted_cdf", "closest_observation")
QUANTILE_METHODS = (
    *("linear", "midpoint", "hazen", "weibull", "median_unbiased", "normal_unbiased"),
    *("averaged_inverted_cdf", "interpolated_inverted_cdf", *PICKING_METHODS),
)
COMBINERS: dict[str, np.ufunc] = {
    each.__name__: each for each in (np.add, np.subtract, np.multiply, np.minimum, np.maximum)
}
_ORDERED = "biufU"
_MAX_LENGTH = 2**48  # More than any memory holds. Near 2**63, NumPy's own sums of sizes overflow.


def _median(x: Array) -> Any:
    return np.median(x, -1) if x.size else np.full(x.shape[:-1], np.nan)


def _skipping_nan(function: Callable[[Array], Any], x: Array, *sizes: int) -> Array:
    """NumPy's own functions warn of a row that is all NaN."""
    result = np.full((*x.shape[:-1], *sizes), np.nan, x.dtype)
    for row in np.ndindex(x.shape[:-1]):
        if (present := x[row][~np.isnan(x[row])]).size:
            result[row] = function(present)
    return result


def _quantile_type(x: TensorType, q: TensorType, method: str, skips_nan: bool) -> TensorType:
    require(q.dtype == np.float64 and len(known_axes(q)) == 1, "q is a vector of float64")
    is_exact = method in PICKING_METHODS and not skips_nan
    require(is_exact or x.dtype.kind == "f", "only floats can be interpolated")
    return TensorType(x.dtype, (*known_axes(x, 0)[:-1], *known_axes(q)))


def _quantile(x: Array, q: Array, method: Any, skips_nan: bool) -> Array:
    if not np.all((q >= 0) & (q <= 1)):
        raise InvalidValueError("A quantile lies from 0 to 1, and a percentile from 0 to 100.")
    if skips_nan:
        return _skipping_nan(lambda row: np.quantile(row, q, method=method), x, q.size)
    if x.shape[-1] == 0:
        raise InvalidValueError("An empty array has no quantiles. np.nanquantile gives NaN.")
    return np.moveaxis(np.quantile(x, q, -1, method=method), 0, -1)


def _svd(x: Array, **options: Any) -> Any:
    if not np.isfinite(x).all():  # On these, LAPACK may never return.
        raise InvalidValueError("A matrix with NaN or infinity has no singular values.")
    return np.linalg.svd(x, **options)


def _rank_at_most(m: Any, n: Any) -> dict[str, Any]:
    return {"k": np.minimum(m, n)}


def _overlaps(m: int, n: int, mode: str) -> dict[str, int]:
    require(m > 0 and n > 0, "an array is empty")
    return {"k": {"full": m + n - 1, "same": max(m, n), "valid": abs(m - n) + 1}[mode]}


def _running(ufunc: np.ufunc) -> Callable[[Array], Array]:
    return lambda x: ufunc.accumulate(x, -1, x.dtype)


def _length(size: Any) -> int:
    if not 0 <= int(size) <= _MAX_LENGTH:
        raise InvalidValueError("A size is negative, or too large for any array.")
    return int(size)


def _arange(start: Any, stop: Any, step: Any) -> Array:
    if step == 0:
        raise InvalidValueError("A step cannot be zero.")
    count = _length(max(0, -((int(start) - int(stop)) // int(step))))
    return np.arange(count, dtype=np.int64) * np.int64(step) + np.int64(start)


def _slice_positions(length: Array, *parts: Array) -> Array:
    return _arange(*slice(*map(int, parts)).indices(_length(length)))


_TRIANGLE = {"UPLO": one_of("L", "U")}
_SLIDING: dict[str, Any] = {
    "params": {"mode": one_of("full", "same", "valid")},
    "sizes": _overlaps,
    "stacks": False,
    "is_traced": True,
}

STACKED = {
    "sort": Stacked("(n)->(n)", _ORDERED, np.sort),
    "argsort": Stacked("(n)->(n)", _ORDERED, lambda x: x.argsort(kind="stable"), dtype=np.int64),
    "median": Stacked("(n)->()", "f", _median),
    "nanmedian": Stacked("(n)->()", "f", functools.partial(_skipping_nan, np.median)),
    "cumprod": Stacked("(n)->(n)", NUMBER, _running(np.multiply)),
    "cummin": Stacked("(n)->(n)", "biuf", _running(np.minimum)),
    "cummax": Stacked("(n)->(n)", "biuf", _running(np.maximum)),
    "flatnonzero": Stacked("(n)->(k)", "b", np.flatnonzero, dtype=np.int64, stacks=False),
    "arange": Stacked("(),(),()->(k)", "i", _arange, dtype=np.int64, stacks=False),
    "slice_positions": Stacked(
        "(),(),(),()->(k)", "i", _slice_positions, dtype=np.int64, stacks=False
    ),
    "interp": Stacked("(m),(n),(n)->(m)", "f", np.interp, dtype=np.float64, stacks=False),
    "convolve": Stacked("(m),(n)->(k)", "biufc", np.convolve, **_SLIDING),
    "correlate": Stacked("(m),(n)->(k)", "biufc", np.correlate, **_SLIDING),
    "solve": Stacked("(n,n),(n,m)->(n,m)", LAPACK, np.linalg.solve),
    "inv": Stacked("(n,n)->(n,n)", LAPACK, np.linalg.inv, is_traced=True),
    "cholesky": Stacked("(n,n)->(n,n)", LAPACK, np.linalg.cholesky, is_traced=True),
    "det": Stacked("(n,n)->()", LAPACK, np.linalg.det, is_traced=True),
    "slogdet": Stacked(
        "(n,n)->(),()", LAPACK, np.linalg.slogdet, is_traced=True, result_names="sign logabsdet"
    ),
    "eigvalsh": Stacked("(n,n)->(n)", LAPACK, np.linalg.eigvalsh, params=_TRIANGLE, is_traced=True),
    "eigh": Stacked(
        "(n,n)->(n),(n,n)",
        LAPACK,
        np.linalg.eigh,
        params=_TRIANGLE,
        is_traced=True,
        result_names="eigenvalues eigenvectors",
    ),
    "qr": Stacked(
        "(m,n)->(m,k),(k,n)",
        LAPACK,
        np.linalg.qr,
        sizes=_rank_at_most,
        is_traced=True,
        result_names="Q R",
    ),
    "svdvals": Stacked(
        "(m,n)->(k)", LAPACK, functools.partial(_svd, compute_uv=False), sizes=_rank_at_most
    ),
    "svd": Stacked(
        "(m,n)->(m,k),(k),(k,n)",
        LAPACK,
        functools.partial(_svd, full_matrices=False),
        sizes=_rank_at_most,
        result_names="U S Vh",
    ),
    "svd_full": Stacked(
        "(m,n)->(m,m),(k),(n,n)", LAPACK, _svd, sizes=_rank_at_most, result_names="U S Vh"
    ),
}
_UFUNCS: tuple[np.ufunc, ...] = (
    *(np.tan, np.arcsin, np.arccos, np.arctan2, np.sinh, np.cosh, np.arcsinh, np.arccosh),
    *(np.arctanh, np.hypot, np.cbrt, np.copysign, np.deg2rad, np.rad2deg, np.radians, np.degrees),
    *(np.heaviside, np.logaddexp2, np.nextafter),
)


def _sized_type(x: TensorType, *sizes: TensorType, shape: tuple[int | None, ...]) -> TensorType:
    """Each None in `shape` stands for one of the operands after the first."""
    require(list(sizes) == [TensorType(np.int64)] * shape.count(None), "a size is an int64")
    require(shape.count(-1) <= 1, "only one size can be -1")
    return TensorType(x.dtype, [None if size == -1 else size for size in shape])


def _sized(function: Callable[..., Array], least: int) -> OpDef:
    def evaluate(x: Array, *sizes: Array, shape: tuple[int | None, ...]) -> Array:
        given = iter(sizes)
        return function(x, [_length(next(given)) if size is None else size for size in shape])

    is_shape = tuple_of(lambda size: size is None or (is_int(size) and size >= least))
    return OpDef(None, ANY, {"shape": is_shape}, _sized_type, evaluate)


def _check_type(x: TensorType, holds: TensorType, reason: str) -> TensorType:
    require(holds == TensorType(np.bool_), "the condition is one bool")
    return x


def _check(x: Array, holds: Array, reason: str) -> Array:
    if not holds:
        raise InvalidValueError(REASONS[reason])
    return x


def _scatter_type(x: TensorType, positions: TensorType, values: TensorType, how: str) -> TensorType:
    require(positions.dtype.kind in "iu", "positions must be integers")
    require(how == "set" or x.dtype.kind in "biufc", "strings cannot be combined")
    require(how != "subtract" or x.dtype.kind != "b", "bools cannot be subtracted")
    shared_dtype(x, values)
    shape = known_axes(positions)
    spread = broadcast_shapes(shape, known_axes(values)) or ()
    require(TensorType(x.dtype, shape).admits_shape(spread), "the values do not fit the positions")
    return x


def _scatter(x: Array, positions: Array, values: Array, how: str) -> Array:
    """Positions count through `x` in C order. Of two values set at one, the later stays."""
    flat, indices = x.flatten(), checked_indices(positions, x.size).ravel()
    values = np.broadcast_to(values, positions.shape).ravel()
    if how == "set":
        flat[indices] = values
    else:
        COMBINERS[how].at(flat, indices, values)
    return flat.reshape(x.shape)


def _pad_type(x: TensorType, widths: tuple[tuple[int, int], ...], mode: str) -> TensorType:
    require(0 < len(widths) == len(known_axes(x)), "each axis needs two widths")
    pairs = zip(known_axes(x), widths, strict=True)
    return TensorType(x.dtype, [None if n is None else n + sum(pair) for n, pair in pairs])


def _is_width_pair(pair: Any) -> bool:
    return tuple_of(is_axis)(pair) and len(pair) == 2 and sum(pair) <= _MAX_LENGTH


def _random(arity: int, kinds: str, draw: Callable[..., Array]) -> OpDef:
    def infer(*types: TensorType) -> TensorType:
        require(types[0].dtype.kind != "f" or types[0].dtype == np.float64, "it draws float64")
        return elementwise_type(*types)

    def refuse(*operands: Array) -> NoReturn:
        raise CompileError("A random number is drawn only when its program runs in the clear.")

    return OpDef(arity, kinds, {}, infer, refuse, draw=draw)


KERNELS = {
    **{name: entry.definition() for name, entry in STACKED.items()},
    **{each.__name__: OpDef(each.nin, "f", {}, elementwise_type, each) for each in _UFUNCS},
    "reshape_to_sizes": _sized(np.reshape, least=-1),
    "broadcast_to_sizes": _sized(np.broadcast_to, least=0),
    "check": OpDef(2, ANY, {"reason": one_of(*REASONS)}, _check_type, _check),
    "scatter": OpDef(3, ANY, {"how": one_of("set", *COMBINERS)}, _scatter_type, _scatter),
    "quantile": OpDef(
        2,
        REAL,
        {"method": one_of(*QUANTILE_METHODS), "skips_nan": lambda flag: type(flag) is bool},
        _quantile_type,
        _quantile,
    ),
    # Never NumPy's mode "empty", which would show whatever the memory held.
    "pad": OpDef(
        1,
        "biuf",
        {"widths": tuple_of(_is_width_pair), "mode": one_of(*PAD_MODES)},
        _pad_type,
        lambda x, widths, mode: np.pad(x, widths, mode),
    ),
    "random_uniform": _random(1, "f", draws.uniform),
    "random_normal": _random(1, "f", draws.normal),
    "random_laplace": _random(1, "f", draws.laplace),
    "random_discrete_gaussian": _random(2, "f", draws.discrete_gaussian),
    "random_integers": _random(2, "iu", draws.integers),
}
