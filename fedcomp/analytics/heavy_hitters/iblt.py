"""Heavy hitters: each client sketches its strings, and the server reads the sum of the sketches."""

# mypy: disable-error-code="untyped-decorator"

from __future__ import annotations

import codecs
import collections
import itertools
import numbers
import time
from typing import Any, NamedTuple

import numpy as np

import fedcomp as fc
from fedcomp.analytics.heavy_hitters.sketch import DIGIT_SUM_LIMIT, DIGITS, Sketch

__all__ = ["ServerOutput", "build_iblt_computation"]

_STRINGS = fc.TensorType(np.str_, [None])
_COUNTS = fc.TensorType(np.int64, [None])
_TABLE = fc.TensorType(np.int64, [None, None])
_NO_LIMIT = 2**63 - 1
_MOST_NUMBERS = 2**27  # In a sketch, which is then a gigabyte.


class ServerOutput(NamedTuple):
    """The strings are UTF-8 bytes, the commonest first."""

    clients: Any
    heavy_hitters: Any
    heavy_hitters_unique_counts: Any
    heavy_hitters_counts: Any
    num_not_decoded: Any
    round_timestamp: Any


class _Settings(NamedTuple):
    """They travel in the plan, so that a site that lists `sketch_strings` can review them."""

    capacity: np.int64
    string_max_bytes: np.int64
    repetitions: np.int64
    seed: np.int64
    max_words_per_user: np.int64
    multi_contribution: np.bool_
    k_anonymity: np.int64
    max_heavy_hitters: np.int64

    @property
    def sketch(self) -> Sketch:
        return Sketch(*map(int, self[:4]))


def build_iblt_computation(
    *,
    string_max_bytes: int = 10,
    max_words_per_user: int | None = None,
    multi_contribution: bool = True,
    capacity: int = 1000,
    k_anonymity: int = 1,
    max_heavy_hitters: int | None = None,
    secure_sum_bitwidth: int | None = None,
    seed: int = 0,
    batch_size: int = 1,
    repetitions: int = 3,
) -> fc.Computation:
    """Returns a computation from each client's batches of strings to a ServerOutput.

    The server opens the whole sketch, so it can read every string that any client sent, though not
    whose it is. `k_anonymity` and `max_heavy_hitters` limit only what is returned.

    Args:
        string_max_bytes: Longer strings are cut to so many bytes of whole characters.
        max_words_per_user: A client sends only its first so many strings. Without
            `multi_contribution`, it sends its so many commonest.
        multi_contribution: Whether a client's repeats of a string count, or it counts once.
        capacity: The number of distinct strings, over all clients, that the sketch has room for.
        k_anonymity: Returns only strings that at least so many clients sent.
        max_heavy_hitters: Returns only so many strings.
        secure_sum_bitwidth: A client's counts must fit so many bits; by default, 32.
        seed: Chooses which cells a string goes to.
        batch_size: Has no effect, since batches may have any size.
        repetitions: The number of cells that a string goes to.
    """
    if not isinstance(multi_contribution, bool):
        raise fc.TypeMismatchError(f"multi_contribution is a bool, not {multi_contribution!r}.")
    _whole("batch_size", batch_size)
    bits = _whole("secure_sum_bitwidth", secure_sum_bitwidth, most=62, default=32)
    settings = _Settings(
        _whole("capacity", capacity),
        _whole("string_max_bytes", string_max_bytes),
        _whole("repetitions", repetitions, least=3, most=8),
        _whole("seed", seed, least=0),
        _whole("max_words_per_user", max_words_per_user, default=_NO_LIMIT),
        np.bool_(multi_contribution),
        _whole("k_anonymity", k_anonymity),
        _whole("max_heavy_hitters", max_heavy_hitters, default=_NO_LIMIT),
    )
    cells, columns = settings.sketch.shape
    if cells * columns > _MOST_NUMBERS:
        raise fc.InvalidValueError(
            f"The sketch would have {cells * columns:,} numbers, more than {_MOST_NUMBERS:,}. "
            "Lower capacity or string_max_bytes."
        )

    def with_bounds(table: Any) -> Any:
        table = table.reshape(cells, columns)
        return {
            "counts": fc.bounded(table[:, :DIGITS], fc.Bounds(0, 2 ** int(bits) - 1)),
            "digits": fc.bounded(table[:, DIGITS:], fc.Bounds(0, DIGIT_SUM_LIMIT - 1)),
            "clients": np.int32(1),
        }

    def join(sums: Any) -> Any:
        return np.hstack([sums["counts"], sums["digits"]])

    def heavy_hitters(strings: Any) -> Any:
        tables = fc.federated_map(
            sketch_strings, (strings, fc.federated_value(settings, fc.CLIENTS))
        )
        sums = fc.federated_sum(fc.federated_map(fc.numpy_computation(with_bounds), tables))
        total = fc.federated_map(fc.numpy_computation(join), sums)
        found = fc.federated_map(read_sketch, (total, fc.federated_value(settings, fc.SERVER)))
        return fc.federated_zip(ServerOutput(sums["clients"], *found))

    data_type = fc.FederatedType(fc.SequenceType(_STRINGS), fc.CLIENTS)
    computation: fc.Computation = fc.federated_computation(heavy_hitters, data_type)
    return computation


@fc.python_computation(fc.SequenceType(_STRINGS), _Settings, result=_TABLE)
def sketch_strings(batches: Any, settings: _Settings) -> Any:
    size, most = int(settings.string_max_bytes), int(settings.max_words_per_user)
    strings = (_cut(string, size) for batch in batches for string in batch)
    if settings.multi_contribution:
        return settings.sketch.encode(collections.Counter(itertools.islice(strings, most)))
    commonest = collections.Counter(strings).most_common()[:most]
    return settings.sketch.encode({string: 1 for string, _ in commonest})


@fc.python_computation(_TABLE, _Settings, result=(_STRINGS, _COUNTS, _COUNTS, np.int64, np.int64))
def read_sketch(total: Any, settings: _Settings) -> Any:
    entries, unread = settings.sketch.decode(total)
    entries.sort(key=lambda entry: (-entry.total, entry.string))
    shown = [e for e in entries if e.holders >= settings.k_anonymity][: settings.max_heavy_hitters]
    return *([entry[field] for entry in shown] for field in range(3)), unread, int(time.time())


def _cut(string: bytes, size: int) -> bytes:
    if len(string) <= size:
        return string
    # It leaves out a last character that is not whole.
    _, length = codecs.utf_8_decode(string[:size], "ignore", False)
    return string[:length]


def _whole(
    name: str, value: Any, least: int = 1, most: int = _NO_LIMIT, default: int | None = None
) -> Any:
    value = default if value is None else value
    if not isinstance(value, numbers.Integral) or isinstance(value, bool):
        raise fc.TypeMismatchError(f"{name} is a whole number, not {value!r}.")
    if not least <= int(value) <= most:
        allowed = f"{least} or more" if most == _NO_LIMIT else f"from {least} to {most}"
        raise fc.InvalidValueError(f"{name} is {allowed}, not {value}.")
    return np.int64(value)
