"""Aggregators that change the clients' values in a linear way, and change the result back."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

import fedcomp as fc
from fedcomp.aggregators.factory import (
    AggregationFactory,
    UnweightedAggregationFactory,
    aggregation_process,
    checked_whole,
    factory_like,
    fixed_floats,
    fixed_tensors,
    tensors_of,
    zipped,
)
from fedcomp.aggregators.sums import sum_factory_or
from fedcomp.core.values import nest
from fedcomp.templates import AggregationProcess, MeasuredProcessOutput

_BLOCK = 32  # The Hadamard transform is a few products with a matrix of this size.


def concat_factory(inner_agg_factory: AggregationFactory) -> AggregationFactory:
    """Gives the inner aggregator all the tensors as one vector. They must share a dtype."""

    def create(value_type: fc.Type, *weight_type: fc.Type) -> AggregationProcess:
        specs = fixed_tensors(value_type, "concat_factory")
        if len({spec.dtype for spec in specs}) != 1:
            raise fc.TypeMismatchError(f"concat_factory takes one dtype, not {value_type}.")
        ends = list(itertools.accumulate((spec.size for spec in specs), initial=0))
        inner = inner_agg_factory.create(fc.TensorType(specs[0].dtype, ends[-1:]), *weight_type)

        def join(value: Any) -> Any:
            return np.concatenate([x.ravel() for x in tensors_of(value)])

        def split(vector: Any) -> Any:
            parts = zip(specs, itertools.pairwise(ends), strict=True)
            return nest(value_type, (vector[a:b].reshape(spec.shape) for spec, (a, b) in parts))

        def concatenated(state: Any, value: Any, *weight: Any) -> MeasuredProcessOutput:
            output = inner.next(state, fc.federated_map(fc.numpy_computation(join), value), *weight)
            result = fc.federated_map(fc.numpy_computation(split), output.result)
            return MeasuredProcessOutput(output.state, result, output.measurements)

        return aggregation_process(
            lambda: inner.initialize(), concatenated, value_type, *weight_type
        )

    return factory_like(inner_agg_factory, create)


class HadamardTransformFactory(UnweightedAggregationFactory):
    """Rotates each tensor at random, so that no element stands out and quantising loses less.

    The rotation is that of Suresh et al., "Distributed Mean Estimation with Limited Communication"
    (2017): random signs, and then the Hadamard transform. It pads a tensor to a power of two.
    """

    def __init__(
        self, inner_agg_factory: UnweightedAggregationFactory | None = None, num_repeats: int = 1
    ) -> None:
        self._inner = sum_factory_or(inner_agg_factory, "inner_agg_factory")
        self._repeats = checked_whole(num_repeats, "num_repeats", 1, 100)

    def create(self, value_type: Any) -> AggregationProcess:
        value_type = fc.to_type(value_type)
        specs = fixed_floats(value_type, "A rotation")
        seeds_type = fc.TensorType(np.uint64, [len(specs), self._repeats])

        def draw_seeds() -> Any:
            return fc.random.integers(2**63, size=seeds_type.shape, dtype=np.uint64)

        def rotated(x: Any, seeds: Any) -> Any:
            dtype = np.promote_types(x.dtype, np.float32)
            x = np.pad(x.ravel().astype(dtype), (0, 2 ** max(x.size - 1, 0).bit_length() - x.size))
            for seed in seeds:
                x = _hadamard(_with_random_signs(x, seed))
            return x

        def restored(x: Any, seeds: Any, spec: fc.TensorType) -> Any:
            for seed in seeds[::-1]:
                x = _with_random_signs(_hadamard(x), seed)
            return x[: spec.size].reshape(spec.shape).astype(spec.dtype)

        def each(function: Callable[..., Any], *more: Any) -> Callable[[Any, Any], Any]:
            def rotate(value: Any, seeds: Any) -> Any:
                return nest(value_type, map(function, tensors_of(value), seeds, *more))

            return rotate

        rotate = fc.numpy_computation(each(rotated), value_type, seeds_type)
        inner = self._inner.create(rotate.type_signature.result)

        def rotate_and_aggregate(state: Any, value: Any) -> MeasuredProcessOutput:
            seeds = fc.federated_eval(fc.numpy_computation(draw_seeds), fc.SERVER)
            output = inner.next(
                state, fc.federated_map(rotate, (value, fc.federated_broadcast(seeds)))
            )
            restore = fc.numpy_computation(each(restored, specs))
            result = fc.federated_map(restore, (output.result, seeds))
            return MeasuredProcessOutput(output.state, result, zipped(hd=output.measurements))

        return aggregation_process(lambda: inner.initialize(), rotate_and_aggregate, value_type)


def _hadamard(vector: Any) -> Any:
    """Scaled to keep the norm, and so its own inverse."""
    left = vector.size
    while left > 1:
        size = min(left, _BLOCK)
        factors = [np.array([[1, 1], [1, -1]])] * (size.bit_length() - 1)
        block = (functools.reduce(np.kron, factors) / math.sqrt(size)).astype(vector.dtype)
        # Transforms the last digit of each position, and moves that digit to the front.
        vector, left = (block @ vector.reshape(-1, size).T).ravel(), left // size
    return vector


def _with_random_signs(vector: Any, seed: Any) -> Any:
    """The signs are no secret. They come from SplitMix64, which every party can run from a seed."""
    rows = 2 ** (vector.size.bit_length() // 2)
    columns, word = vector.size // rows, np.uint64
    # From two short ranges, since one long one would be a large constant in the program.
    starts = seed + np.arange(rows, dtype=word)[:, None] * word(columns)
    bits = (starts + np.arange(columns, dtype=word)).ravel() * word(0x9E3779B97F4A7C15)
    bits = (bits ^ bits >> word(30)) * word(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> word(27)) * word(0x94D049BB133111EB)
    return np.where(bits >> word(63) == 0, vector, -vector)
