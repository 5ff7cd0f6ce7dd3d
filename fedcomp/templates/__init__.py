"""Computations that carry a state from round to round. docs/language.md documents each name."""

from fedcomp.templates.composition import (
    chain_measured_processes,
    concatenate_measured_processes,
)
from fedcomp.templates.processes import (
    AggregationProcess,
    EstimationProcess,
    IterativeProcess,
    MeasuredProcess,
    MeasuredProcessOutput,
)

__all__ = [
    "AggregationProcess",
    "EstimationProcess",
    "IterativeProcess",
    "MeasuredProcess",
    "MeasuredProcessOutput",
    "chain_measured_processes",
    "concatenate_measured_processes",
]
