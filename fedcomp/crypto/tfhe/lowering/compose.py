"""Applies an elementwise operation to curves, and works out what is still known of the result."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from fedcomp.core.bounds import Bounds
from fedcomp.core.errors import FedcompError
from fedcomp.core.types import DType
from fedcomp.crypto.tfhe.lowering.clear import call
from fedcomp.crypto.tfhe.lowering.curves import MAX_LISTED, MAY_NOT_BE_FINITE, Curve, Shape
from fedcomp.crypto.tfhe.lowering.fixed import APPROXIMATE_DECISION, check_finite
from fedcomp.crypto.tfhe.lowering.plain import Plain, Span, rounding
from fedcomp.crypto.tfhe.lowering.refusal import Refusal
from fedcomp.local.tensor import OPS

ORDERINGS = frozenset({"less", "less_equal"})
_ARITHMETIC = frozenset({"negative", "add", "subtract", "multiply", "divide", "cast"})
# Monotone in each operand, float rounding included.
_MONOTONE = _ARITHMETIC | {
    *("minimum", "maximum", "sign", "floor", "ceil", "rint", "trunc", "sqrt", "bounded", "where"),
    *("floor_divide", "right_shift"),
}
# Monotone up to a few last digits, which NumPy does not round correctly.
NEARLY_MONOTONE = frozenset({"exp", "expm1", "log", "log1p", "log2", "log10", "tanh", "arctan"})
_LIBRARY_ULPS = 8


@attrs.frozen
class Scalar:
    """An elementwise operation, as it applies to one element."""

    name: str
    dtype: DType
    bounds: Bounds | None = None

    def __call__(self, *args: Any) -> Any:
        if self.name == "cast":
            result = np.asarray(args[0]).astype(self.dtype)
        elif self.bounds is not None:
            result = self.bounds.apply(np.asarray(args[0]))
        else:
            result = OPS[self.name].evaluate(*map(np.asarray, args))
        return np.asarray(result, self.dtype)[()]


def compose(op: Scalar, args: Sequence[Curve | Plain]) -> Curve:
    """The curves in `args` share one index, and the server knows the other operands."""
    curves = [arg for arg in args if isinstance(arg, Curve)]
    if op.bounds is not None:
        # Reachable values were proved to be in range. Tables hold unreachable ones too.
        op = attrs.evolve(op, bounds=attrs.evolve(op.bounds, clip=True))
    shape, ends = _shape(op, args) if len(curves) == 1 else (Shape.ANY, None)
    value = call(op, *(arg.value if isinstance(arg, Curve) else arg.expr for arg in args))
    curve = Curve(curves[0].index, value, op.dtype, shape)
    if ends:
        spacing, gaps = _spacing(op, args)
        curve = attrs.evolve(curve, ends=ends, spacing=spacing, gaps=gaps)
    if any(each.error for each in curves):
        if len(curves) > 1:
            raise Refusal("its operands are only approximate under encryption")
        try:
            clients = curves[0].clients if op.name == "cast" and op.dtype.kind == "f" else 0
            curve = attrs.evolve(curve, error=_error(op, args, curve), clients=clients)
        except FedcompError:
            raise Refusal(MAY_NOT_BE_FINITE) from None
    return curve


def _the_curve(args: Sequence[Curve | Plain]) -> tuple[int, Curve]:
    return next((at, arg) for at, arg in enumerate(args) if isinstance(arg, Curve))


def _shape(op: Scalar, args: Sequence[Curve | Plain]) -> tuple[Shape, tuple[Any, Any] | None]:
    at, curve = _the_curve(args)
    if curve.shape is not Shape.MONOTONE:
        return curve.shape, None
    if op.name in ORDERINGS:
        return Shape.STEP, None
    if op.name == "abs":
        monotone = curve.ends[0] >= 0 or curve.ends[1] <= 0
    elif (op.name, at) == ("divide", 1):
        monotone = curve.ends[0] > 0 or curve.ends[1] < 0
    elif op.name in ("divide", "floor_divide", "right_shift"):
        other = args[1]
        monotone = isinstance(other, Plain) and (
            0 <= other.span.low <= other.span.high < 8 * op.dtype.itemsize
            if op.name == "right_shift"
            else not other.span.may_be_zero
        )
    else:
        nearly = op.name in NEARLY_MONOTONE and curve.index.size <= MAX_LISTED
        monotone = nearly or (op.name in _MONOTONE and (op.name, at) != ("where", 0))
    ends = _ends(op, args) if monotone else None
    return (Shape.MONOTONE if ends else Shape.ANY), ends


def _ends(op: Scalar, args: Sequence[Curve | Plain]) -> tuple[Any, Any] | None:
    """The extremes over the operands' corners, or None if any wraps or is not finite."""
    sides = [a.ends if isinstance(a, Curve) else (a.span.low, a.span.high) for a in args]
    if not all(arg.span.finite for arg in args if isinstance(arg, Plain)):
        return None
    if not all(math.isfinite(end) for side in sides for end in side):
        return None
    columns = zip(*itertools.product(*sides), strict=True)
    if op.name == "cast" and op.dtype.kind != "f":
        results = [int(end) for end in sides[0]]
    elif op.dtype.kind == "f" or op.name in ("bounded", "where"):
        with np.errstate(all="ignore"):
            results = op(*(np.array(c, a.dtype) for c, a in zip(columns, args, strict=True)))
        results = np.asarray(results).tolist()
    else:
        results = OPS[op.name].evaluate(*(np.array(c, object) for c in columns)).tolist()
    whole = Span.of_dtype(op.dtype)
    if not all(whole.holds(result, result) for result in results):
        return None
    return min(results), max(results)


