"""Each of the tracer's methods and operators, on values that only FHE can combine."""

import functools

import numpy as np
import pytest

from fedcomp.crypto import tfhe
from tests.crypto.tfhe.support import Federation, check_simulated, operand, spec_of

METHODS = {
    "arithmetic": lambda a, h: (a + h, h - a, a * a, -a, +a, abs(a), a**2, a / 4),
    "division": lambda a, h: (a // 3, a % 3, a // (abs(h) + 1)),
    "comparisons": lambda a, h: (a < h, a <= 1, a > a[::-1], a >= h, a == h, a != 0),
    "bitwise": lambda a, h: (a & h, a | 5, a ^ a[::-1], ~a, a << 2, a >> 1, ~(a > 0) & (a > h)),
    "matrices": lambda a, h: (a @ h.T, a.dot(h[0]), a[0] @ a[1], np.dot(h.T, a)),
    "indexing": lambda a, h: (a[1], a[:, ::-1], a[..., None], a[-1, 1:], a[:, [2, 0]]),
    "encrypted index": lambda a, h: h[0][a[0].clip(-3, 2)],
    "attributes": lambda a, h: (a.T, a * a.ndim, a + a.shape[1], a - a.size),
    "shapes": lambda a, h: (a.flatten(), a.reshape(3, 2), a.transpose(), a.transpose(1, 0)),
    "astype": lambda a, h: (a.astype(np.float32), a.astype(bool), a.astype(np.uint8)),
    "clip and round": lambda a, h: (a.clip(-2, 3), a.clip(h, 5), (a / 4).round(), a.round()),
    "choices": lambda a, h: (np.where(a > 0, h, a), np.minimum(a, h), np.maximum(a, a[::-1])),
    "reductions": lambda a, h: (a.sum(), np.sum(a, 0), a.max(1), a.min(), np.cumsum(a, 1)),
    "positions": lambda a, h: (np.argmax(a), a.argmin(1), (a > 0).any(), (a > 0).all(0)),
    "joining": lambda a, h: (np.concatenate([a, h]), np.stack([a[0], h[1], a[1]], 1)),
    "functions": lambda a, h: (np.exp(a / 4), np.tanh(a), np.sqrt(abs(a)), np.sign(a)),
}


def check_every_method(mix, low, high, pairs, make_check):
    def everything(x, h):
        """One circuit holds them all, since compiling takes longer than running."""
        mixed = mix(x, h)
        return {name: function(mixed, h) for name, function in METHODS.items()}

    operands = [operand(role, np.int32, low, high, shape=(2, 3)) for role in ("client", "hidden")]
    circuit = tfhe.lower(spec_of(everything, *operands, summed=False, precompute=False), 1)
    check = make_check(circuit)
    for x, h in np.array(pairs, np.int32):
        found = zip(check([[x]], [h]), circuit.error_bounds, strict=True)
        for name, wanted in everything(x, h).items():
            for array in wanted if isinstance(wanted, tuple) else [wanted]:
                actual, bound = next(found)
                assert bound <= (1e-2 if name == "functions" else 0), name
                assert (actual.dtype, actual.shape) == (array.dtype, array.shape), name
                np.testing.assert_allclose(actual * 1.0, array * 1.0, 0, bound, err_msg=name)
        assert next(found, None) is None


# The first is a function of one value that the client can encode. The second needs bootstraps.
@pytest.mark.parametrize("mix", [lambda x, h: x + h, lambda x, h: x[::-1] + x - h])
def test_every_method_gives_what_numpy_itself_does(worker, mix):
    rng = np.random.default_rng(0)
    pairs = [*rng.integers(-4, 4, (3, 2, 2, 3)), np.full((2, 2, 3), -4), np.full((2, 2, 3), 3)]
    check_every_method(mix, -4, 3, pairs, lambda c: functools.partial(check_simulated, worker, c))


def test_every_method_with_real_keys(worker, secret_worker):
    pair = [[-2, 1, 0], [1, -1, -2]], [[-2, 1, -1], [0, 1, -1]]
    check_every_method(np.add, -2, 1, [pair], lambda c: Federation(c, worker, secret_worker).check)
