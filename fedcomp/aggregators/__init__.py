"""Ways to aggregate that wrap each other. docs/language.md documents each name."""

from fedcomp.aggregators.factory import (
    AggregationFactory,
    UnweightedAggregationFactory,
    WeightedAggregationFactory,
)
from fedcomp.aggregators.privacy import DifferentiallyPrivateFactory
from fedcomp.aggregators.quantile import PrivateQuantileEstimationProcess
from fedcomp.aggregators.quantising import EncodedSumFactory, SecureSumFactory
from fedcomp.aggregators.robust import clipping_factory, zeroing_factory
from fedcomp.aggregators.sums import MeanFactory, SumFactory, UnweightedMeanFactory
from fedcomp.aggregators.transforms import HadamardTransformFactory, concat_factory
from fedcomp.aggregators.wrappers import add_measurements, as_weighted_aggregator

__all__ = [
    "AggregationFactory",
    "DifferentiallyPrivateFactory",
    "EncodedSumFactory",
    "HadamardTransformFactory",
    "MeanFactory",
    "PrivateQuantileEstimationProcess",
    "SecureSumFactory",
    "SumFactory",
    "UnweightedAggregationFactory",
    "UnweightedMeanFactory",
    "WeightedAggregationFactory",
    "add_measurements",
    "as_weighted_aggregator",
    "clipping_factory",
    "concat_factory",
    "zeroing_factory",
]
