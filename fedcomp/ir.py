"""What a compiler pass of your own works with. docs/extending.md shows how."""

from fedcomp.compiler.bound import Bound
from fedcomp.compiler.encrypt import Encrypt
from fedcomp.compiler.lower import lower
from fedcomp.compiler.place import Place
from fedcomp.compiler.simplify import simplify
from fedcomp.compiler.verify import Verify
from fedcomp.core.types import EncryptedType
from fedcomp.language.computation import ConcreteComputation
from fedcomp.language.nodes import (
    Block,
    Call,
    Intrinsic,
    Lambda,
    Literal,
    LocalComputation,
    Node,
    Reference,
    Selection,
    Struct,
    call_intrinsic,
)
from fedcomp.language.rewriting import walk

__all__ = [
    "Block",
    "Bound",
    "Call",
    "ConcreteComputation",
    "Encrypt",
    "EncryptedType",
    "Intrinsic",
    "Lambda",
    "Literal",
    "LocalComputation",
    "Node",
    "Place",
    "Reference",
    "Selection",
    "Struct",
    "Verify",
    "call_intrinsic",
    "lower",
    "simplify",
    "walk",
]
