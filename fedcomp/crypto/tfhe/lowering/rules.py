"""Elementwise operations on single elements, each by the cheapest form that is right."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import TypeAlias

import attrs
import numpy as np

from fedcomp.core.errors import FedcompError
from fedcomp.core.types import DType
from fedcomp.crypto.tfhe.lowering import arithmetic, curves, fixed, gadgets, signs, smooth
from fedcomp.crypto.tfhe.lowering.clear import (
    CLIENT,
    Expr,
    call,
    constant,
    one_party_knows,
    reads_of,
)
from fedcomp.crypto.tfhe.lowering.compose import ORDERINGS, Scalar, compose
from fedcomp.crypto.tfhe.lowering.curves import Curve, Shape
from fedcomp.crypto.tfhe.lowering.fixed import Fixed
from fedcomp.crypto.tfhe.lowering.plain import (
    Plain,
    Span,
    hull,
    plain_constant,
    rounding,
    rounding_grid,
    step_grid,
)
from fedcomp.crypto.tfhe.lowering.refusal import Refusal, TooLarge, spend
from fedcomp.local.tensor import Op

BOOL = np.dtype(np.bool_)


@attrs.define(eq=False)
class Secret:
    """An encrypted element, in one form or both. The missing one is made when first needed."""

    dtype: DType
    span: Span
    curve: Curve | None = None
    fixed: Fixed | None = None
    op: Op | None = None  # What to blame if the curve turns out too wide to look up.
    function: smooth.Smooth | None = None  # If set, `fixed` is made from this.


Element: TypeAlias = Plain | Secret


@contextlib.contextmanager
def _attempt(failures: list[Refusal]) -> Iterator[None]:
    try:
        yield
    except TooLarge:
        raise
    except Refusal as refusal:
        failures.append(refusal)


class Rules:
    def __init__(self, precompute: bool, summed_clients: int, *, smooths: bool) -> None:
        """With `smooths`, functions of wide scores are approximated as in `smooth`."""
        self._smooths = smooths
        self.op: Op | None = None
        self._precompute = precompute
        self._clients = summed_clients
        # Evaluated even where the circuit turns out not to need the value, as in `log(x) * 0`.
        self.checks: list[Expr] = []
        self._sent: dict[Plain, Secret] = {}
        self._at_server: dict[Plain, Fixed] = {}
        # Floats that are exactly as `Bounds` rounded them, and how others were worked out.
        self.rounded: set[Plain] = set()
        self.origins: dict[Plain, tuple[Scalar, Sequence[Plain]]] = {}

    def apply(self, op: Scalar, args: Sequence[Element], span: Span | None = None) -> Element:
        spend(5)
        span = span or _span_of(op, args)
        if op.name == "where" and isinstance(args[0], Plain) and args[0].is_constant:
            return args[1] if args[0].expr.value else args[2]
        plains = [arg for arg in args if isinstance(arg, Plain)]
        reads = reads_of(plain.expr for plain in plains)
        in_the_clear = one_party_knows(reads) and (self._precompute or not reads & CLIENT)
        if len(plains) == len(args) and in_the_clear:
            try:
                expr = call(op, *(plain.expr for plain in plains))
            except FedcompError as error:
                raise Refusal(f"it fails on its constants: {error.message.rstrip('.')}") from None
            return Plain(expr, op.dtype, span) if reads else plain_constant(expr.value, op.dtype)
        args = [self.encrypted(arg) for arg in args]
        _check(op, args)
        if op.name == "cast" and op.dtype.kind == "b":
            return self.apply(Scalar("not_equal", BOOL), [args[0], _zero(args[0])])
        try:
            return self._as_smooth(op, args, span) or self._apply_encrypted(op, args, span)
        except FedcompError:
            raise Refusal(curves.MAY_NOT_BE_FINITE) from None

    def encrypted(self, element: Element) -> Element:
        """Has the client send what only it knows. What the server knows stays as it is."""
        if isinstance(element, Secret) or not element.expr.reads & CLIENT:
            return element
        if element not in self._sent:
            self._sent[element] = self._send(self._finite(element))
        return self._sent[element]

    def fixed_of(self, element: Element) -> Fixed:
        element = self.encrypted(element)
        if isinstance(element, Plain):
            if element not in self._at_server:
                self._at_server[element] = fixed.of_plain(self._finite(element))
            return self._at_server[element]
        if element.fixed is None:
            try:
                element.fixed = self._looked_up(element)
            except Refusal as refusal:
                if element.op is None:
                    rounding_grid(element.span, element.dtype, 1)  # Names missing bounds.
                refusal.op = refusal.op or element.op
                raise
            except FedcompError:
                raise Refusal(curves.MAY_NOT_BE_FINITE, element.op) from None
        return element.fixed

    def _looked_up(self, secret: Secret) -> Fixed:
        if secret.function:
            return smooth.to_fixed(secret.function, secret.dtype, self._clients)
        assert secret.curve is not None
        return curves.to_fixed(secret.curve, secret.span, self._clients)

    def curve_of(self, secret: Secret) -> Curve:
        if secret.curve is None:
            secret.curve = curves.of_fixed(self.fixed_of(secret), secret.dtype)
        return secret.curve

    def of_fixed(self, value: Fixed, dtype: DType, span: Span | None = None) -> Secret:
        """Also tightens the interval, where the program's own range says more."""
        span = span or Span.of_dtype(dtype)
        error = Fraction(value.error)
        if not error and value.low <= span.high and span.low <= value.high:
            low, high = (Fraction(end) / value.scale for end in (span.low, span.high))
            value = Fixed(value.number.within(math.floor(low), math.ceil(high)), value.scale)
        convert = float if dtype.kind == "f" else int
        slack = rounding(np.dtype(np.float64), value.reach) if error else 0
        low_end = max(span.low, convert(value.low - error) - slack)
        high_end = min(span.high, convert(value.high + error) + slack)
        return Secret(dtype, Span(low_end, high_end, span.step), fixed=value, op=self.op)

    def _finite(self, plain: Plain) -> Plain:
        if not plain.span.finite and not plain.is_constant:
            self.checks.append(call(fixed.check_finite, plain.expr))
        return plain

    def _send(self, plain: Plain) -> Secret:
        secret = Secret(plain.dtype, attrs.evolve(plain.span, finite=True))
        with _attempt([]):
            secret.fixed = fixed.of_plain(plain)
        if secret.fixed is not None and not secret.fixed.error:
            if signs.is_economical() and secret.fixed.number.size == 2:
                # `label` and `~label` then share their products with another flag.
                curve = self._curve_from_origin(plain)
                if curve is not None and curve.index.size == 2 and curve.is_constant:
                    return Secret(plain.dtype, secret.span, curve)
            if secret.fixed.number.size <= gadgets.MAX_TABLE or plain not in self.origins:
                return secret
        elif plain in self.rounded and (
            grid := step_grid(plain.span, plain.dtype, fixed.MAX_FLOAT_STEPS)
        ):
            secret.curve = curves.of_rounded_client_value(plain, grid)
            return secret
        secret.curve = self._curve_from_origin(plain)
        if secret.curve is None and (secret.fixed is None or secret.fixed.error):
            secret.curve = curves.of_any_client_float(plain)
        return secret

    def _curve_from_origin(self, plain: Plain) -> Curve | None:
        """A function of one small value is best sent as that value."""
        if plain not in self.origins:
            return None
        op, parents = self.origins[plain]
        if not all(parent.span.finite for parent in parents):
            return None  # The client may have masked a NaN, which it could not send.
        with _attempt([]):
            args = [self.encrypted(parent) for parent in parents]
            _check(op, args)
            forms = [self.curve_of(arg) if isinstance(arg, Secret) else arg for arg in args]
            if len({form.index for form in forms if isinstance(form, Curve)}) == 1:
                curve = compose(op, forms)
                return curve if curve.index.size <= gadgets.MAX_TABLE else None
        return None

    def _as_smooth(self, op: Scalar, args: Sequence[Element], span: Span) -> Secret | None:
        forms = [_smooth_form(arg) for arg in args] if self._smooths else [None]
        if any(form is None for form in forms) or not (function := smooth.extended(op, forms)):
            return None
        result = Secret(op.dtype, span, op=self.op, function=function)
        # A comparison with it is still exact, where it has a curve.
        if all(isinstance(arg, Plain) or arg.curve or not arg.function for arg in args):
            with _attempt([]):
                result.curve = self._as_one_curve(op, args)
        return result

    def _apply_encrypted(self, op: Scalar, args: Sequence[Element], span: Span) -> Element:
        failures: list[Refusal] = []
        secrets = [arg for arg in args if isinstance(arg, Secret)]
        curve = None
        with _attempt(failures):
            curve = self._as_one_curve(op, args)
        if curve is not None and curve.shape is Shape.STEP:
            # Left on a cheap index, it can still merge with other functions of that index.
            curve = curve if curve.is_cheap else curves.narrowed(curve)
        cheap = curve is not None and curve.is_cheap
        is_linear = arithmetic.is_linear(op, [isinstance(arg, Secret) for arg in args])
        if curve is None and not is_linear:
            with _attempt(failures):
                curve = self._as_joint_curve(op, args, gadgets.BOOTSTRAP_SIZE)
                cheap = curve is not None
        if cheap and not (is_linear and all(secret.fixed for secret in secrets)):
            return Secret(op.dtype, span, curve, op=self.op)
        with _attempt(failures):
            if op.name in ("equal", "not_equal") and len(secrets) == 1:
                return self._equal_by_order(op, args)
            if op.name in ORDERINGS | {"equal", "not_equal"} and (ranks := self._ranks(args)):
                return self.apply(op, ranks)
            result = self.of_fixed(self._as_fixed(op, args, not cheap), op.dtype, span)
            if curve is not None and _is_worth_keeping(curve, self.fixed_of(result)):
                result.curve = curve
            return result
        if curve is None:
            with _attempt(failures):
                curve = self._as_joint_curve(op, args, gadgets.MAX_TABLE)
        if curve is None or (
            curve.shape is Shape.ANY
            and curve.index.size > (curves.MAX_LISTED if curve.is_constant else gadgets.MAX_TABLE)
        ):
            decisions = [each for each in failures if each.reason == fixed.APPROXIMATE_DECISION]
            raise (decisions or failures)[-1]
        return Secret(op.dtype, span, curve, op=self.op)

    def _as_one_curve(self, op: Scalar, args: Sequence[Element]) -> Curve | None:
        forms = [self.curve_of(arg) if isinstance(arg, Secret) else arg for arg in args]
        indices = {form.index for form in forms if isinstance(form, Curve)}
        return compose(op, forms) if len(indices) == 1 else None

    def _as_joint_curve(self, op: Scalar, args: Sequence[Element], limit: int) -> Curve | None:
        secrets = [arg for arg in args if isinstance(arg, Secret)]
        if len(secrets) < 2:
            return None
        parts = [self._narrowest(secret) for secret in secrets]
        if math.prod(index.size for index in {part.index for part in parts}) > limit:
            return None
        shared = iter(curves.on_shared_index(parts))
        return compose(op, [next(shared) if isinstance(arg, Secret) else arg for arg in args])

    def _narrowest(self, secret: Secret) -> Curve:
        curve = self.curve_of(secret)
        few_values = secret.dtype.kind != "f" and secret.span.high - secret.span.low < 4
        if curve.index.size > 4 and (few_values or secret.fixed is not None):
            value = self.fixed_of(secret)
            if not value.error and value.number.size < curve.index.size:
                return curves.of_fixed(value, secret.dtype)
        return curves.narrowed(curve) if curve.shape is Shape.STEP else curve

    def _equal_by_order(self, op: Scalar, args: Sequence[Element]) -> Element:
        secret = next(arg for arg in args if isinstance(arg, Secret))
        if self.curve_of(secret).shape is not Shape.MONOTONE:
            return self.of_fixed(self._as_fixed(op, args, True), BOOL)
        below, up_to = (self.apply(Scalar(name, BOOL), args) for name in ("less", "less_equal"))
        equal = (self.fixed_of(up_to).whole() - self.fixed_of(below).whole()).within(0, 1)
        return self.of_fixed(Fixed(equal if op.name == "equal" else equal * -1 + 1), BOOL)

    def _ranks(self, args: Sequence[Element]) -> list[Secret] | None:
        """Floats that no fixed point holds exactly still compare exactly by their ranks."""
        secrets = [arg for arg in args if isinstance(arg, Secret)]
        if len(secrets) < 2 or secrets[0].dtype.kind != "f":
            return None
        if all(secret.fixed and not secret.fixed.error for secret in secrets):
            return None
        parts = [self.curve_of(secret) for secret in secrets]
        if not all(part.is_constant and not part.error for part in parts):
            return None
        tables = [fixed.check_finite(part.table().value) for part in parts]
        values = np.unique(np.concatenate(tables))
        ranks = [
            gadgets.lookup(part.index, constant(np.searchsorted(values, table)), 0, len(values))
            for part, table in zip(parts, tables, strict=True)
        ]
        return [self.of_fixed(Fixed(rank), np.dtype(np.int64)) for rank in ranks]

    def _as_fixed(self, op: Scalar, args: Sequence[Element], may_wrap: bool) -> Fixed:
        if op.name == "divide" and not (isinstance(args[1], Plain) and args[1].is_constant):
            return self._quotient(op, *args)
        if not arithmetic.has_rule(op):
            raise Refusal(arithmetic.NO_RULE)
        operands = [self.fixed_of(arg) for arg in args]
        return arithmetic.apply(op, operands, args[-1].dtype, may_wrap)

    def _quotient(self, op: Scalar, top: Element, bottom: Element) -> Fixed:
        """Multiplies by the reciprocal, which is a table or a number that the server works out."""
        span = bottom.span
        if span.may_be_zero or not span.finite:
            raise Refusal("it may divide by zero or by infinity")
        if isinstance(top, Plain) and top.is_constant:
            raise Refusal(arithmetic.NO_RULE)
        slack = 2 * rounding(op.dtype, 1 / min(abs(span.low), abs(span.high)))
        ends = Span(1 / span.high - slack, 1 / span.low + slack, 0)
        if not Span.of_dtype(op.dtype).holds(ends.low, ends.high):
            raise Refusal(curves.MAY_NOT_BE_FINITE)
        reciprocal = self.apply(op, [plain_constant(1, op.dtype), bottom], ends)
        if isinstance(reciprocal, Plain):
            # The smallest reciprocal needs digits too, or a mean over many clients has none.
            bits = 8 + math.ceil(min(16, math.log2(ends.reach * span.reach)))
            grid = rounding_grid(ends, op.dtype, max(bits, fixed.ROUNDED_BITS))
            inverse = Fixed(fixed.position_on(grid, reciprocal), grid.scale, grid.error)
        else:
            inverse = self.fixed_of(reciprocal)
        inverse = attrs.evolve(inverse, error=inverse.error + slack)
        return fixed.settle(fixed.multiply(self.fixed_of(top), inverse), op.dtype)


