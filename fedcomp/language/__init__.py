"""Building blocks, intrinsics and the decorators that trace them."""
