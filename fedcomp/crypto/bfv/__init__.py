"""Exact encrypted sums of tensors under public-key BFV. docs/sums.md gives the method."""

from fedcomp.crypto.bfv.accumulator import Accumulator
from fedcomp.crypto.bfv.encryption import ZeroStock, encrypt
from fedcomp.crypto.bfv.field import Field
from fedcomp.crypto.bfv.keys import PublicKeys, SecretKeys
from fedcomp.crypto.bfv.layout import MAX_CAPACITY, Layout, choose_layout, round_up_cohort
from fedcomp.crypto.bfv.opening import contributors_in, open_masked, unmask
from fedcomp.crypto.bfv.parameters import KeySpec

__all__ = [
    "MAX_CAPACITY",
    "Accumulator",
    "Field",
    "KeySpec",
    "Layout",
    "PublicKeys",
    "SecretKeys",
    "ZeroStock",
    "choose_layout",
    "contributors_in",
    "encrypt",
    "open_masked",
    "round_up_cohort",
    "unmask",
]
