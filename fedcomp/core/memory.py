"""Large buffers: making them without a copy, and giving their memory back."""

from __future__ import annotations

import ctypes
import io
import mmap

_LARGE, _HUGE_PAGE = 2**22, 2**21
_MADV_POPULATE_WRITE = 23
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def zeroed_stream(size: int) -> io.BytesIO:
    """Returns `size` zeros. On Linux a large buffer asks for all its pages at once, and huge ones.

    Taking a large message's pages 4 kB at a time costs more than masking it.
    """
    stream = io.BytesIO(bytes(size))  # No page has been touched yet.
    if size >= _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        address = ctypes.addressof(ctypes.c_char.from_buffer(stream.getbuffer()))
        to_page = -address % mmap.PAGESIZE
        start, length = ctypes.c_void_p(address + to_page), ctypes.c_size_t(size - to_page)
        for advice in (mmap.MADV_HUGEPAGE, _MADV_POPULATE_WRITE):
            ctypes.CDLL(None).madvise(start, length, advice)  # Only a hint, so it may fail.
    return stream


def unmap_large_blocks_when_freed() -> None:
    """Otherwise glibc keeps up to 64 MB of them for each thread, such as a model's tensors."""
    if set_option := getattr(ctypes.CDLL(None), "mallopt", None):
        set_option(_M_MMAP_THRESHOLD, _LARGE)
        set_option(_M_TRIM_THRESHOLD, 2 * _LARGE)
