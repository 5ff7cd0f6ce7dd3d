"""The messages of BFV sums and products. They pass between running parties, and are not stored."""

from __future__ import annotations

import struct
from typing import NamedTuple

from fedcomp.crypto.envelope import Envelope, Gmac, MessageKind

_UNUSED = bytes(32)


class Kind(MessageKind):
    PUBLIC_KEY = 1, "public key"
    UPLOAD = 2, "upload"
    MASKED_SUM = 3, "masked sum"
    OPENED_SUM = 4, "opened sum"
    QUESTION = 5, "encrypted table of weights"
    ANSWER = 6, "encrypted product"


class Header(NamedTuple):
    contributors: int
    layout_digest: bytes
    key_id: bytes = _UNUSED
    mask_id: bytes = _UNUSED


ENVELOPE = Envelope(
    scheme="BFV",
    magic=b"FCBFV",
    version=2,
    header_type=Header,
    header_struct=struct.Struct("<xQ32s32s32s"),  # The pad byte keeps the body's words aligned.
    checksum=Gmac,
)
