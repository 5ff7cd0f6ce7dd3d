"""Large buffers: making them without a copy, and giving their memory back."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import io
import mmap
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

_LARGE, _HUGE_PAGE = 2**22, 2**21
_MADV_POPULATE_WRITE = 23
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# The latest messages of these sizes, 32 MiB at most. Smaller and larger ones get new pages cheaply.
_REUSED_SIZES = range(2**17, 2**23)
_finished: collections.deque[bytes] = collections.deque(maxlen=4)
_reusers: list[None] = []  # One for each open `reusing_messages`.


def zeroed_stream(size: int) -> io.BytesIO:
    """Returns `size` zeros. On Linux a large buffer asks for all its pages at once, and huge ones.

    Taking a large message's pages 4 kB at a time costs more than masking it.
    """
    if size in _REUSED_SIZES and (stream := _reused_stream(size)):
        ctypes.memset(_address_of(stream), 0, size)
        return stream
    stream = io.BytesIO(bytes(size))  # No page has been touched yet.
    if size >= _HUGE_PAGE:
        _ask_for_pages(_address_of(stream), size)
    return stream


def _ask_for_pages(address: int, size: int) -> None:
    if hasattr(mmap, "MADV_HUGEPAGE"):
        to_page = -address % mmap.PAGESIZE
        start, length = ctypes.c_void_p(address + to_page), ctypes.c_size_t(size - to_page)
        for advice in (mmap.MADV_HUGEPAGE, _MADV_POPULATE_WRITE):
            ctypes.CDLL(None).madvise(start, length, advice)  # Only a hint, so it may fail.


def zeroed_array(count: int, dtype: DTypeLike) -> NDArray[Any]:
    """For zeros that will all be written. `np.zeros` does not ask for huge pages in NumPy 1."""
    return np.full(count, 0, dtype)


def copy_of(array: NDArray[Any]) -> NDArray[Any]:
    """As `array.copy()`, which below 4 MiB takes its pages one at a time."""
    copy = np.empty(array.shape, array.dtype)
    if copy.nbytes >= _HUGE_PAGE:
        _ask_for_pages(copy.ctypes.data, copy.nbytes)
    copy[...] = array
    return copy


@contextlib.contextmanager
def reusing_messages() -> Iterator[None]:
    """Until it ends, `zeroed_stream` may take the memory of `finished_bytes` that nobody holds.

    Such bytes keep an earlier message's `hash`, if that was taken. So this is for simulations,
    whose parties compare a message by its digest, and never use one as a key.
    """
    _reusers.append(None)
    try:
        yield
    finally:
        _reusers.pop()
        _finished.clear()


def finished_bytes(stream: io.BytesIO) -> bytes:
    message = stream.getvalue()
    if _reusers and len(message) in _REUSED_SIZES:
        _finished.append(message)
    return message


def _reused_stream(size: int) -> io.BytesIO | None:
    """A stream copies bytes that are still in use before it writes, so the count is only a hint."""
    with contextlib.suppress(IndexError):  # Another thread took the last.
        for _ in range(len(_finished)):
            message = _finished.popleft()
            if len(message) == size and sys.getrefcount(message) <= 2:
                return io.BytesIO(message)
            _finished.append(message)
    return None


def _address_of(stream: io.BytesIO) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(stream.getbuffer()))


def unmap_large_blocks_when_freed() -> None:
    """Otherwise glibc keeps up to 64 MB of them for each thread, such as a model's tensors."""
    if set_option := getattr(ctypes.CDLL(None), "mallopt", None):
        set_option(_M_MMAP_THRESHOLD, _LARGE)
        set_option(_M_TRIM_THRESHOLD, 2 * _LARGE)
