"""The Simplify pass."""

from fedcomp.language.computation import Computation, ConcreteComputation
from fedcomp.language.flattening import flatten


def simplify(computation: Computation) -> ConcreteComputation:
    """Inlines every call, drops unused values, and reduces each intrinsic to primitives.

    Means and secure sums become sums, and structs are taken apart into their tensors.
    """
    return flatten(computation).to_computation()
