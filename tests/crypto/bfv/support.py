"""Runs sums, and works out their right answers with fractions."""

import functools
from fractions import Fraction

import numpy as np

from fedcomp.core.ranges import Range
from fedcomp.core.types import TensorType
from fedcomp.crypto import bfv
from fedcomp.crypto.bfv import encoding, ring


def field(dtype, shape=(), bounds=None, result=None, label="x"):
    dtype = np.dtype(dtype)
    if bounds is None:
        bounds = Range.of_dtype(dtype)
    elif not isinstance(bounds, Range):
        bounds = bounds.range_for(dtype)
    return bfv.Field(TensorType(dtype, shape), bounds, np.dtype(result or dtype), label)


def primes_of(parameters):
    settings = ring.ring_for(parameters).context.first_context_data().parms()
    return [prime.value() for prime in settings.coeff_modulus()]


def new_keys(key_spec):
    secret = bfv.SecretKeys.generate(key_spec)
    return secret, bfv.PublicKeys.load(key_spec, secret.public_bytes)


keys_for = functools.lru_cache(maxsize=8)(new_keys)


def finish(layout, secret, total):
    masked, seed = total.masked()
    return bfv.unmask(layout, bfv.open_masked(layout, secret, masked), seed)


def encrypted_sum(layout, clients):
    secret, public = keys_for(layout.key_spec)
    total = bfv.Accumulator(layout, public)
    for arrays in clients:
        upload = bfv.encrypt(layout, public, arrays)
        assert len(upload) == layout.upload_bytes
        total.add(upload)
    return finish(layout, secret, total)


def encoded_sum(layout, clients, times=1):
    """The same without the cipher, so that thousands of cases are cheap."""
    encoded = [encoding.encode(layout, arrays) for arrays in clients]
    lanes = encoding.empty_lanes(layout)
    for index, lane in enumerate(layout.lanes):
        used = [each[index].reshape(-1)[: lane.slots].astype(object) for each in encoded]
        lanes[index].reshape(-1)[: lane.slots] = sum(used) * times % lane.parameters.plain_modulus
    return encoding.decode(layout, lanes, len(clients) * times)


def nearest(exact, dtype):
    """`exact` rounded once to `dtype`, or None if it overflows."""
    if dtype.kind != "f":
        return int(exact) if np.iinfo(dtype).min <= exact <= np.iinfo(dtype).max else None
    info = np.finfo(dtype)
    exponent = exact.numerator.bit_length() - exact.denominator.bit_length()
    exponent -= abs(exact) < Fraction(2) ** exponent
    unit = Fraction(2) ** (max(exponent, info.minexp) - info.nmant)
    rounded = round(exact / unit) * unit
    return float(rounded) if abs(rounded) <= Fraction(float(info.max)) else None


def exact_sum(spec, tensors, times=1):
    """The right answer, or None if it overflows."""
    columns = zip(*(tensor.reshape(-1).tolist() for tensor in tensors), strict=True)
    sums = [nearest(times * sum(map(Fraction, each)), spec.result_dtype) for each in columns]
    return None if None in sums else np.array(sums, spec.result_dtype).reshape(spec.type.shape)


def assert_same(found, expected):
    assert isinstance(found, np.ndarray)
    np.testing.assert_array_equal(found, expected, strict=True)
