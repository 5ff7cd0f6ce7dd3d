"""Tensor programs: the IR behind `numpy_computation`, with its tracer and its interpreters."""

from fedcomp.local.tensor.analysis import output_ranges, value_ranges
from fedcomp.local.tensor.batching import run_batched
from fedcomp.local.tensor.builder import Builder
from fedcomp.local.tensor.ops import OPS, Param
from fedcomp.local.tensor.program import Op, TensorProgram
from fedcomp.local.tensor.tracer import Tracer
from fedcomp.local.tensor.tracing import apply_bounds, call_program, trace

__all__ = [
    "OPS",
    "Builder",
    "Op",
    "Param",
    "TensorProgram",
    "Tracer",
    "apply_bounds",
    "call_program",
    "output_ranges",
    "run_batched",
    "trace",
    "value_ranges",
]
