"""Works out each side of a form's inner products, and their result, exactly.

Numbers that are too wide for int64 are cut into limbs. The limbs' products are added up in int64,
and then put together modulo each of the moduli.
"""

from __future__ import annotations

import functools
import itertools
import math
import string
from collections.abc import Iterator, Sequence

import numpy as np

from fedcomp.core.cancellation import raise_if_cancelled
from fedcomp.core.errors import BoundsError, CryptoError, InvalidValueError, ResultOverflowError
from fedcomp.core.ranges import Range
from fedcomp.core.values import Array
from fedcomp.crypto.encoding import wide
from fedcomp.crypto.separable.forms import Form, Result
from fedcomp.crypto.separable.terms import MAX_ROWS, Factor, Scale

# A product of two residues then fits uint64, or wraps around by a multiple of the modulus.
_MODULUS, _LONE_MODULUS = 2**32, 2**36
_SUM_BITS = 62
_CHUNK = 2**18


def choose_moduli(form: Form, clients: int) -> tuple[int, ...]:
    """Coprime numbers whose residues tell apart all the sums that so many clients can have."""
    sums = clients * max(result.ends[1] - result.ends[0] for result in form.results) + 1
    if _MODULUS < sums <= _LONE_MODULUS:
        return (_LONE_MODULUS,)
    moduli, product = [_MODULUS], _MODULUS
    for candidate in range(_MODULUS - 1, 0, -1):
        if product >= sums:
            break
        if math.gcd(candidate, product) == 1:
            moduli.append(candidate)
            product *= candidate
    return tuple(moduli)


def clients_residues(result: Result, values: Sequence[Array], moduli: Sequence[int]) -> Array:
    """One client's side, by modulus, stack, row and position in the inner product."""
    blocks = [(shared, [(1, own)]) for own, shared in result.blocks]
    return _side(result, result.axes.rows, blocks, values, moduli, "A client's value")


def hidden_residues(result: Result, values: Sequence[Array], moduli: Sequence[int]) -> Array:
    """The server's side, by modulus, stack, column and position in the inner product."""
    blocks = [
        (shared, [(int(t.coefficient * t.unit / result.unit), t.hidden) for t in terms])
        for (_, shared), terms in result.blocks.items()
    ]
    what = "For some value within the clients' bounds, a function of the hidden values"
    return _side(result, result.axes.columns, blocks, values, moduli, what)


def inner_products(rows: Array, columns: Array, modulus: int) -> Array:
    """Of one modulus of each side, by stack, row and column."""
    divisor, wide_rows = np.uint64(modulus), rows.astype(np.uint64)
    each = (wide_rows * column[:, None] % divisor for column in columns.swapaxes(0, 1))
    return np.stack([products.sum(-1) % divisor for products in each], -1)


