"""Tensor programs under TFHE. Concrete is only ever imported in a worker process."""

from fedcomp.crypto.tfhe.spec import CircuitSpec, Operand, round_up_cohort

__all__ = ["CircuitSpec", "Operand", "round_up_cohort"]
