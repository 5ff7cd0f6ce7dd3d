"""A table of strings and counts that can be added to another, and then read back.

It is the invertible Bloom lookup table of Goodrich and Mitzenmacher (arXiv 1101.2245). A string is
added to one cell in each row. A cell that holds only one string gives it back, and taking that
string out of its other cells frees more.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Mapping
from typing import NamedTuple

import attrs
import numpy as np

from fedcomp.core.values import Array

# A string is written in digits below this prime. Clients' digits are added modulo it.
PRIME = 2**31 - 1
# The server sees the sum of whole numbers, where a client's wrap-around would show which strings
# are the same client's. This takes over 1,000 of them in one cell, which can never be read.
DIGIT_SUM_LIMIT = PRIME * 2**9
# A cell has these two columns, and then the digits. HOLDERS counts a string once for each client.
HOLDERS, COUNT, DIGITS = 0, 1, 2
_DIGIT_BITS = 30
_CHECK_BYTES = 8  # With them, a cell of several strings passes for one with a chance of 2**-64.


class Entry(NamedTuple):
    string: bytes
    holders: int
    total: int


@attrs.frozen
class Sketch:
    capacity: int
    string_max_bytes: int
    repetitions: int
    seed: int

    @property
    def width(self) -> int:
        """Two strings that share all their cells cannot be read. That has a chance under 0.1%."""
        apart = (500 * self.capacity**2) ** (1 / self.repetitions)
        return math.ceil(max(2 * self.capacity / self.repetitions, apart))

    @property
    def shape(self) -> tuple[int, int]:
        bits = 8 * (_CHECK_BYTES + self.string_max_bytes) + 1
        return self.repetitions * self.width, DIGITS + math.ceil(bits / _DIGIT_BITS)

    def encode(self, counts: Mapping[bytes, int]) -> Array:
        table = np.zeros(self.shape, np.int64)
        for string, count in counts.items():
            check, cells = self._hashes(string)
            # The last byte marks the end, so that a string can end in zeros.
            number = int.from_bytes(check + string + b"\1", "little")
            digits = (number >> shift & 2**_DIGIT_BITS - 1 for shift in self._shifts)
            table[cells] += [1, count, *digits]
        table[:, DIGITS:] %= DIGIT_SUM_LIMIT
        return table

    def decode(self, total: Array) -> tuple[list[Entry], int]:
        """Returns what can be read, and how many of the clients' strings cannot."""
        table, entries = total.copy(), []
        pending = np.flatnonzero(table[:, HOLDERS]).tolist()
        while pending:
            cell = pending.pop()
            if (string := self._only_string(table[cell].tolist())) is None:
                continue
            cells = self._hashes(string)[1]
            if cell in cells:
                entries.append(Entry(string, int(table[cell, HOLDERS]), int(table[cell, COUNT])))
                table[cells] -= table[cell].copy()
                pending += cells
        return entries, int(table[: self.width, HOLDERS].sum())

    @property
    def _shifts(self) -> range:
        return range(0, _DIGIT_BITS * (self.shape[1] - DIGITS), _DIGIT_BITS)

    def _only_string(self, cell: list[int]) -> bytes | None:
        if not 0 < cell[HOLDERS] < PRIME:
            return None
        inverse = pow(cell[HOLDERS], -1, PRIME)
        pairs = zip(cell[DIGITS:], self._shifts, strict=True)
        number = sum(digit * inverse % PRIME << shift for digit, shift in pairs)
        written = number.to_bytes(math.ceil(number.bit_length() / 8), "little")
        check, string = written[:_CHECK_BYTES], written[_CHECK_BYTES:-1]
        return string if self._hashes(string)[0] == check else None

    def _hashes(self, string: bytes) -> tuple[bytes, list[int]]:
        """The string's check bytes, and its cell in each row."""
        hashed = hashlib.shake_128(self.seed.to_bytes(8, "little") + string)
        digest, width = hashed.digest(_CHECK_BYTES + 8 * self.repetitions), self.width
        words = np.frombuffer(digest, "<u8", offset=_CHECK_BYTES).tolist()
        return digest[:_CHECK_BYTES], [row * width + word % width for row, word in enumerate(words)]