def _smooth_form(element: Element) -> object:
    """A constant's value, or a function of a score. None for anything else."""
    if isinstance(element, Plain):
        return element.expr.value if element.is_constant else None
    if element.function or element.fixed is None or element.dtype.kind != "f":
        return element.function
    return smooth.Smooth(element.fixed, element.dtype)


def _is_worth_keeping(curve: Curve, value: Fixed) -> bool:
    """A curve is dropped where the fixed-point form gives a better one."""
    if curve.is_cheap or curve.index is value.number:
        return not curve.error or bool(value.error)
    if value.error:
        return not curve.error or bool(curve.spacing)
    # A comparison with a threshold that the server works out spans twice the index's range.
    is_mixed = curve.index.code is None and not curve.is_constant
    if signs.is_economical() and is_mixed and value.number.size < 2 * curve.index.size:
        return False
    exact_and_no_wider = not curve.error and curve.index.size <= value.number.size
    return exact_and_no_wider and curve.shape is Shape.MONOTONE


def _zero(like: Element) -> Plain:
    return plain_constant(0, like.dtype)


def _span_of(op: Scalar, args: Sequence[Element]) -> Span:
    """For the steps of a reduction, which have no range in the program."""
    if op.name in ("where", "minimum", "maximum"):
        return hull([arg.span for arg in args[-2:]], op.dtype)
    return Span.of_dtype(op.dtype)


