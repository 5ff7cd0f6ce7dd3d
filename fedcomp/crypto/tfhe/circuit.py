"""A spec lowered to an integer circuit, with what each party does around it in the clear."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from fedcomp.core.errors import BoundsError, CryptoError, TypeMismatchError
from fedcomp.core.ranges import Range
from fedcomp.core.structural import digest_of
from fedcomp.core.types import DType, TensorType
from fedcomp.core.values import Array, to_tensor
from fedcomp.crypto.encoding.grid import is_power_of_two
from fedcomp.crypto.tfhe.lowering import clear, fixed, outputs, signs
from fedcomp.crypto.tfhe.lowering.clear import Expr, Values
from fedcomp.crypto.tfhe.lowering.integers import twos
from fedcomp.crypto.tfhe.lowering.layout import Layout
from fedcomp.crypto.tfhe.lowering.plain import OFF_STEP_ULPS
from fedcomp.crypto.tfhe.lowering.refusal import Refusal, TooLarge, limited_work
from fedcomp.crypto.tfhe.lowering.rules import Rules
from fedcomp.crypto.tfhe.lowering.tensors import Interpreter, Known, Tensor, range_of
from fedcomp.crypto.tfhe.rows import RowSplit
from fedcomp.crypto.tfhe.spec import CircuitSpec, Operand, RowsSpec

_READS = {
    "client": clear.CLIENT,
    "public": clear.PUBLIC,
    "hidden": clear.HIDDEN,
    "cohort": clear.COHORT,
}


class Circuit:
    """Immutable. Made by `lower`; building one raises Refusal."""

    def __init__(self, spec: CircuitSpec, capacity: int, max_key_bytes: int) -> None:
        self.spec = spec
        self.capacity = capacity
        self.max_key_bytes = max_key_bytes
        # The most results of `each` that one sum adds up: one for each client, or for each row.
        self.summands = capacity
        self._split: RowSplit | None = None
        if isinstance(spec, RowsSpec):
            self.summands = spec.most_padded(capacity)
            self._split = RowSplit(spec, self.summands)
            spec = self._split.spec
        self._each = [(operand, Expr(_READS[operand.role])) for operand in spec.each_operands]
        self._after = [(operand, Expr(_READS[operand.role])) for operand in spec.after_operands]
        self._each_checks: list[Expr] = []
        self._after_checks: list[Expr] = []
        try:
            self._lay_out(spec, smooths=False)
        except TooLarge:
            raise
        except Refusal:
            # Saved keys pin the circuits that need no such approximation, so it comes second.
            self._lay_out(spec, smooths=True)

    def _lay_out(self, spec: CircuitSpec, *, smooths: bool) -> None:
        with limited_work(), signs.economical(self.has_rows):
            self._results = self._lower(spec, smooths)
        numbers = [opened.number for result in self._results for opened in result]
        self.layout = Layout(numbers, self.summands, self.is_summed, padded=self.has_rows)

    @property
    def has_rows(self) -> bool:
        return self._split is not None

    @property
    def is_summed(self) -> bool:
        return self.spec.sum_dtypes is not None

    @functools.cached_property
    def error_bounds(self) -> tuple[float, ...]:
        """For each result, how far any element may be from NumPy's; 0 where it is exact."""
        errors = (max((opened.error for opened in result), default=0.0) for result in self._results)
        return tuple(error * (1 + 1e-9) for error in errors)  # The bounds are floats themselves.

    @functools.cached_property
    def digest(self) -> bytes:
        return digest_of((self.spec, self.capacity, self.layout.fingerprint))

    def encode_client(self, values: Sequence[Any]) -> Array:
        """Returns one row of words or, for a map over rows, one for each row and its padding."""
        if not isinstance(self.spec, RowsSpec) or self._split is None:
            return self._encode_row(values)
        operands = [o for o in self.spec.each_operands if o.role != "hidden"]
        rows = list(map(self._encode_row, self._split.rows_of(_all_checked(operands, values))))
        padding = [self.layout.encode_padding()] * (self.spec.padded(len(rows)) - len(rows))
        return np.concatenate([*rows, *padding])

    def _encode_row(self, values: Sequence[Any]) -> Array:
        bound = _bind(self._each, ("client", "public"), values)
        clear.evaluate((check for check in self._each_checks if check.reads & clear.CLIENT), bound)
        return self.layout.encode_inputs(bound)

    def each_arguments(self, values: Sequence[Any]) -> list[Array]:
        bound = _bind(self._each, ("public", "hidden"), values)
        clear.evaluate((c for c in self._each_checks if not c.reads & clear.CLIENT), bound)
        return self.layout.arguments(self.layout.each, bound)

    def after_arguments(self, values: Sequence[Any], count: int) -> list[Array]:
        assert self.layout.after is not None
        bound = _bind(self._after, ("hidden",), values) | self._cohort(count)
        clear.evaluate(self._after_checks, bound)
        return self.layout.arguments(self.layout.after, bound)

    def decode(self, words: Array, count: int) -> list[Array]:
        numbers = self.layout.decode_outputs(words)
        if numbers is None:
            raise CryptoError("The result did not decrypt to a value that the circuit can give.")
        flat, values = iter(numbers), self._cohort(count)
        arrays = []
        for result, spec in zip(self._results, self.spec.result_types, strict=True):
            decoders = clear.evaluate([opened.decode for opened in result], values)
            elements = [decode(next(flat)) for decode in decoders]
            arrays.append(np.array(elements, spec.dtype).reshape(spec.static_shape))
        return arrays

    def __repr__(self) -> str:
        return f"Circuit({self.spec.each.name}, for up to {self.capacity} clients)"

    def _cohort(self, count: int) -> Values:
        cohorts = [expr for operand, expr in self._after if operand.role == "cohort"]
        return {expr: np.array(count, np.int64) for expr in cohorts}

    def _known(self, operand: Operand, expr: Expr) -> Known:
        cohort = Range(np.int64(1), np.int64(self.capacity), 1)
        return Known(expr, operand.type, cohort if operand.role == "cohort" else operand.range)

    def _lower(self, spec: CircuitSpec, smooths: bool) -> list[list[outputs.Opened]]:
        rules = Rules(spec.precompute, self.summands if self.is_summed else 1, smooths=smooths)
        interpreter = Interpreter(rules, spec.precompute)
        self._each_checks = rules.checks
        inputs = [self._known(*pair) for pair in self._each]
        tensors = interpreter.run(spec.each, inputs, [known.range for known in inputs])
        if spec.sum_dtypes is not None:
            totals = [
                [
                    outputs.total(
                        rules.fixed_of(element), element.dtype, dtype, self.summands, self.has_rows
                    )
                    for element in interpreter.elements(tensor).flat
                ]
                for tensor, dtype in zip(tensors, spec.sum_dtypes, strict=True)
            ]
            pairs = list(zip(totals, spec.sum_types, strict=True))
            if spec.after is None:
                return [[outputs.open_total(x, t.dtype) for x in sums] for sums, t in pairs]
            rules = Rules(spec.precompute, 1, smooths=smooths)
            interpreter = Interpreter(rules, spec.precompute)
            self._after_checks = rules.checks
            # The error of a sum over rows does not shrink with the number of clients.
            clients = 0 if self.has_rows else self.capacity
            settled = [_sum_tensor(rules, *pair, clients) for pair in pairs]
            inputs = [self._known(*pair) for pair in self._after]
            operands: list[Tensor] = [*(tensor for tensor, _ in settled), *inputs]
            ranges = [*(bounds for _, bounds in settled), *(known.range for known in inputs)]
            tensors = interpreter.run(spec.after, operands, ranges)
        return [
            [outputs.open_element(rules, element) for element in interpreter.elements(tensor).flat]
            for tensor in tensors
        ]


