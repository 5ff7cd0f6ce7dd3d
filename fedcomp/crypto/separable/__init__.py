"""Separable maps: those whose sum is an inner product of clients' numbers with hidden weights.

`separate` finds that `Form` in a tensor program. `arithmetic` works out either side of it, exactly.
Nothing here encrypts. docs/schemes.md gives the method.
"""

from fedcomp.crypto.separable.arithmetic import (
    choose_moduli,
    clients_residues,
    hidden_residues,
    inner_products,
    to_result,
)
from fedcomp.crypto.separable.forms import Form
from fedcomp.crypto.separable.separation import Separation, separate
from fedcomp.crypto.separable.terms import MAX_ROWS, NotSeparableError
from fedcomp.crypto.separable.zeros import Zeros

__all__ = [
    "MAX_ROWS",
    "Form",
    "NotSeparableError",
    "Separation",
    "Zeros",
    "choose_moduli",
    "clients_residues",
    "hidden_residues",
    "inner_products",
    "separate",
    "to_result",
]
