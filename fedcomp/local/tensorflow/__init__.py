"""The backend of `tf_computation`. Importing this package does not import TensorFlow."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

from fedcomp.core.types import Type
from fedcomp.local.program import Program
from fedcomp.local.tensorflow.allowlist import ALLOWED_OPERATIONS
from fedcomp.local.tensorflow.program import GraphProgram, check_operations

__all__ = [
    "ALLOWED_OPERATIONS",
    "GraphProgram",
    "call_program",
    "check_operations",
    "is_traced",
    "trace",
]


def trace(
    function: Callable[[list[Any]], Any], input_types: Sequence[Type], name: str
) -> tuple[GraphProgram, Type]:
    """Returns the program, and the type of the result with its containers."""
    from fedcomp.local.tensorflow import tracing

    return tracing.trace(function, input_types, name)


def is_traced(value: Any) -> bool:
    """Tells whether `value` is a TensorFlow tensor, variable or dataset."""
    if sys.modules.get("tensorflow") is None:
        return False
    from fedcomp.local.tensorflow import tracing

    return tracing.is_traced(value)


def call_program(program: Program, operands: Sequence[Any]) -> list[Any]:
    """Adds a call of `program` to the current trace. Operands are traced values or leaves."""
    from fedcomp.local.tensorflow import calling

    return calling.call_program(program, operands)