def _sum_tensor(
    rules: Rules, sums: list[fixed.Fixed], spec: TensorType, clients: int
) -> tuple[Array, Range]:
    try:
        sums = [fixed.settle(value, spec.dtype, may_wrap=False) for value in sums]
    except Refusal:
        raise Refusal(
            f"a sum that stays encrypted may overflow {spec.dtype}. Sum in a wider dtype"
        ) from None
    secrets = [rules.of_fixed(value, spec.dtype) for value in sums]
    steps = [_step_of(value, spec.dtype) for value in sums]
    for secret, step in zip(secrets, steps, strict=True):
        secret.span = attrs.evolve(secret.span, step=step)
        if secret.fixed is not None and secret.fixed.error:
            secret.curve = attrs.evolve(rules.curve_of(secret), clients=clients)
    elements = np.fromiter(secrets, object, len(secrets)).reshape(spec.static_shape)
    return elements, range_of(elements, spec.dtype, steps)


def _step_of(value: fixed.Fixed, dtype: DType) -> float:
    if dtype.kind != "f":
        return float(value.scale) if value.scale < 2**53 else 1.0
    return 0.0 if value.error else math.ldexp(1, twos(value.scale))


def _bind(
    operands: list[tuple[Operand, Expr]], roles: tuple[str, ...], values: Sequence[Any]
) -> Values:
    wanted = [pair for pair in operands if pair[0].role in roles]
    arrays = _all_checked([operand for operand, _ in wanted], values)
    return {expr: array for (_, expr), array in zip(wanted, arrays, strict=True)}


def _all_checked(operands: Sequence[Operand], values: Sequence[Any]) -> list[Array]:
    if len(operands) != len(values):
        labels = ", ".join(operand.label for operand in operands)
        raise TypeMismatchError(f"The circuit takes ({labels}) here, not {len(values)} values.")
    return [_checked(*pair) for pair in zip(operands, values, strict=True)]


def _checked(operand: Operand, value: Any) -> Array:
    """Concrete checks nothing, and gives a wrong number for a value out of range."""
    array = to_tensor(value, operand.type, operand.label)
    if array.dtype.kind not in "biuf":
        return array
    if not np.isfinite(array).all():
        raise BoundsError(f"{operand.label} is NaN or infinite, which cannot be encrypted.")
    bounds = operand.range
    if bounds is None or not operand.is_bounded:
        return array
    if np.any(array < bounds.low) or np.any(array > bounds.high):
        raise BoundsError(f"{operand.label} is outside its bounds, {bounds}.")
    if not _is_on_step(array, bounds.step):
        raise BoundsError(f"{operand.label} is not rounded to the step of its bounds, {bounds}.")
    return array


def _is_on_step(array: Array, step: Array) -> bool:
    if array.dtype.kind != "f":
        return bool(np.all(step == 1)) or not np.any(
            array.astype(object) % np.vectorize(int, otypes=[object])(step)
        )
    if np.all(step <= np.finfo(array.dtype).smallest_subnormal):
        return True
    left = np.abs(np.fmod(array.astype(np.float64), step))
    rounding = OFF_STEP_ULPS * np.spacing(np.abs(array)).astype(np.float64)
    allowed = np.where(is_power_of_two(step), 0.0, rounding)
    return bool(np.all(np.minimum(left, step - left) <= allowed))
