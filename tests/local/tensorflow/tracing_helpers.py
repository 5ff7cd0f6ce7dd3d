"""Traces and runs functions with no language layer in between."""

from fedcomp.core.types import StructType, leaf_types
from fedcomp.core.values import from_leaves, nest, to_leaves
from fedcomp.local.tensorflow import GraphProgram, trace


class Traced:
    def __init__(self, function, *types):
        self.parameter = StructType([(None, spec) for spec in types], tuple)
        self.program, self.result = trace(
            lambda leaves: function(*nest(self.parameter, leaves)),
            leaf_types(self.parameter),
            "example",
        )

    def __call__(self, *args):
        return from_leaves(self.result, self.program.run(to_leaves(args, self.parameter)))


def received(program, graph=None):
    """The program as a file or another party would give it."""
    return GraphProgram(
        program.name,
        program.input_types,
        program.output_types,
        program.graph if graph is None else graph,
        program.input_names,
        program.output_names,
    )
