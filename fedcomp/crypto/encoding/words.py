"""Tensors to lanes of words, and summed words back to tensors."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np

from fedcomp.core.bounds import Bounds, Unrounded
from fedcomp.core.cancellation import raise_if_cancelled
from fedcomp.core.errors import CohortError, CryptoError, TypeMismatchError
from fedcomp.core.memory import zeroed_array
from fedcomp.core.ranges import Range, counting_dtype
from fedcomp.core.types import DType
from fedcomp.core.values import Array
from fedcomp.crypto.encoding import wide
from fedcomp.crypto.encoding.field import (
    MANTISSA_BITS,
    Field,
    count_steps,
    count_wide_steps,
    overflow_error,
    scale_steps,
)
from fedcomp.crypto.encoding.grid import is_power_of_two
from fedcomp.crypto.encoding.packing import Digits, Packing, Residues

_CHUNK_WORDS = 2**15  # Keeps temporaries in the processor's cache, and cancellation prompt.
_MIN_CHUNK = 2**10

Summand: TypeAlias = Array | Unrounded


def rounded(summand: Summand) -> Array:
    return summand.rounded() if isinstance(summand, Unrounded) else np.asarray(summand)


def encode(
    packing: Packing, arrays: Sequence[Summand], out: Sequence[Array] | None = None
) -> list[Array]:
    """Checks one contributor's tensors. Returns each lane's words, flat and in the lane's dtype.

    With `out`, they are written into those rows of zeros, which may be longer than the lanes.
    """
    if len(arrays) != len(packing.fields):
        raise TypeMismatchError(f"The sum takes {len(packing.fields)} tensors, not {len(arrays)}.")
    lanes = [*(out or (zeroed_array(lane.slots, lane.dtype) for lane in packing.lanes))]
    for field, place, array in zip(packing.fields, packing.places, arrays, strict=True):
        is_word_each = isinstance(place, Digits) and place.per_slot == 1 and _has_one_grid(field)
        values, needs_rounding = _checked(field, array if is_word_each else rounded(array))
        with _ignoring_float_limits(field):
            if isinstance(place, Digits):
                words, values = lanes[place.lane][place.start :], values.reshape(-1)
                if is_word_each:
                    assert field.grid.first is not None
                    first = int(field.grid.first.item())
                    _write_words(field, values, words, first, needs_rounding=needs_rounding)
                else:
                    _write_digits(field, place, values, words)
            else:
                rows = _residue_rows(place, lanes)
                _write_residues(field, values.reshape(-1), rows, packing.moduli_of(place))
    return lanes


def in_steps(field: Field, summand: Summand, dtype: DType) -> Array:
    """Checks a tensor with one step for all, and returns each value's count as a signed `dtype`."""
    values, needs_rounding = _checked(field, summand)
    counts = np.empty(values.size, dtype)
    with _ignoring_float_limits(field):
        words = counts.view(f"u{counts.itemsize}")
        _write_words(field, values.reshape(-1), words, 0, needs_rounding=needs_rounding)
    return counts.reshape(values.shape)


def _ignoring_float_limits(field: Field) -> contextlib.AbstractContextManager[object]:
    if field.type.dtype.kind != "f":
        return contextlib.nullcontext()  # Changing NumPy's state costs more than a small sum.
    return np.errstate(over="ignore", under="ignore")


def _checked(field: Field, summand: Summand) -> tuple[Array, bool]:
    """The values, which are in range, and whether they are still to be rounded."""
    if isinstance(summand, Unrounded) and _is_checked(field, summand):
        return summand.values, True
    values = rounded(summand)
    field.check(values)
    return values, False


def decode(
    packing: Packing, lanes: Sequence[Array], contributors: int, *, overwrite: bool = False
) -> list[Array]:
    """Returns each field's sum, given each lane's words summed modulo its modulus.

    The words may have a wider unsigned dtype than their lane, and may be padded with zeros.
    With `overwrite`, a result may take the memory of its words.
    """
    if not 1 <= contributors <= packing.capacity:
        raise CohortError(
            f"This sum takes from 1 to {packing.capacity:,} contributors, not {contributors:,}."
        )
    _check_lanes(packing, lanes)
    results = []
    for field, place in zip(packing.fields, packing.places, strict=True):
        with np.errstate(over="ignore", under="ignore"):
            if isinstance(place, Digits):
                words = lanes[place.lane][place.start :]
                result = _read_digits(field, place, words, contributors, overwrite)
            else:
                rows = _residue_rows(place, lanes)
                result = _read_residues(field, rows, packing.moduli_of(place), contributors)
        if result.dtype.kind == "f" and not np.isfinite(result).all():
            raise overflow_error(field)
        results.append(result.reshape(field.type.static_shape))
    return results