def _spacing(op: Scalar, args: Sequence[Curve | Plain]) -> tuple[float, float]:
    """Neighbouring sums stay apart in a mean, and in a change of units, until floats run out."""
    _, curve = _the_curve(args)
    spacing, gaps = curve.spacing, curve.gaps
    other = next((arg.span for arg in args if isinstance(arg, Plain)), None)
    if not spacing or op.name not in _ARITHMETIC:
        return 0.0, 0.0
    if op.dtype.kind != "f":
        return (spacing, gaps) if other is None and curve.dtype.kind != "f" else (0.0, 0.0)
    if other is not None and op.name in ("add", "subtract"):
        gaps += other.reach / spacing
    elif other is not None:
        if other.may_be_zero or (op.name == "divide" and args[1] is curve):
            return 0.0, 0.0
        spacing *= 1 / other.reach if op.name == "divide" else min(abs(other.low), abs(other.high))
    floats = np.finfo(op.dtype)
    apart = gaps <= 2 ** (floats.nmant - 1) and spacing >= floats.tiny
    return (spacing, gaps) if apart else (0.0, 0.0)


def _error(op: Scalar, args: Sequence[Curve | Plain], result: Curve) -> float:
    at, curve = _the_curve(args)
    others = [arg for arg in args if isinstance(arg, Plain)]
    linear = op.name in _ARITHMETIC and (op.name, at) != ("divide", 1)
    if linear and op.dtype.kind == "f" and result.shape is Shape.MONOTONE:
        error = curve.error
        if op.name == "divide" and curve.clients and others[0].is_cohort:
            reach = (max(map(abs, curve.ends)) + error) / curve.clients
            return error / curve.clients + 8 * rounding(op.dtype, reach)
        if op.name in ("multiply", "divide"):
            span = others[0].span
            error *= span.reach if op.name == "multiply" else 1 / min(abs(span.low), abs(span.high))
        return error + 2 * rounding(op.dtype, max(map(abs, result.ends)) + error)
    if op.name in ("abs", "sin", "cos"):
        return curve.error + (op.name != "abs") * 2 * _LIBRARY_ULPS * rounding(op.dtype, 1)
    known = curve.is_constant and all(other.is_constant for other in others)
    monotone = op.name in _MONOTONE | NEARLY_MONOTONE | ORDERINGS
    if not (known and monotone) or (op.name in ("divide", "floor_divide") and at == 1):
        approximate = "it reads a value that is only approximate under encryption"
        raise Refusal(approximate if op.dtype.kind == "f" else APPROXIMATE_DECISION)
    middle = curve.table().value.astype(np.float64)
    margin = curve.error + rounding(middle.dtype, float(np.abs(middle).max()))
    with np.errstate(all="ignore"):
        nudged = [(middle + nudge).astype(curve.dtype) for nudge in (-margin, 0, margin)]
        below, found, above = (
            op(*(values if isinstance(arg, Curve) else arg.expr.value for arg in args))
            for values in nudged
        )
    if op.dtype.kind != "f":
        if np.any(below != found) or np.any(above != found):
            raise Refusal(APPROXIMATE_DECISION)
        return 0.0
    below, found, above = (check_finite(part).astype(np.float64) for part in (below, found, above))
    error = float(np.maximum(np.abs(below - found), np.abs(above - found)).max())
    if op.name in NEARLY_MONOTONE:
        error += 2 * _LIBRARY_ULPS * rounding(op.dtype, float(np.abs(found).max()) + error)
    return error
