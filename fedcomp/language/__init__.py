"""Building blocks, intrinsics and the decorators that trace them."""

from fedcomp.language import intrinsics

__all__ = ["intrinsics"]
