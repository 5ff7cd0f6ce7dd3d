"""Encryptions of zero: the slow part of an upload, which needs none of its data."""

from __future__ import annotations

import collections
import contextlib
import itertools
import os
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import NamedTuple, NoReturn

import seal  # type: ignore[import-not-found, unused-ignore]

from fedcomp.core.cancellation import raise_if_cancelled
from fedcomp.core.errors import CryptoError
from fedcomp.core.values import Array
from fedcomp.crypto.bfv import masks
from fedcomp.crypto.bfv.keys import PublicKeys
from fedcomp.crypto.bfv.layout import Block, Layout
from fedcomp.crypto.bfv.parameters import Parameters
from fedcomp.crypto.bfv.ring import ring_for
from fedcomp.crypto.bfv.workers import Job, Workers

_JOB_BLOCKS = 6  # About 10 ms of work, so that stopping is prompt.


class Zero(NamedTuple):
    """An encryption of zero in two shares: `ciphertext` holds `offset`, which is taken off later.

    SEAL rounds a plaintext as it scales it. Unshared, that error would be a fixed function of the
    data, which the key holder could find in the mean of a large sum's noise.
    """

    ciphertext: seal.Ciphertext
    offset: Array


def new_zeros(
    blocks: Sequence[Block],
    keys: PublicKeys,
    workers: Workers | None,
    should_stop: Callable[[], bool] = lambda: False,
) -> Generator[Zero, None, None]:
    """Yields one for each block, in order. Close it, to free the workers."""
    if workers and workers.are_worth(sum(block.parameters.degree for block in blocks)):
        yield from _from_workers(blocks, keys, workers, should_stop)
        return
    for block in blocks:
        raise_if_cancelled()
        if should_stop():
            return
        offset = _new_offset(block)
        plain = ring_for(block.parameters).plaintext(offset)
        yield Zero(keys.encryptors[block.lane].encrypt(plain), offset)


def _from_workers(
    blocks: Sequence[Block], keys: PublicKeys, workers: Workers, should_stop: Callable[[], bool]
) -> Iterator[Zero]:
    sent: collections.deque[tuple[Block, Array]] = collections.deque()

    def jobs() -> Iterator[Job]:
        for lane, rest in itertools.groupby(blocks, lambda block: block.lane):
            ring = ring_for(keys.key_spec[lane])
            while (batch := list(itertools.islice(rest, _JOB_BLOCKS))) and not should_stop():
                offsets = [_new_offset(block) for block in batch]
                sent.extend(zip(batch, offsets, strict=True))
                yield Job(ring.settings, [keys.saved[lane], *map(ring.saved_plaintext, offsets)])

    with contextlib.closing(workers.encrypt(jobs())) as replies:
        for saved in itertools.chain.from_iterable(replies):
            block, offset = sent.popleft()
            yield Zero(ring_for(block.parameters).restore_ciphertext(saved), offset)


def _new_offset(block: Block) -> Array:
    return masks.expand(masks.new_seed(), block)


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
        self._lanes: list[list[Zero]] = [[] for _ in layout.lanes]
        self._lock = threading.Lock()
        self._process = os.getpid()

    @property
    def full_bytes(self) -> int:
        return min(self.uploads * stock_bytes(self._layout), self._max_bytes)

    def fill(
        self, should_stop: Callable[[], bool] = lambda: False, workers: Workers | None = None
    ) -> bool:
        """Makes the zeros that are lacking. Returns False if it was stopped first."""
        self._check_process()
        wanted = self._wanted()
        lacking = [
            Block(parameters, lane, 0)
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

    def take(self, layout: Layout) -> dict[Block, Zero]:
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
