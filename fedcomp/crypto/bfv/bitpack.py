"""Words of any bit width as planes of 32, 16, 8 and single bits, lowest first.

Planes take no more room than words laid end to end, and NumPy makes each in one pass.
"""

from __future__ import annotations

import numpy as np

from fedcomp.core.values import Array

_PLANES = ((32, "<u4"), (16, "<u2"), (8, "u1"))


def pack(words: Array, width: int) -> bytes:
    """Packs uint64 words below `2**width`, for a width under 64 and a multiple of 8 words."""
    planes, offset, words = [], 0, np.ascontiguousarray(words, "<u8")
    for bits, dtype in _PLANES:
        if width & bits:
            planes.append(_plane(words, offset, dtype))
            offset += bits // 8
    top = _plane(words, offset, "u1")
    planes += [np.packbits(top & np.uint8(1 << bit), bitorder="little") for bit in range(width % 8)]
    return b"".join(plane.data for plane in planes)


def _plane(words: Array, offset: int, dtype: str) -> Array:
    """The part of each word at a byte `offset`. A narrowing cast is quicker than a strided copy."""
    if offset == 0:
        return words.astype(dtype)
    if offset == 4:
        return words.view("<u4")[1::2].astype(dtype)
    return (words >> np.uint64(8 * offset)).astype(dtype)


def unpack(data: bytes | memoryview, width: int) -> Array:
    count = len(data) * 8 // width
    raw = np.frombuffer(data, np.uint8)
    end = count * (width // 8)
    top = np.zeros(count, np.uint8)
    for plane in raw[end:].reshape(width % 8, count // 8)[::-1]:
        top += top
        top |= np.unpackbits(plane, bitorder="little")
    # Widening the lowest plane is quicker than clearing the words and then writing it.
    offset = 4 if width & 32 else 0
    words = raw[: 4 * count].view("<u4").astype("<u8") if offset else np.zeros(count, "<u8")
    for bits, dtype in _PLANES[1:]:
        if width & bits:
            size = bits // 8
            plane = raw[offset * count : (offset + size) * count].view(dtype)
            words.view(dtype)[offset // size :: 8 // size] = plane
            offset += size
    words.view(np.uint8)[offset::8] = top
    return words
