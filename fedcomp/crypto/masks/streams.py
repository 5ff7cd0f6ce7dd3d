"""Expands seeds into words that are uniform modulo a lane's modulus, and adds them to lanes."""

from __future__ import annotations

import secrets
import struct
from collections.abc import Iterator, Sequence

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from fedcomp.core.cancellation import raise_if_cancelled
from fedcomp.core.values import Array
from fedcomp.crypto.encoding import Lane

SEED_BYTES = 32
_BLOCK_BYTES = 2**17  # A block of words and a block of stream fit the processor's cache together.
_ZEROS = memoryview(bytes(_BLOCK_BYTES))
_WORD = np.dtype("<u8")
_SPARE_BYTES = 16  # The library wants room for one more AES block than it writes.


def new_seed() -> bytes:
    return secrets.token_bytes(SEED_BYTES)


def _wraps_by_itself(lane: Lane) -> bool:
    return lane.modulus == 1 << 8 * lane.dtype.itemsize


def _blocks(lane: Lane, count: int) -> Iterator[slice]:
    length = _BLOCK_BYTES // (lane.dtype.itemsize if _wraps_by_itself(lane) else 8)
    for start in range(0, count, length):
        raise_if_cancelled()
        yield slice(start, min(start + length, count))


class Stream:
    """AES-256-CTR under a seed. Each `position` starts 2**64 blocks apart, so none overlaps."""

    def __init__(self, seed: bytes, position: int) -> None:
        counter = struct.pack(">QQ", position, 0)
        self.cipher = Cipher(algorithms.AES(seed), modes.CTR(counter)).encryptor()

    def draw(self, count: int) -> Array:
        """The next 64-bit words, however many."""
        return np.frombuffer(self.cipher.update(bytes(8 * count)), _WORD)

    def words_below(self, modulus: int, count: int, buffer: bytearray | None = None) -> Array:
        """Skips words that are too large, since reducing them would favour small values."""
        buffer = buffer or bytearray(8 * count + _SPARE_BYTES)
        self.cipher.update_into(_ZEROS[: 8 * count], buffer)
        words = np.frombuffer(buffer, _WORD, count)
        words &= np.uint64(2 ** (modulus - 1).bit_length() - 1)
        if count and int(words.max()) >= modulus:  # Rare: our moduli are just under a power of two.
            kept = words[words < np.uint64(modulus)]
            return np.concatenate([kept, self.words_below(modulus, count - kept.size)])
        return words


def add_masks(lanes: Sequence[Lane], rows: Sequence[Array], seeds: Sequence[bytes]) -> None:
    """Adds every seed's stream to each lane's row of words, in place."""
    for position, (lane, row) in enumerate(zip(lanes, rows, strict=True)):
        streams = [Stream(seed, position) for seed in seeds]
        buffer = bytearray(min(8 * row.size, _BLOCK_BYTES) + _SPARE_BYTES)
        for block in _blocks(lane, row.size):
            words = row[block]
            if _wraps_by_itself(lane):
                masks = np.frombuffer(buffer, lane.dtype.newbyteorder("<"), words.size)
                zeros = _ZEROS[: masks.nbytes]
                for stream in streams:
                    stream.cipher.update_into(zeros, buffer)
                    words += masks
            else:
                words[:] = _plus_streams(words, streams, lane.modulus, buffer)


def _plus_streams(words: Array, streams: list[Stream], modulus: int, buffer: bytearray) -> Array:
    total, divisor = words.astype(np.uint64), np.uint64(modulus)
    between_reductions = 2**64 // modulus - 1
    for start in range(0, len(streams), between_reductions):
        for stream in streams[start : start + between_reductions]:
            total += stream.words_below(modulus, total.size, buffer)
        total -= total // divisor * divisor  # NumPy divides by a constant faster than it takes `%`.
    return total


def add_rows(lanes: Sequence[Lane], rows: Sequence[Array], others: Sequence[Array]) -> None:
    for lane, row, other in zip(lanes, rows, others, strict=True):
        if _wraps_by_itself(lane):
            row += other
            continue
        for block in _blocks(lane, row.size):
            total = np.add(row[block], other[block], dtype=np.uint64)
            row[block] = np.minimum(total, total - np.uint64(lane.modulus))


def subtract_rows(lanes: Sequence[Lane], rows: Sequence[Array], others: Sequence[Array]) -> None:
    for lane, row, other in zip(lanes, rows, others, strict=True):
        if _wraps_by_itself(lane):
            row -= other
            continue
        for block in _blocks(lane, row.size):
            row[block] = difference(row[block], other[block], lane.modulus)


def difference(words: Array, others: Array, modulus: int) -> Array:
    result = np.subtract(words, others, dtype=np.uint64)
    # Where that wrapped below zero, adding the modulus wraps back to something smaller.
    return np.asarray(np.minimum(result, result + np.uint64(modulus), out=result))