def _check_lanes(packing: Packing, lanes: Sequence[Array]) -> None:
    if len(lanes) != len(packing.lanes):
        raise TypeMismatchError(f"The sum has {len(packing.lanes)} lanes, not {len(lanes)}.")
    for lane, words in zip(packing.lanes, lanes, strict=True):
        holds_words = words.dtype.kind == "u" and words.itemsize >= lane.dtype.itemsize
        if not holds_words or words.ndim != 1 or words.size < lane.slots:
            raise TypeMismatchError(
                f"A lane of the sum takes a flat array of {lane.slots:,} {lane.dtype} words, "
                f"not {words.dtype} of shape {words.shape}."
            )
        if words[lane.slots :].any():
            raise _not_a_sum()


def _residue_rows(place: Residues, lanes: Sequence[Array]) -> list[Array]:
    """A view of each of the field's lanes, from its first word on."""
    return [lanes[lane][start:] for lane, start in zip(place.lanes, place.starts, strict=True)]


def _chunks(size: int, multiple: int = 1, words_each: int = 1) -> Iterator[slice]:
    length = max(_CHUNK_WORDS // words_each, _MIN_CHUNK) // multiple * multiple
    for start in range(0, size, length):
        raise_if_cancelled()
        yield slice(start, min(start + length, size))


def _counting_step(field: Field) -> Array:
    step, dtype = field.grid.step, field.type.dtype
    return step.astype(counting_dtype(dtype, step), copy=False) if dtype.kind == "f" else step


def _write_digits(field: Field, place: Digits, values: Array, words: Array) -> None:
    assert field.grid.first is not None
    step, first = field.flat(_counting_step(field)), field.flat(field.grid.first)
    for chunk in _chunks(values.size, place.per_slot):
        digits = (count_steps(field, values[chunk], step[chunk]) - first[chunk]).view(np.uint64)
        target = words[chunk.start // place.per_slot :]
        target[: -(-digits.size // place.per_slot)] = digits[:: place.per_slot]
        for position in range(1, place.per_slot):
            column = digits[position :: place.per_slot]
            target[: column.size] += column * np.uint64(place.radix**position)


def _has_one_grid(field: Field) -> bool:
    return field.grid.first is not None and field.grid.first.size == field.grid.step.size == 1


def _is_checked(field: Field, summand: Unrounded) -> bool:
    found = summand.values.dtype, summand.values.shape
    return found == (field.type.dtype, field.type.shape) and _is_grid_of(field, summand.bounds)


@functools.lru_cache(maxsize=64)
def _is_grid_of(field: Field, bounds: Bounds) -> bool:
    """Tells whether the bounds give the field's range, and round a value to its nearest count."""
    dtype, step = field.type.dtype, field.grid.step.item()
    if bounds.range_for(dtype) != field.range or not np.all(field.range.step == step):
        return False
    if dtype.kind != "f":
        return field.is_counted_in_ones
    return bounds.step is not None and _rounder(field) is not None


@functools.lru_cache(maxsize=64)
def _rounder(field: Field) -> Array | None:
    """A float around which floats are one step apart, for as far as the field's values reach.

    Adding it rounds a value to the step, ties to even. The sum's bits, less its own, are the count.
    """
    for dtype in (counting_dtype(field.type.dtype, field.grid.step), np.dtype(np.float64)):
        half, step = 2 ** (np.finfo(dtype).nmant - 1), field.grid.step.item()
        fits = field.grid.reach < half and 4 * half * step < float(np.finfo(dtype).max)
        if fits and is_power_of_two(step):
            return np.asarray(3 * half * step, dtype)
    return None


def _write_words(
    field: Field, values: Array, words: Array, first: int, *, needs_rounding: bool
) -> None:
    """The common case: each count less `first` is one word. It works within the cache."""
    rounder = None
    if needs_rounding and values.dtype.kind == "f":
        rounder = _rounder(field)
        assert rounder is not None
        bits = np.dtype(f"i{rounder.itemsize}")
        first += int(rounder.view(bits))
    # Unsigned words wrap around, which is how a negative count less the first comes out right.
    least = words.dtype.type(first % 2 ** (8 * words.itemsize))
    for chunk in _chunks(values.size):
        if rounder is not None:
            counts = np.add(values[chunk], rounder, dtype=rounder.dtype).view(bits)
        elif field.is_counted_in_ones:
            counts = values[chunk]
        else:
            counting = np.dtype(np.int32 if field.grid.reach < 2**31 else np.int64)
            counts = count_steps(field, values[chunk], _counting_step(field).reshape(()), counting)
        if counts.dtype.kind == "i" and counts.itemsize == words.itemsize:
            counts = counts.view(words.dtype)  # Which saves a cast.
        np.subtract(counts, least, out=words[chunk], dtype=words.dtype, casting="unsafe")


def _write_residues(
    field: Field, values: Array, rows: list[Array], moduli: tuple[int, ...]
) -> None:
    step = field.flat(field.grid.step)
    for chunk in _chunks(values.size):
        if field.grid.first is None:
            mantissas, shifts = count_wide_steps(field, values[chunk], step[chunk])
            residues = (wide.shifted_residues(mantissas, shifts, modulus) for modulus in moduli)
        else:
            counts = count_steps(field, values[chunk], step[chunk])
            residues = (counts % counts.dtype.type(modulus) for modulus in moduli)
        for row, words in zip(rows, residues, strict=True):
            row[chunk] = words


def _read_digits(
    field: Field, place: Digits, words: Array, contributors: int, overwrite: bool
) -> Array:
    grid = field.grid
    assert grid.first is not None
    step, first = field.flat(grid.step), field.flat(grid.first)
    result = np.empty(field.type.size, field.result_dtype)
    is_plain_product = _is_plain_product(field, contributors)
    if place.per_slot == 1 and _has_one_grid(field) and is_plain_product:
        if overwrite and words.itemsize == result.itemsize:
            result = words[: result.size].view(result.dtype)
        return _read_words(field, words, contributors, result)
    for chunk in _chunks(result.size, place.per_slot):
        packed = words[chunk.start // place.per_slot : -(-chunk.stop // place.per_slot)]
        digits, size = _split_digits(packed, place), chunk.stop - chunk.start
        if int(digits.max()) > contributors * grid.span or digits[size:].any():
            raise _not_a_sum()
        digits = digits[:size]
        if is_plain_product:
            counts = digits.view(np.int64) + contributors * first[chunk].astype(np.int64)
            _multiply(field, counts, step[chunk], result[chunk])
        else:
            limbs = wide.to_limbs(digits) + contributors * wide.to_limbs(first[chunk])
            result[chunk] = scale_steps(field, wide.leading_bits(limbs), step[chunk])
    return result


def _is_plain_product(field: Field, contributors: int) -> bool:
    """Tells whether a total is its count times the step, in arithmetic that cannot go wrong."""
    if field.result_dtype.kind == "f":
        return contributors * field.grid.reach <= 1 << MANTISSA_BITS
    return contributors * field.grid.reach * int(field.grid.step.max()) < 2**62


def _read_words(field: Field, words: Array, contributors: int, result: Array) -> Array:
    """The counterpart of `_write_words`."""
    assert field.grid.first is not None
    offset, limits = contributors * int(field.grid.first.item()), Range.of_dtype(result.dtype)
    are_plain_counts = field.is_counted_in_ones and result.dtype.kind in "iu"
    counting = np.dtype(np.int32 if contributors * field.grid.reach < 2**31 else np.int64)
    for chunk in _chunks(result.size):
        if (most := int(words[chunk].max())) > contributors * field.grid.span:
            raise _not_a_sum()
        if are_plain_counts and int(limits.low) <= offset and offset + most <= int(limits.high):
            # Every total fits, so any wrapping on the way cancels out.
            np.add(words[chunk], offset, out=result[chunk], dtype=result.dtype, casting="unsafe")
            continue
        totals = np.add(words[chunk], counting.type(offset), dtype=counting, casting="unsafe")
        _multiply(field, totals, field.grid.step.reshape(()), result[chunk])
    return result


def _multiply(field: Field, counts: Array, step: Array, out: Array) -> None:
    """Writes counts times their steps, where that is a plain product."""
    if out.dtype.kind == "f":
        np.multiply(counts, step, out=out, dtype=np.float64, casting="unsafe")
        return
    totals = np.multiply(counts, step, dtype=np.int64, casting="unsafe")
    limits = Range.of_dtype(out.dtype)
    if int(totals.min()) < int(limits.low) or int(totals.max()) > int(limits.high):
        raise overflow_error(field)
    out[:] = totals


def _split_digits(words: Array, place: Digits) -> Array:
    """Each word's digits as uint64, lowest first. The highest keeps any excess, which shows it."""
    rest = words.astype(np.uint64, copy=False)
    if place.per_slot == 1:
        return rest
    radix, digits = np.uint64(place.radix), np.empty((words.size, place.per_slot), np.uint64)
    for position in range(place.per_slot - 1):
        above = rest // radix
        digits[:, position] = rest - above * radix
        rest = above
    digits[:, -1] = rest
    return digits.reshape(-1)


def _read_residues(
    field: Field, rows: list[Array], moduli: tuple[int, ...], contributors: int
) -> Array:
    step = field.flat(field.grid.step)
    result = np.empty(field.type.size, field.result_dtype)
    most_bits = (contributors * field.grid.reach).bit_length()
    are_plain_counts = result.dtype == np.int64 and field.is_counted_in_ones
    for chunk in _chunks(result.size, words_each=len(moduli) or 1):
        residues = [row[chunk].astype(np.uint64, copy=False) for row in rows]
        if any(int(row.max()) >= modulus for row, modulus in zip(residues, moduli, strict=True)):
            raise _not_a_sum()
        limbs = wide.from_residues(residues, moduli)
        if are_plain_counts and (totals := wide.as_int64(limbs, residues, moduli)) is not None:
            result[chunk] = totals
            continue
        counts = wide.leading_bits(limbs)
        if np.any(counts.exponent > max(most_bits - 64, 0)):
            raise _not_a_sum()
        result[chunk] = scale_steps(field, counts, step[chunk])
    return result


def _not_a_sum() -> CryptoError:
    return CryptoError("What was opened is not a sum of values in range: an upload was invalid.")
