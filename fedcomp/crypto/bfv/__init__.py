"""Exact encrypted sums of tensors under public-key BFV. docs/schemes.md gives the method."""

from fedcomp.crypto.bfv.accumulator import Accumulator
from fedcomp.crypto.bfv.encryption import encrypt
from fedcomp.crypto.bfv.keys import PublicKeys, SecretKeys
from fedcomp.crypto.bfv.layout import Layout, choose_layout
from fedcomp.crypto.bfv.opening import open_masked, unmask, without_servers_mask
from fedcomp.crypto.bfv.parameters import KeySpec
from fedcomp.crypto.bfv.reserve import Reserve
from fedcomp.crypto.bfv.workers import Workers
from fedcomp.crypto.bfv.zeros import ZeroStock
from fedcomp.crypto.encoding import MAX_CAPACITY, round_up_cohort

__all__ = [
    "MAX_CAPACITY",
    "Accumulator",
    "KeySpec",
    "Layout",
    "PublicKeys",
    "Reserve",
    "SecretKeys",
    "Workers",
    "ZeroStock",
    "choose_layout",
    "encrypt",
    "open_masked",
    "round_up_cohort",
    "unmask",
    "without_servers_mask",
]
