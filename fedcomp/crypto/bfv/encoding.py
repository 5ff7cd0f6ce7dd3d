"""Tensors to plaintext slots, and summed slots back to tensors."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from fedcomp.core.cancellation import raise_if_cancelled
from fedcomp.core.errors import BoundsError, CryptoError, ResultOverflowError, TypeMismatchError
from fedcomp.core.ranges import Range, counting_dtype
from fedcomp.core.values import Array
from fedcomp.crypto.bfv import wide
from fedcomp.crypto.bfv.field import Field, exponent_of, is_power_of_two
from fedcomp.crypto.bfv.layout import Digits, Layout, Residues

_CHUNK_WORDS = 2**15  # Keeps temporaries in the processor's cache, and cancellation prompt.
_MIN_CHUNK = 2**10
_MANTISSA_BITS = 53


def empty_lanes(layout: Layout) -> list[Array]:
    """For each lane, a matrix with one row of slots for each ciphertext."""
    return [
        np.zeros((lane.ciphertexts, lane.parameters.degree), np.uint64) for lane in layout.lanes
    ]


def encode(layout: Layout, arrays: Sequence[Array]) -> list[Array]:
    if len(arrays) != len(layout.fields):
        raise TypeMismatchError(f"The sum takes {len(layout.fields)} tensors, not {len(arrays)}.")
    lanes = empty_lanes(layout)
    slots = [lane.reshape(-1) for lane in lanes]
    for field, place, array in zip(layout.fields, layout.places, arrays, strict=True):
        values = np.asarray(array)
        field.check(values)
        with np.errstate(over="ignore", under="ignore"):
            if isinstance(place, Digits):
                _write_digits(field, place, values.reshape(-1), slots[0][place.start :])
            else:
                _write_residues(field, place, values.reshape(-1), slots, _moduli(layout, place))
    return lanes


def decode(layout: Layout, lanes: list[Array], contributors: int) -> list[Array]:
    slots = [lane.reshape(-1) for lane in lanes]
    if any(row[lane.slots :].any() for row, lane in zip(slots, layout.lanes, strict=True)):
        raise _not_a_sum()
    results = []
    for field, place in zip(layout.fields, layout.places, strict=True):
        with np.errstate(over="ignore", under="ignore"):
            if isinstance(place, Digits):
                result = _read_digits(field, place, slots[0][place.start :], contributors)
            else:
                result = _read_residues(field, place, slots, _moduli(layout, place), contributors)
        if not np.isfinite(result).all():
            raise _overflow(field)
        results.append(result.reshape(field.type.static_shape))
    return results


def _moduli(layout: Layout, place: Residues) -> tuple[int, ...]:
    return tuple(lane.parameters.plain_modulus for lane in layout.lanes[: len(place.starts)])


def _chunks(size: int, multiple: int = 1, words_each: int = 1) -> Iterator[slice]:
    length = max(_CHUNK_WORDS // words_each, _MIN_CHUNK) // multiple * multiple
    for start in range(0, size, length):
        raise_if_cancelled()
        yield slice(start, min(start + length, size))


def _count_steps(field: Field, values: Array, step: Array) -> Array:
    """Returns each value's k, where that fits 64 bits."""
    if values.dtype.kind != "f":
        counts, left = np.divmod(values.astype(step.dtype), step)
        if left.any():
            raise _off_step(field)
        return np.asarray(counts)
    values = values.astype(step.dtype, copy=False)
    counts = values / step
    np.rint(counts, out=counts)
    missed = counts * step != values
    if missed.any() and is_power_of_two(step[missed]).any():
        raise _off_step(field)
    return np.asarray(counts.astype(np.int64))


