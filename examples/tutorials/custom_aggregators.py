"""A factory of your own, with a state, measurements, an inner factory and values of any structure.

In round `n` the clients multiply their values by `n`, and the server divides the result by it.
"""

import numpy as np
import tensorflow as tf

import fedcomp as fc
from fedcomp import aggregators, templates

VALUE = {"pair": (np.float32, [2]), "one": np.float32}
VALUES = [{"pair": [1, 2], "one": 0.5}, {"pair": [3, 0], "one": 4}, {"pair": [0, 0], "one": -1}]

multiply = fc.tf_computation(lambda value, by: tf.nest.map_structure(lambda x: x * by, value))
divide = fc.tf_computation(lambda value, by: tf.nest.map_structure(lambda x: x / by, value))


class ScalingFactory(aggregators.UnweightedAggregationFactory):
    def __init__(self, inner_factory):
        self.inner_factory = inner_factory

    def create(self, value_type):
        inner = self.inner_factory.create(value_type)

        @fc.federated_computation
        def initialize():
            return fc.federated_zip((fc.federated_value(0.0, fc.SERVER), inner.initialize()))

        @fc.federated_computation(
            initialize.type_signature.result, fc.FederatedType(value_type, fc.CLIENTS)
        )
        def aggregate(state, value):
            scale = fc.federated_map(fc.tf_computation(lambda rounds: rounds + 1), state[0])
            scaled = fc.federated_map(multiply, (value, fc.federated_broadcast(scale)))
            output = inner.next(state[1], scaled)
            return templates.MeasuredProcessOutput(
                state=fc.federated_zip((scale, output.state)),
                result=fc.federated_map(divide, (output.result, scale)),
                measurements=fc.federated_zip(
                    {"scaled": output.result, "inner": output.measurements}
                ),
            )

        return templates.AggregationProcess(initialize, aggregate)


process = ScalingFactory(ScalingFactory(aggregators.SumFactory())).create(VALUE)


def run(rounds=2):
    state = process.initialize()
    for _ in range(rounds):
        state, result, measurements = process.next(state, VALUES)
    return result, measurements


if __name__ == "__main__":
    with fc.local_context(fc.fhe_pipeline()):
        print(*run(), sep="\n")
