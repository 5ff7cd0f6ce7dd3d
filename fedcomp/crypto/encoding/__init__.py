"""Tensors as whole numbers that can be added exactly, for any scheme that sums.

A `Field` is one tensor, whose values are whole numbers of steps. A `Packing` says where those
numbers lie in `Lane`s of words. A scheme adds the words that `encode` gives, modulo each lane's
modulus, and `decode` reads the totals. docs/schemes.md gives the method.
"""

from fedcomp.crypto.encoding.field import Field
from fedcomp.crypto.encoding.packing import (
    MAX_CAPACITY,
    Digits,
    Lane,
    Packing,
    Residues,
    check_capacity,
    round_up_cohort,
)
from fedcomp.crypto.encoding.words import Summand, decode, encode, in_steps, rounded

__all__ = [
    "MAX_CAPACITY",
    "Digits",
    "Field",
    "Lane",
    "Packing",
    "Residues",
    "Summand",
    "check_capacity",
    "decode",
    "encode",
    "in_steps",
    "round_up_cohort",
    "rounded",
]
