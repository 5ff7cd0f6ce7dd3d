"""The randomness of a site's training. It is the site's secret, unless a simulation fixes it.

Whoever could repeat a site's draws could subtract any noise that it adds.
"""

from __future__ import annotations

import contextlib
import hashlib
import random as python_random
import secrets
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from fedcomp.learning.arrays import check_whole

# PyTorch's and NumPy's global generators are Mersenne Twisters, with a state of so many words.
_TWISTER_WORDS = 624
_TORCH_STATE_OFFSET = 24
# Of this process alone, so that a server has no way to set it at a site.
_seeds: list[int] = []


@contextlib.contextmanager
def repeatable(seed: int = 0) -> Iterator[None]:
    """In this block, a simulated trainer's draws follow from `seed` and the round's weights."""
    check_whole("seed", seed, 0)
    _seeds.append(int(seed))
    try:
        yield
    finally:
        _seeds.pop()


def generator_for(weights: Mapping[str, Any]) -> np.random.Generator:
    if not _seeds:
        return np.random.default_rng(secrets.randbits(256))
    digest = hashlib.sha256()
    for name in sorted(weights):
        digest.update(np.asarray(weights[name]).tobytes())
    return np.random.default_rng([_seeds[-1], int.from_bytes(digest.digest())])


@contextlib.contextmanager
def seeding_python_and_numpy(random: np.random.Generator) -> Iterator[None]:
    """Layers and augmentations draw from these, and a model's function has often seeded them."""
    python_state, numpy_state = python_random.getstate(), np.random.get_state()
    python_random.seed(random.bytes(32))
    np.random.seed(random.integers(2**32, size=_TWISTER_WORDS, dtype=np.uint32))
    try:
        yield
    finally:
        python_random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextlib.contextmanager
def seeding_torch(random: np.random.Generator) -> Iterator[None]:
    import torch

    with torch.random.fork_rng(), seeding_python_and_numpy(random):
        torch.manual_seed(int(random.integers(2**63)))
        # On the CPU it keeps only 32 bits of that seed, which are few enough to try them all.
        state = torch.get_rng_state()
        words = state.numpy()[_TORCH_STATE_OFFSET:][: 8 * _TWISTER_WORDS].view(np.uint64)
        words[:] = random.integers(2**32, size=_TWISTER_WORDS)
        torch.set_rng_state(state)
        yield
