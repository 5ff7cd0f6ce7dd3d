"""A client's part: tensors in, one upload out."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn

import seal  # type: ignore[import-not-found, unused-ignore]

from fedcomp.core.cancellation import raise_if_cancelled
from fedcomp.core.errors import CryptoError
from fedcomp.core.values import Array
from fedcomp.crypto.bfv import encoding, envelope, masks
from fedcomp.crypto.bfv.envelope import Header, Kind
from fedcomp.crypto.bfv.keys import PublicKeys
from fedcomp.crypto.bfv.layout import Block, Layout
from fedcomp.crypto.bfv.ring import ring_for


class _Zero(NamedTuple):
    """An encryption of zero in two shares: `ciphertext` holds `offset`, which is taken off later.

    SEAL rounds a plaintext as it scales it. Unshared, that error would be a fixed function of the
    data, which the key holder could find in the mean of a large sum's noise.
    """

    ciphertext: seal.Ciphertext
    offset: Array


def _new_zero(block: Block, keys: PublicKeys) -> _Zero:
    offset = masks.expand(masks.new_seed(), block)
    plain = ring_for(block.parameters).plaintext(offset)
    return _Zero(keys.encryptors[block.lane].encrypt(plain), offset)


class ZeroStock:
    """The slow part of one upload, done ahead of its data.

    A zero used twice, or seen by another party, would give away the values added to it. So each
    leaves the stock as it is used, and the stock cannot be copied, pickled or used after a fork.
    """

    def __init__(self, layout: Layout, public_keys: PublicKeys) -> None:
        public_keys.check_serves(layout)
        self.key_id = public_keys.key_id
        self._layout = layout
        self._keys = public_keys
        self._zeros: dict[Block, _Zero] = {}
        self._lock = threading.Lock()
        self._process = os.getpid()

    def fill(self, should_stop: Callable[[], bool] = lambda: False) -> bool:
        """Makes the zeros that one upload lacks. Returns False if it was stopped first."""
        self._check_process()
        for block in self._layout.blocks():
            raise_if_cancelled()
            if block in self._zeros:
                continue
            if should_stop():
                return False
            zero = _new_zero(block, self._keys)
            with self._lock:
                self._zeros[block] = zero
        return True

    def __len__(self) -> int:
        return len(self._zeros)

    def __bool__(self) -> bool:
        return True

    def __reduce__(self) -> NoReturn:
        raise TypeError("A stock of encrypted zeros cannot be copied or pickled.")

    def _take(self, block: Block) -> _Zero | None:
        self._check_process()
        with self._lock:
            return self._zeros.pop(block, None)

    def _check_process(self) -> None:
        if os.getpid() != self._process:
            raise CryptoError("A stock of encrypted zeros cannot be used in a forked process.")


def encrypt(
    layout: Layout,
    public_keys: PublicKeys,
    arrays: Sequence[Array],
    *,
    zeros: ZeroStock | None = None,
) -> bytes:
    """Checks every value, then encrypts. Whatever `zeros` lacks is made on the spot."""
    public_keys.check_serves(layout)
    if zeros is not None and zeros.key_id != public_keys.key_id:
        raise CryptoError("The stock of encrypted zeros was made under another key.")
    lanes = encoding.encode(layout, arrays)
    parts = []
    for block in layout.blocks():
        raise_if_cancelled()
        zero = (zeros and zeros._take(block)) or _new_zero(block, public_keys)
        parts.append(_encrypt_block(block, lanes[block.lane][block.row], zero))
    return envelope.wrap(Header(Kind.UPLOAD, 1, layout.digest, public_keys.key_id), parts)


def _encrypt_block(block: Block, slots: Array, zero: _Zero) -> bytes:
    ring = ring_for(block.parameters)
    rest = masks.subtract(slots, zero.offset, block.parameters.plain_modulus)
    ring.evaluator.add_plain_inplace(zero.ciphertext, ring.plaintext(rest))
    return ring.dump_ciphertext(zero.ciphertext)