def _check(op: Scalar, args: Sequence[Element]) -> None:
    makes_whole = op.name == "cast" and op.dtype.kind in "iu" and args[0].dtype.kind == "f"
    if (makes_whole or op.bounds is not None) and not args[0].span.finite:
        raise Refusal("its operand may be NaN or infinite within the bounds")
    if makes_whole and not Span.of_dtype(op.dtype).holds(
        int(args[0].span.low), int(args[0].span.high)
    ):
        raise Refusal(f"its result may overflow {op.dtype}")
    if op.bounds is not None and not op.bounds.clip:
        ends = attrs.evolve(op.bounds, step=None).range_for(op.dtype)
        rounded = op.bounds.range_for(op.dtype)
        span = args[0].span
        if not any(
            r.low.item() <= span.low and span.high <= r.high.item() for r in (ends, rounded)
        ):
            raise Refusal(
                f"nobody can check an encrypted value against {op.bounds}, and it is only known "
                f"to lie in {span.low:g}..{span.high:g}. Widen those bounds, or pass clip=True"
            )
    if op.name == "power" and op.dtype.kind == "i" and args[1].span.low < 0:
        raise Refusal("an integer may have a negative power")
    # An encrypted zero has no sign, and dividing by zero would show it.
    if op.dtype.kind == "f" and op.name in ("divide", "floor_divide", "power"):
        divisor = args[0] if op.name == "power" else args[1]
        divides = op.name != "power" or args[1].span.low < 0
        if divides and isinstance(divisor, Secret) and divisor.span.may_be_zero:
            raise Refusal("it may divide by an encrypted zero")
