"""Encryptions of zero: the slow part of an upload, which needs none of its data."""

from __future__ import annotations

import collections
import contextlib
import itertools
import os
import threading
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import NamedTuple, NoReturn

import seal  # type: ignore[import-not-found, unused-ignore]

from fedcomp.core.cancellation import raise_if_cancelled
from fedcomp.core.errors import CryptoError
from fedcomp.core.values import Array
from fedcomp.crypto.bfv import masks
from fedcomp.crypto.bfv.keys import PublicKeys
from fedcomp.crypto.bfv.layout import CiphertextBlock, Layout
from fedcomp.crypto.bfv.parameters import Parameters
from fedcomp.crypto.bfv.ring import ring_for
from fedcomp.crypto.bfv.workers import Workers
from fedcomp.crypto.masks import streams
from fedcomp.crypto.processes import Process

_MAX_JOB_BLOCKS = 12  # About 10 ms of work, so that stopping is prompt.


class Zero(NamedTuple):
    """An encryption of zero in two shares: `ciphertext` holds `offset`, which is taken off later.

    SEAL rounds a plaintext as it scales it. Unshared, that error would be a fixed function of the
    data, which the key holder could find in the mean of a large sum's noise.
    """

    ciphertext: seal.Ciphertext
    offset: Array


def new_zeros(
    blocks: Sequence[CiphertextBlock],
    keys: PublicKeys,
    workers: Workers | None,
    should_stop: Callable[[], bool] = lambda: False,
) -> Generator[Zero, None, None]:
    """Yields one for each block, in order. Close it, to free the workers."""
    if workers and not workers.are_worth(sum(block.parameters.degree for block in blocks)):
        workers = None
    closings = workers.closings if workers else 0
    for _, alike in itertools.groupby(blocks, lambda block: block.lane):
        lane = list(alike)
        if not (yield from _lane_zeros(lane[0], len(lane), keys, workers, closings, should_stop)):
            return


def _lane_zeros(
    block: CiphertextBlock,
    left: int,
    keys: PublicKeys,
    workers: Workers | None,
    closings: int,
    should_stop: Callable[[], bool],
) -> Generator[Zero, None, bool]:
    """A lane's zeros are interchangeable, so this thread makes its own while it would wait.

    Returns False if it was stopped first.
    """
    ring, is_whole = ring_for(block.parameters), True
    busy: collections.deque[tuple[Process, list[Array]]] = collections.deque()
    try:
        while left or busy:
            raise_if_cancelled()
            if left and should_stop():
                left, is_whole = 0, False
            done: Iterable[tuple[bytes, Array]] = ()
            if workers and busy and (not left or busy[0][0].has_reply):
                done = zip(busy[0][0].receive()[1], busy[0][1], strict=True)
                workers.give_back(busy.popleft()[0])
            while left > 1 and workers and (process := workers.borrow(closings)):
                offsets: list[Array] = []
                busy.append((process, offsets))  # First, so that an error still stops it.
                count = min(_MAX_JOB_BLOCKS, -(-left // (workers.size + 1)))
                offsets += (_new_offset(block) for _ in range(count))
                blobs = [keys.saved[block.lane], *map(ring.saved_plaintext, offsets)]
                process.send("encrypt", ring.settings, blobs)
                left -= count
            if done:
                for saved, offset in done:
                    yield Zero(ring.restore_ciphertext(saved), offset)
            elif left:
                offset, left = _new_offset(block), left - 1
                yield Zero(keys.encryptors[block.lane].encrypt(ring.plaintext(offset)), offset)
    finally:
        for process, _ in busy:  # Its reply must never reach the next borrower.
            process.stop()
    return is_whole


def _new_offset(block: CiphertextBlock) -> Array:
    return masks.expand(streams.new_seed(), block)


def _zero_bytes(parameters: Parameters) -> int:
    return 8 * parameters.degree * (2 * parameters.prime_count + 1)


def stock_bytes(layout: Layout) -> int:
    """The memory that one upload's zeros take."""
    return sum(lane.ciphertexts * _zero_bytes(lane.parameters) for lane in layout.lanes)


class ZeroStock:
    """Zeros made ahead of the data, for `uploads` uploads or as many as `max_bytes` hold.

    A zero used twice, or seen by another party, would give away the values added to it. So each
    leaves the stock as it is used, and the stock cannot be copied, pickled or used after a fork.
    """

    def __init__(
        self, layout: Layout, public_keys: PublicKeys, uploads: int = 1, max_bytes: int = 2**30
    ) -> None:
        public_keys.check_serves(layout)
        self.key_id = public_keys.key_id
        self.uploads = uploads
        self._layout, self._keys, self._max_bytes = layout, public_keys, max_bytes
        self._upload_bytes = stock_bytes(layout)
        self._lanes: list[list[Zero]] = [[] for _ in layout.lanes]
        self._lock = threading.Lock()
        self._process = os.getpid()

    @property
    def full_bytes(self) -> int:
        return min(self.uploads * self._upload_bytes, self._max_bytes)

    def fill(
        self, should_stop: Callable[[], bool] = lambda: False, workers: Workers | None = None
    ) -> bool:
        """Makes the zeros that are lacking. Returns False if it was stopped first."""
        self._check_process()
        wanted = self._wanted()
        lacking = [
            CiphertextBlock(parameters, lane, 0)
            for lane, parameters in enumerate(self._layout.key_spec)
            for _ in range(len(self._lanes[lane]), wanted[lane])
        ]
        made = 0
        with contextlib.closing(new_zeros(lacking, self._keys, workers, should_stop)) as zeros:
            for zero in zeros:
                lane, made = lacking[made].lane, made + 1
                with self._lock:
                    if len(self._lanes[lane]) < wanted[lane]:  # Another thread may be filling.
                        self._lanes[lane].append(zero)
        return made == len(lacking)

    def take(self, layout: Layout) -> dict[CiphertextBlock, Zero]:
        """Removes what it has towards one upload."""
        self._check_process()
        with self._lock:
            return {
                block: self._lanes[block.lane].pop()
                for block in layout.blocks()
                if self._lanes[block.lane]
            }

    def __len__(self) -> int:
        return sum(map(len, self._lanes))

    def __bool__(self) -> bool:
        return True

    def __reduce__(self) -> NoReturn:
        raise TypeError("A stock of encrypted zeros cannot be copied or pickled.")

    def _wanted(self) -> list[int]:
        counts, room = [], self._max_bytes
        for lane in self._layout.lanes:
            size = _zero_bytes(lane.parameters)
            counts.append(min(self.uploads * lane.ciphertexts, room // size))
            room -= counts[-1] * size
        return counts

    def _check_process(self) -> None:
        if os.getpid() != self._process:
            raise CryptoError("A stock of encrypted zeros cannot be used in a forked process.")
