"""Each intrinsic's type rule, meaning and public function. Importing this registers them all."""

from fedcomp.language.intrinsics import encrypted, folds, mapping, placement, sequences, sums

__all__ = ["encrypted", "folds", "mapping", "placement", "sequences", "sums"]
