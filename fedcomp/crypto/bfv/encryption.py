"""A client's part: tensors in, one upload out."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from fedcomp.core.cancellation import raise_if_cancelled
from fedcomp.core.errors import CryptoError
from fedcomp.core.values import Array
from fedcomp.crypto import encoding
from fedcomp.crypto.bfv.keys import PublicKeys
from fedcomp.crypto.bfv.layout import CiphertextBlock, Layout
from fedcomp.crypto.bfv.messages import Header, Kind
from fedcomp.crypto.bfv.ring import ring_for
from fedcomp.crypto.bfv.workers import Workers
from fedcomp.crypto.bfv.zeros import Zero, ZeroStock, new_zeros
from fedcomp.crypto.masks import streams


def encrypt(
    layout: Layout,
    public_keys: PublicKeys,
    arrays: Sequence[encoding.Summand],
    *,
    zeros: ZeroStock | None = None,
    workers: Workers | None = None,
    seeds: Sequence[bytes] = (),
) -> bytes:
    """Checks every value, masks it with `seeds`, and encrypts. It makes any zeros that it lacks."""
    public_keys.check_serves(layout)
    if zeros is not None and zeros.key_id != public_keys.key_id:
        raise CryptoError("The stock of encrypted zeros was made under another key.")
    lanes, blocks = encoding.encode(layout.packing, arrays, layout.shape.zeros()), layout.blocks()
    if seeds:
        streams.add_masks(layout.packing.lanes, lanes, seeds)
    stocked = zeros.take(layout) if zeros else {}
    lacking = [block for block in blocks if block not in stocked]

    def parts(fresh: Iterator[Zero]) -> Iterator[bytes]:
        for block in blocks:
            raise_if_cancelled()
            zero = stocked.pop(block, None) or next(fresh)
            yield _encrypt_block(block, block.words_in(lanes), zero)

    header = Header(1, layout.digest, public_keys.key_id)
    with contextlib.closing(new_zeros(lacking, public_keys, workers)) as fresh:
        return layout.write(Kind.UPLOAD, header, parts(fresh))


def _encrypt_block(block: CiphertextBlock, slots: Array, zero: Zero) -> bytes:
    ring = ring_for(block.parameters)
    rest = streams.difference(slots, zero.offset, block.parameters.plain_modulus)
    ring.evaluator.add_plain_inplace(zero.ciphertext, ring.plaintext(rest))
    return ring.dump_ciphertext(zero.ciphertext)
