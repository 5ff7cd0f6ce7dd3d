"""Zeroing, clipping, noise, compression and thresholds, stacked, with one client that is broken."""

import math

import composing_algorithms
import numpy as np
from digit_clients import CLIENTS, accuracy

import fedcomp as fc
from fedcomp import aggregators

quantile = aggregators.PrivateQuantileEstimationProcess.no_noise
BROKEN = [{"x": batch["x"] * np.nan, "y": batch["y"]} for batch in CLIENTS[0]]


def guarded(value_sum_factory=None):
    """The outermost factory acts first: zero, then clip, then weigh, and then add up."""
    mean = aggregators.MeanFactory(value_sum_factory)
    clipped = aggregators.clipping_factory(quantile(2.0, 0.8, learning_rate=0.2), mean)
    far_above_all = quantile(10.0, 0.98, math.log(10), multiplier=2.0, increment=1.0)
    return aggregators.zeroing_factory(far_above_all, clipped)


six_bits = aggregators.EncodedSumFactory.quantize_above_threshold(6, threshold=100)
FACTORIES = {
    "robust": guarded(),
    "compressed": guarded(aggregators.HadamardTransformFactory(six_bits)),
    # These thresholds apply to an update times its number of examples.
    "secure": guarded(aggregators.SecureSumFactory(quantile(200.0, 0.95, 1.0, multiplier=2.0))),
    # It needs no zeroing. So little noise is no real privacy: that takes far more clients.
    "private": aggregators.DifferentiallyPrivateFactory.gaussian_adaptive(
        noise_multiplier=0.05, clients_per_round=6, initial_l2_norm_clip=2.0
    ),
}


def run(name):
    weights, metrics = composing_algorithms.run(FACTORIES[name], [*CLIENTS, BROKEN], rounds=5)
    return accuracy(*weights), metrics["aggregator"]


if __name__ == "__main__":
    with fc.local_context(fc.fhe_pipeline()):
        for name in FACTORIES:
            print(f"{name}: accuracy {run(name)[0]:.0%}")
