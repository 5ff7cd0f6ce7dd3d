"""The versioned format of stored and sent objects, which docs/format.md describes."""

import importlib
from typing import TYPE_CHECKING

__all__ = ["decode_leaf", "decode_plan", "decode_type", "encode_leaf", "encode_plan", "encode_type"]

if TYPE_CHECKING:
    from fedcomp.wire.documents import (
        decode_leaf,
        decode_plan,
        decode_type,
        encode_leaf,
        encode_plan,
        encode_type,
    )
else:
    # Loaded on first use, so that offering `save` and `load` does not import protobuf.
    def __getattr__(name):
        if name in __all__:
            return getattr(importlib.import_module("fedcomp.wire.documents"), name)
        raise AttributeError(f"module 'fedcomp.wire' has no attribute {name!r}")
