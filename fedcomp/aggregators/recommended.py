"""Means of model updates, with the settings that TensorFlow Federated recommends."""

from __future__ import annotations

import math

from fedcomp.aggregators.factory import AggregationFactory, UnweightedAggregationFactory
from fedcomp.aggregators.privacy import DifferentiallyPrivateFactory
from fedcomp.aggregators.quantile import PrivateQuantileEstimationProcess
from fedcomp.aggregators.quantising import EncodedSumFactory, SecureSumFactory
from fedcomp.aggregators.robust import clipping_factory, zeroing_factory
from fedcomp.aggregators.sums import MeanFactory, UnweightedMeanFactory

_quantile = PrivateQuantileEstimationProcess.no_noise


def robust_aggregator(
    *, zeroing: bool = True, clipping: bool = True, weighted: bool = True
) -> AggregationFactory:
    """Zeroes values that are far larger than the rest, and clips the largest fifth."""
    return _guarded(_mean(None, weighted), zeroing, clipping)


def compression_aggregator(
    *, zeroing: bool = True, clipping: bool = True, weighted: bool = True
) -> AggregationFactory:
    """As `robust_aggregator`, with large tensors rounded to 8 bits."""
    mean = _mean(EncodedSumFactory.quantize_above_threshold(), weighted)
    return _guarded(mean, zeroing, clipping)


def secure_aggregator(
    *, zeroing: bool = True, clipping: bool = True, weighted: bool = True
) -> AggregationFactory:
    """As `robust_aggregator`, in whole steps of a range that adapts."""
    mean = _mean(SecureSumFactory(_quantile(50.0, 0.95, 1.0, multiplier=2.0)), weighted)
    return _guarded(mean, zeroing, clipping)


def dp_aggregator(
    noise_multiplier: float, clients_per_round: float, zeroing: bool = False
) -> AggregationFactory:
    """Adaptive clipping and noise.

    Unlike TFF's, it does no zeroing by default. The zeroing norm is learnt from the clients with no
    noise, and changes later results, so with it the results are not differentially private.
    """
    mean = DifferentiallyPrivateFactory.gaussian_adaptive(noise_multiplier, clients_per_round)
    return _guarded(mean, zeroing, clipping=False)


def _mean(value_sum: UnweightedAggregationFactory | None, weighted: bool) -> AggregationFactory:
    return MeanFactory(value_sum) if weighted else UnweightedMeanFactory(value_sum)


def _guarded(factory: AggregationFactory, zeroing: bool, clipping: bool) -> AggregationFactory:
    if clipping:
        factory = clipping_factory(_quantile(1.0, 0.8, 0.2), factory)
    if zeroing:
        norm = _quantile(10.0, 0.98, math.log(10), multiplier=2.0, increment=1.0)
        factory = zeroing_factory(norm, factory)
    return factory