def _write_digits(field: Field, place: Digits, values: Array, slots: Array) -> None:
    assert field.grid.first is not None
    step, first = field.grid.step, field.flat(field.grid.first)
    if values.dtype.kind == "f":
        step = step.astype(counting_dtype(values.dtype, step), copy=False)
    step = field.flat(step)
    for chunk in _chunks(values.size, place.per_slot):
        digits = (_count_steps(field, values[chunk], step[chunk]) - first[chunk]).view(np.uint64)
        target = slots[chunk.start // place.per_slot :]
        target[: -(-digits.size // place.per_slot)] = digits[:: place.per_slot]
        for position in range(1, place.per_slot):
            column = digits[position :: place.per_slot]
            target[: column.size] += column * np.uint64(place.radix**position)


def _write_residues(
    field: Field, place: Residues, values: Array, slots: list[Array], moduli: tuple[int, ...]
) -> None:
    step = field.flat(field.grid.step)
    for chunk in _chunks(values.size):
        if field.grid.first is None:
            mantissas, shifts = _split_floats(field, values[chunk], step[chunk])
            rows = (wide.shifted_residues(mantissas, shifts, modulus) for modulus in moduli)
        else:
            counts = _count_steps(field, values[chunk], step[chunk])
            rows = (counts % counts.dtype.type(modulus) for modulus in moduli)
        for lane, start, row in zip(slots, place.starts, rows, strict=False):
            lane[start:][chunk] = row


def _split_floats(field: Field, values: Array, step: Array) -> tuple[Array, Array]:
    """Returns k as `mantissa * 2**shift`, for steps that are powers of two."""
    fractions, exponents = np.frexp(values.astype(np.float64))
    mantissas = np.ldexp(fractions, _MANTISSA_BITS).astype(np.int64)
    shifts = np.where(mantissas == 0, 0, exponents - _MANTISSA_BITS - exponent_of(step))
    spare = np.clip(-shifts, 0, _MANTISSA_BITS + 1)
    kept = mantissas >> spare
    if np.any(kept << spare != mantissas):
        raise _off_step(field)
    return kept, np.maximum(shifts, 0).astype(np.intp)


def _read_digits(field: Field, place: Digits, slots: Array, contributors: int) -> Array:
    grid = field.grid
    assert grid.first is not None
    step, first = field.flat(grid.step), field.flat(grid.first)
    result = np.empty(field.type.size, field.result_dtype)
    float64_is_exact = result.dtype.kind == "f" and contributors * grid.reach <= 2**_MANTISSA_BITS
    radix = np.uint64(place.radix)
    for chunk in _chunks(result.size, place.per_slot):
        rest = slots[chunk.start // place.per_slot : -(-chunk.stop // place.per_slot)]
        columns = np.empty((rest.size, place.per_slot), np.int64)
        for position in range(place.per_slot):
            above = rest // radix
            columns[:, position] = rest - above * radix
            rest = above
        if rest.any() or int(columns.max()) > contributors * grid.span:
            raise _not_a_sum()
        digits = columns.reshape(-1)[: chunk.stop - chunk.start]
        if float64_is_exact:
            counts = digits + contributors * first[chunk].astype(np.int64)
            result[chunk] = counts.astype(np.float64) * step[chunk]
        else:
            limbs = wide.to_limbs(digits) + contributors * wide.to_limbs(first[chunk])
            result[chunk] = _scale(field, wide.leading_bits(limbs), step[chunk])
    return result


def _read_residues(
    field: Field, place: Residues, slots: list[Array], moduli: tuple[int, ...], contributors: int
) -> Array:
    step = field.flat(field.grid.step)
    result = np.empty(field.type.size, field.result_dtype)
    most_bits = (contributors * field.grid.reach).bit_length()
    for chunk in _chunks(result.size, words_each=len(moduli) or 1):
        rows = [lane[start:][chunk] for lane, start in zip(slots, place.starts, strict=False)]
        counts = wide.leading_bits(wide.from_residues(rows, moduli))
        if np.any(counts.exponent > max(most_bits - 64, 0)):
            raise _not_a_sum()
        result[chunk] = _scale(field, counts, step[chunk])
    return result


def _scale(field: Field, counts: wide.Scaled, step: Array) -> Array:
    """Returns `counts * step`, in a dtype whose cast to the result's is the only rounding left."""
    negative, magnitude, exponent = counts
    if field.result_dtype.kind == "f":
        step = step.astype(np.float64)
        scaled = wide.Scaled(negative, magnitude, exponent + exponent_of(step))
        rounded, exact = wide.round_to(scaled, field.result_dtype), is_power_of_two(step)
        if exact.all():
            return rounded
        nearest = wide.round_to(counts, np.dtype(np.float64))
        return np.where(exact, rounded, nearest * step)
    whole, step = Range.of_dtype(field.result_dtype), step.astype(np.uint64)
    most = np.where(negative, np.uint64(-int(whole.low)), np.uint64(int(whole.high)))
    if exponent.any() or np.any(magnitude > most // step):
        raise _overflow(field)
    magnitude = magnitude * step
    return np.where(negative, -magnitude, magnitude).astype(field.result_dtype)


def _off_step(field: Field) -> BoundsError:
    return BoundsError(
        f"{field.label} lies between the steps of its range, {field.range}. "
        "Round it with fc.bounded."
    )


def _overflow(field: Field) -> ResultOverflowError:
    return ResultOverflowError(
        f"The sum of {field.label} does not fit {field.result_dtype}. Sum it in a wider dtype."
    )


def _not_a_sum() -> CryptoError:
    return CryptoError("What was opened is not a sum of values in range: an upload was invalid.")
