"""Tables, digits, comparisons and products of encrypted integers.

No bootstrap reads more than four bits. Each further bit would double the keys and the time of
every bootstrap in the circuit, while four bits keep the keys in the tens of megabytes.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from fedcomp.crypto.tfhe.lowering import signs
from fedcomp.crypto.tfhe.lowering.clear import Expr, call, constant
from fedcomp.crypto.tfhe.lowering.integers import (
    ONE,
    ZERO,
    Coefficient,
    Input,
    Integer,
    Lookup,
    Wire,
    at_client,
    at_server,
    clear_value,
    linear,
    literal,
    on_wire,
    product_interval,
    times_clear,
)
from fedcomp.crypto.tfhe.lowering.refusal import Refusal, spend

BOOTSTRAP_BITS = 4
BOOTSTRAP_SIZE = 1 << BOOTSTRAP_BITS
MAX_TABLE = 1024
# Up to here a one-hot code uploads under a kilobyte, and spares the server its bootstrap.
_SMALL_CODE = 32
# Scaling a flag by this little adds too little noise to be worth a bootstrap.
_SMALL_RISE = 4


def lookup(x: Integer, table: Expr, low: int, high: int) -> Integer:
    """`table[x - x.low]`, for an int64 array of `x.size` entries, all within `[low, high]`."""
    if not table.reads:
        entries = table.value
        low, high = int(entries.min()), int(entries.max())
        slope = int(entries[1]) - int(entries[0]) if len(entries) > 1 else 0
        if np.all(np.diff(entries) == slope):
            return (x - x.low) * slope + int(entries[0])
    if not x.terms:
        position = clear_value(x - x.low)
        return at_server(call(lambda entries, i: int(entries[i]), table, position), low, high)
    if x.size == 2 and high - low <= _SMALL_RISE:
        first = at_server(call(lambda entries: int(entries[0]), table), low, high)
        rise = call(lambda entries: int(entries[1] - entries[0]), table)
        return (first + times_clear(x - x.low, at_server(rise, low - high, high - low))).within(
            low, high
        )
    if "flags" in x.memo and high - low <= _SMALL_RISE:
        a, b = x.memo["flags"]
        return _of_two_flags(a, b, table, low, high)
    if x.size > MAX_TABLE:
        raise Refusal(
            f"it needs a table over an encrypted value that has {x.size:,} possible values, "
            f"and a table holds at most {MAX_TABLE:,}"
        )
    if x.code is not None:
        return _dot_with_one_hot(x, x.code, table, low, high)
    if x.size > BOOTSTRAP_SIZE:
        return _lookup_by_blocks(x, table, low, high)
    width = (x.size - 1).bit_length()
    padded = call(lambda entries: np.resize(entries, 1 << width), table)
    return _bootstrap(x - x.low, width, padded, low, high)


def tabulate(x: Integer, function: Callable[[Any], Any]) -> Integer:
    """A fixed function of a small integer, given over int64 arrays."""
    entries = np.asarray(function(np.arange(x.low, x.high + 1)), np.int64)
    return lookup(x, constant(entries), 0, 0)


def refreshed(x: Integer) -> Integer:
    """A small sum of many bootstraps, with the noise of one, so that many such can be added."""
    if len(x.terms) < 2 or x.size > BOOTSTRAP_SIZE:
        return x
    width = (x.size - 1).bit_length()
    entries = np.minimum(np.arange(1 << width), x.size - 1)
    return _bootstrap(x - x.low, width, constant(entries), 0, x.size - 1) + x.low


def _bootstrap(index: Integer, width: int, table: Expr, low: int, high: int) -> Integer:
    spend(20)
    return on_wire(Lookup(index, width, table, max(-low, high)), low, high)


def _of_two_flags(a: Integer, b: Integer, table: Expr, low: int, high: int) -> Integer:
    """`table[a + 2 * b]` is linear in `a`, `b` and `a * b`, so such tables share a bootstrap."""
    rise = high - low

    def weighed(x: Integer, weights: list[int], least: int, most: int) -> Integer:
        factor = call(lambda entries: int(entries @ np.array(weights)), table)
        return times_clear(x, at_server(factor, least, most))

    parts = [
        at_server(call(lambda entries: int(entries[0]), table), low, high),
        weighed(a, [-1, 1, 0, 0], -rise, rise),
        weighed(b, [-1, 0, 1, 0], -rise, rise),
        weighed(_both(a, b), [1, -1, -1, 1], -2 * rise, 2 * rise),
    ]
    return linear((1, part) for part in parts).within(low, high)


def _both(a: Integer, b: Integer) -> Integer:
    if ("times", b) not in a.memo:
        if "sign" in a.memo and b.code is not None:
            product = signs.times_flag(a, b)
        elif "sign" in b.memo and a.code is not None:
            product = signs.times_flag(b, a)
        else:
            product = tabulate(a + b, lambda count: count == 2)
        a.memo["times", b] = b.memo["times", a] = product
    return a.memo["times", b]  # type: ignore[no-any-return]


def note_flags(shared: Integer, indices: Sequence[Integer]) -> None:
    """Tells `lookup` that `shared` is `a + 2 * b`, if the `indices` are two flags."""
    if signs.is_economical() and [index.size for index in indices] == [2, 2]:
        shared.memo["flags"] = [_from_zero(index) for index in indices]


def _dot_with_one_hot(x: Integer, code: Expr, table: Expr, low: int, high: int) -> Integer:
    """Needs no bootstrap: the client marks its value, and the server weighs each mark."""
    spend(x.size)
    if "one_hot" not in x.memo:
        block = call(lambda value: [int(value == k) for k in range(x.low + 1, x.high + 1)], code)
        x.memo["one_hot"] = [Input(block, position) for position in range(x.size - 1)]
    rises = call(lambda entries: (entries[1:] - entries[0]).tolist(), table)
    terms: dict[Wire, Coefficient] = {}
    for position, wire in enumerate(x.memo["one_hot"]):
        if table.reads:
            terms[wire] = Coefficient(
                1, call(functools.partial(_item, position), rises), high - low
            )
        elif rises.value[position]:
            terms[wire] = Coefficient(rises.value[position])
    first = at_server(call(lambda entries: int(entries[0]), table), low, high)
    return Integer(terms, first.offset, low, high)


def _item(position: int, items: Any) -> Any:
    return items[position]


def _lookup_by_blocks(x: Integer, table: Expr, low: int, high: int) -> Integer:
    """Looks the low three bits up in every block of eight; all but the right block give zero."""
    if "blocks" not in x.memo:
        inside, block = split(_from_zero(x), 3)
        x.memo["blocks"] = [inside + _differs(block, k) * 8 for k in range(block.size)]
    parts = []
    for k, index in enumerate(x.memo["blocks"]):
        entries = call(functools.partial(_block, k), table)
        if entries.reads or entries.value.any():
            parts.append((1, _bootstrap(index, 4, entries, min(low, 0), max(high, 0))))
    return linear(parts).within(low, high)


def _block(k: int, entries: Any) -> Any:
    block = entries[8 * k : 8 * k + 8]
    return np.pad(block, (0, 16 - len(block)))


def _differs(x: Integer, k: int) -> Integer:
    if ("differs", k) not in x.memo:
        if x.size <= BOOTSTRAP_SIZE:
            flag = tabulate(x, lambda value: value != k)
        else:
            digit, rest = split(x, 3)
            flag = tabulate(_differs(digit, k % 8) + _differs(rest, k // 8), lambda n: n > 0)
        x.memo["differs", k] = flag
    return x.memo["differs", k]  # type: ignore[no-any-return]


def _from_zero(x: Integer) -> Integer:
    if x.low == 0:
        return x
    if "from_zero" not in x.memo:
        moved = x - x.low
        code = x.code and call(lambda value: value - x.low, x.code)
        x.memo["from_zero"] = Integer(moved.terms, moved.offset, moved.low, moved.high, code)
    return x.memo["from_zero"]  # type: ignore[no-any-return]


def split(x: Integer, bits: int) -> tuple[Integer, Integer]:
    """Returns `x % 2 ** bits` and `x // 2 ** bits`."""
    if ("split", bits) not in x.memo:
        x.memo["split", bits] = _split(x, bits)
    return x.memo["split", bits]  # type: ignore[no-any-return]


def _split(x: Integer, bits: int) -> tuple[Integer, Integer]:
    base = 1 << bits
    least, most = x.low >> bits, x.high >> bits
    if least == most or not bits:
        return (x - least * base, literal(least)) if bits else (literal(0), x)
    if x.code is not None or not x.terms:
        make, value = (at_client, x.code) if x.code else (at_server, clear_value(x))
        digit = make(call(lambda whole: whole % base, value), 0, base - 1)
        return digit, make(call(lambda whole: whole >> bits, value), least, most)
    if bits > BOOTSTRAP_BITS + 1:
        digit, rest = split(x, BOOTSTRAP_BITS + 1)
        middle, rest = split(rest, bits - BOOTSTRAP_BITS - 1)
        return digit + middle * (2 * BOOTSTRAP_SIZE), rest
    # A bootstrap negates its result when the bit above its table is set. One bootstrap reads
    # that bit, and with it cleared a second reads those below (Liu, Micciancio and Polyakov,
    # "Large-precision homomorphic sign evaluation using FHEW/TFHE bootstrapping", 2022).
    half = base // 2
    sign = Integer({Lookup(x, bits - 1, constant(np.ones(half, np.int64)), 1): ONE}, ZERO, -1, 1)
    digit = linear([(Fraction(1, 2), literal(1)), (Fraction(-1, 2), sign)]) * half
    if bits > 1:
        digit += _bootstrap(x - digit, bits - 1, constant(np.arange(half)), 0, half - 1)
    rest = linear([(Fraction(1, base), x), (Fraction(-1, base), digit)])
    return digit, rest.within(least, most)


def at_least(x: Integer, threshold: Integer) -> Integer:
    """1 if `x >= threshold`, else 0, for a threshold that the server knows."""
    if threshold.high <= x.low or threshold.low > x.high:
        return literal(int(threshold.high <= x.low))
    size = x.size
    steps = call(lambda t: min(max(t - x.low, 0), size), clear_value(threshold))
    if size <= (BOOTSTRAP_SIZE if x.code is None else _SMALL_CODE):
        return lookup(x, call(lambda t: (np.arange(size) >= t).astype(np.int64), steps), 0, 1)
    if x.code is not None:
        return _at_least_by_digits(_from_zero(x), steps)
    if signs.is_economical():
        least, most = (min(max(end - x.low, 0), size) for end in (threshold.low, threshold.high))
        return signs.not_negative(x - x.low - at_server(steps, least, most))
    # The answer is the top bit of this difference. Clear low bits until a table can read it.
    bits = (size - 1).bit_length()
    difference = x - at_server(steps, 0, size) + ((1 << bits) - x.low)
    cleared = bits + 1 - BOOTSTRAP_BITS
    _, top = split(difference, cleared)
    return tabulate(top, lambda value: value >> (bits - cleared))


def _at_least_by_digits(x: Integer, threshold: Expr) -> Integer:
    """Each digit scores 0, 1 or 2 for below, level or above; the scores add up like a carry."""
    bits = x.high.bit_length()
    width = 3 if bits <= 9 else 4
    count = -(-bits // width)
    tally, weight, rest = literal(0), 1, x
    for place in range(count):
        last = place == count - 1
        digit, rest = (rest, rest) if last else split(rest, width)
        score = functools.partial(_digit_scores, digit.size, place * width, 0 if last else width)
        scores = lookup(digit, call(score, threshold), 0, 2 if place else 1)
        tally += scores * weight
        weight *= 2 if place else 1
        if last or 2 * weight == BOOTSTRAP_SIZE:
            tally, weight = at_least(tally, literal(weight)), 1
    return tally


def _digit_scores(size: int, shift: int, width: int, threshold: int) -> Any:
    # The top digit is left unmasked, since a threshold may lie one past the highest value.
    theirs = (threshold >> shift) % (1 << width) if width else threshold >> shift
    digits = np.arange(size)
    return (digits >= theirs).astype(np.int64) + ((digits > theirs) & (shift > 0))


def is_zero(x: Integer) -> Integer:
    if x.size <= BOOTSTRAP_SIZE and x.reach < 2**62:
        return tabulate(x, lambda value: value == 0)
    return (at_least(x, literal(0)) - at_least(x, literal(1))).within(0, 1)


def positive_part(x: Integer) -> Integer:
    if x.low >= 0 or x.high <= 0:
        return x if x.low >= 0 else literal(0)
    if x.size <= BOOTSTRAP_SIZE:
        return tabulate(x, lambda value: np.maximum(value, 0))
    return multiply(at_least(x, literal(0)), x).within(0, x.high)


def multiply(x: Integer, y: Integer) -> Integer:
    if not (x.terms and y.terms):
        return times_clear(x, y) if x.terms else times_clear(y, x)
    a, b = _from_zero(x), _from_zero(y)
    parts = [(1, _multiply_from_zero(a, b)), (x.low, b), (y.low, a), (x.low, literal(y.low))]
    low, high = product_interval((x.low, x.high), (y.low, y.high))
    return linear(parts).within(max(low, 0) if x is y else low, high)


def _multiply_from_zero(a: Integer, b: Integer) -> Integer:
    if a.size * b.size <= BOOTSTRAP_SIZE:
        return tabulate(a * b.size + b, lambda both: (both // b.size) * (both % b.size))
    if a.size + b.size - 1 <= BOOTSTRAP_SIZE:
        plus, minus = (tabulate(side, lambda value: value**2 // 4) for side in (a + b, a - b))
        return plus - minus
    if a.size < b.size:
        a, b = b, a
    digit, rest = split(a, 3)
    return multiply(digit, b) + multiply(rest, b) * 8