def to_result(
    result: Result, residues: Sequence[Array], moduli: Sequence[int], clients: int, label: str
) -> Array:
    """From the inner products with the sum of so many clients' sides. It rounds once."""
    product, (low, high) = math.prod(moduli), result.ends
    total = sum(  # The Chinese remainder theorem.
        each.ravel().astype(object) * (product // modulus * pow(product // modulus, -1, modulus))
        for each, modulus in zip(residues, moduli, strict=True)
    )
    counts = np.asarray((total - clients * low) % product + clients * low).tolist()
    if max(counts) > clients * high:
        raise CryptoError("What was opened is not a sum of values in range: a message was invalid.")
    dtype, shape = result.type.dtype, result.type.static_shape
    if dtype.kind == "f":
        with np.errstate(over="ignore", under="ignore"):
            exact = wide.products_of(counts, [result.unit] * len(counts))
            values = wide.round_to(exact, dtype).astype(dtype)
    else:
        values = np.array(counts, object) * int(result.unit)
    limits = Range.of_dtype(dtype)
    if not limits.low.item() <= values.min() <= values.max() <= limits.high.item():
        raise ResultOverflowError(f"{label} does not fit {dtype}. Sum it in a wider dtype.")
    order = [axis for axes in result.axes for axis in axes]
    arranged = values.astype(dtype).reshape([shape[axis] for axis in order])
    return np.array(arranged.transpose(np.argsort(order).astype(int)), order="C")


def _side(
    result: Result,
    axes: tuple[int, ...],
    blocks: Sequence[tuple[Sequence[tuple[int, int]], Sequence[tuple[int, Sequence[Factor]]]]],
    values: Sequence[Array],
    moduli: Sequence[int],
    what: str,
) -> Array:
    """Each block has its shared labels, and the multiples of products that it adds up."""
    counted = functools.cache(lambda source, scale: _count_steps(values[source], scale, what))
    outer = {axis: result.type.static_shape[axis] for axis in (*result.axes.stacks, *axes)}
    parts = []
    for shared, products in blocks:
        wanted = {**outer, **dict(shared)}
        totals = np.zeros((len(moduli), *wanted.values(), 1), np.uint64)
        for multiple, factors in products:
            counts = [counted(factor.source, factor.scale) for factor in factors]
            for limb, shift in _contract(factors, counts, [*wanted]):
                for total, modulus in zip(totals, moduli, strict=True):
                    residues = (limb[..., None] % modulus).view(np.uint64)
                    total += residues * np.uint64((multiple << shift) % modulus)
                    total %= np.uint64(modulus)
        length = math.prod(size for _, size in shared)
        parts.append(totals.reshape(len(moduli), result.sizes[0], -1, length))
    return np.concatenate(parts, -1)


def _count_steps(values: Array, scale: Scale, what: str) -> Array:
    """As integers, or as whole floats where those would be too wide."""
    values, known = np.asarray(values), scale.range
    if values.size and not known.low <= values.min() <= values.max() <= known.high:
        if not np.isfinite(values).all():
            raise BoundsError(f"{what} is NaN or infinite, so it cannot be encrypted.")
        raise BoundsError(f"{what} is outside its range, {known}. Widen its bounds.")
    if values.dtype.kind == "f":
        counts = np.rint(np.divide(values, known.step, dtype=np.float64))
        return np.asarray(counts.astype(np.int64) if scale.reach < 2**_SUM_BITS else counts)
    counts = values.astype(np.uint64 if values.dtype == np.uint64 else np.int64, copy=False)
    return np.asarray(counts if scale.step == 1 else counts // counts.dtype.type(int(scale.step)))


def _contract(
    factors: Sequence[Factor], counts: Sequence[Array], wanted: list[int]
) -> Iterator[tuple[Array, int]]:
    """Adds up the factors' product over all labels but `wanted`, as `limb << shift` in parts.

    Each limb has an axis for each wanted label, of size 1 if no factor has that label.
    """
    sizes: dict[int, int] = {}
    for factor, each in zip(factors, counts, strict=True):
        for label, size in zip(factor.labels, each.shape, strict=True):
            if sizes.setdefault(label, size) != size or size > MAX_ROWS:
                raise InvalidValueError(
                    "The tensors of a hidden map must all have the same number of rows, and at "
                    f"most {MAX_ROWS:,}."
                )
    pairs = list(zip(factors, counts, strict=True))
    keys = [pair for pair in pairs if pair[0].level is not None]
    numbers = [pair for pair in pairs if pair[0].level is None]
    addends = math.prod(size for label, size in sizes.items() if label not in wanted)
    labels = [factor.labels for factor, _ in numbers]
    for limbs in itertools.product(*_limbs([each for _, each in numbers], addends)):
        raise_if_cancelled()
        operands = [(limb, own) for (limb, _), own in zip(limbs, labels, strict=True)]
        total = _tally(keys, operands, sizes, wanted) if keys else _einsum(operands, sizes, wanted)
        yield total, sum(shift for _, shift in limbs)


def _limbs(counts: Sequence[Array], addends: int) -> list[list[tuple[Array, int]]]:
    """Cuts each so that `addends` products, of one limb of each, add up within int64."""
    bits = [max(-int(x.min(initial=0)), int(x.max(initial=0))).bit_length() for x in counts]
    room, found = _SUM_BITS - addends.bit_length(), {}
    for done, index in enumerate(np.argsort(bits)):
        width = min(bits[index], max(room // (len(counts) - done), 1))
        room -= width
        found[index] = [*_cut(counts[index], bits[index], width)]
    if room < 0:
        raise InvalidValueError("A hidden map adds up too many products at one client.")
    return [found[index] for index in range(len(counts))]


def _cut(counts: Array, bits: int, width: int) -> Iterator[tuple[Array, int]]:
    if bits == width:
        yield counts.astype(np.int64, copy=False), 0
        return
    signs = np.where(counts < 0, -1, 1)
    for shift in range(0, bits, width):
        if counts.dtype.kind == "f":
            limb = np.fmod(np.trunc(np.ldexp(np.abs(counts), -shift)), 2.0**width)
        else:
            limb = np.abs(counts).astype(np.uint64) >> np.uint64(shift) & np.uint64(2**width - 1)
        if limb.any():
            yield np.asarray(limb.astype(np.int64) * signs), shift


def _einsum(
    operands: Sequence[tuple[Array, tuple[int, ...]]], sizes: dict[int, int], wanted: list[int]
) -> Array:
    letters = dict(zip(sizes, string.ascii_letters, strict=False))
    inputs = ["".join(letters[label] for label in labels) for _, labels in operands]
    output = "".join(letters.get(label, "") for label in wanted)
    arrays = [array for array, _ in operands]
    total = np.einsum(f"{','.join(inputs)}->{output}", *arrays) if arrays else np.int64(1)
    return np.reshape(total, [sizes.get(label, 1) for label in wanted])


def _tally(
    keys: Sequence[tuple[Factor, Array]],
    operands: Sequence[tuple[Array, tuple[int, ...]]],
    sizes: dict[int, int],
    wanted: list[int],
) -> Array:
    """Adds the operands' products into the cells of a histogram that the keys name."""
    order = sorted(sizes, key=sizes.__getitem__, reverse=True)  # The longest is cut into chunks.
    shape = [sizes[label] for label in order] or [1]

    def spread(array: Array, labels: Sequence[int]) -> Array:
        moved = array.transpose(np.argsort([order.index(label) for label in labels]).astype(int))
        return np.broadcast_to(
            moved[(*(slice(None) if n in labels else None for n in order),)], shape
        )

    # For each label of the histogram: where each element falls, the first cell, and their number.
    cells = {n: (spread(np.arange(sizes[n]), [n]), 0, sizes[n]) for n in wanted if n in sizes}
    for key, counts in keys:
        assert key.level is not None
        steps = spread(counts.astype(np.int64, copy=False), key.labels)
        cells[key.level] = (steps, key.scale.ends[0], key.scale.levels)
    (leading, origin, _), *others = (cells[label] for label in wanted if label in cells)
    weights = [spread(*operand) for operand in operands]
    total = np.zeros(math.prod(count for _, _, count in cells.values()), np.int64)
    length = max(max(_CHUNK, total.size) // max(math.prod(shape[1:]), 1), 1)
    for start in range(0, shape[0], length):
        raise_if_cancelled()
        chunk = slice(start, start + length)
        positions = leading[chunk] - origin if origin else leading[chunk]
        for steps, first, count in others:
            positions = positions * count + (steps[chunk] - first)
        if weights:
            products = functools.reduce(np.multiply, (each[chunk] for each in weights))
            np.add.at(total, positions.ravel(), products.ravel())
        else:
            total += np.bincount(positions.ravel(), minlength=total.size)
    return total.reshape([cells[label][2] if label in cells else 1 for label in wanted])
