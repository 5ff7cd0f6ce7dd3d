"""The versioned format of stored and sent objects, which docs/format.md describes."""

from fedcomp.wire.documents import (
    decode_leaf,
    decode_plan,
    decode_type,
    encode_leaf,
    encode_plan,
    encode_type,
)

__all__ = ["decode_leaf", "decode_plan", "decode_type", "encode_leaf", "encode_plan", "encode_type"]
