"""A TensorFlow graph as plain data, which can be stored and passed on without TensorFlow."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import attrs

from fedcomp.core.errors import FormatError, PrivacyError, TypeMismatchError
from fedcomp.core.location import Location
from fedcomp.core.types import SequenceType, TensorType, Type
from fedcomp.core.values import Leaf
from fedcomp.local.program import Program
from fedcomp.local.tensorflow.allowlist import objections

if TYPE_CHECKING:
    from fedcomp.local.tensor import TensorProgram

_NODE_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,63}")


@attrs.frozen(eq=False, slots=False, repr=False)
class GraphProgram(Program):
    """`graph` is a serialised GraphDef, in which the names are those of one node a leaf.

    A sequence is a dataset of flat tuples. Building a program does not parse its graph.
    """

    name: str = attrs.field(eq=False)
    input_types: tuple[Type, ...]
    output_types: tuple[Type, ...]
    graph: bytes
    input_names: tuple[str, ...]
    output_names: tuple[str, ...]
    # Only the tracer sets these two. A format that stored the first would let a file vouch for
    # itself.
    traced_here: bool = attrs.field(default=False, eq=False, kw_only=True)
    locations: Mapping[str, Location] = attrs.field(factory=dict, eq=False, kw_only=True)

    def __attrs_post_init__(self) -> None:
        for field in ("input_types", "output_types", "input_names", "output_names"):
            object.__setattr__(self, field, tuple(getattr(self, field)))
        for spec in (*self.input_types, *self.output_types):
            if not isinstance(spec, (TensorType, SequenceType)):
                raise TypeMismatchError(
                    f"A graph takes and gives tensors and sequences, not {spec}."
                )
        names = (*self.input_names, *self.output_names)
        if not (
            isinstance(self.graph, bytes)
            and len(self.input_names) == len(self.input_types)
            and len(self.output_names) == len(self.output_types)
            and all(isinstance(name, str) and _NODE_NAME.fullmatch(name) for name in names)
            and len(set(names)) == len(names)
        ):
            raise FormatError(f"The graph of {self.name} needs one node for each input and output.")

    def run(self, inputs: Sequence[Leaf]) -> list[Leaf]:
        from fedcomp.local.tensorflow import running

        return running.run(self, inputs)

    def operations(self) -> frozenset[str]:
        """The operations in the graph and in its functions. Needs TensorFlow."""
        from fedcomp.local.tensorflow import graphs

        return frozenset(node.op for node in graphs.all_nodes(graphs.parse(self)))

    def to_tensor_program(self) -> TensorProgram:
        return self._lowered

    @functools.cached_property
    def _lowered(self) -> TensorProgram:
        from fedcomp.local.tensorflow import lowering

        return lowering.lower(self)

    @functools.cached_property
    def _objections(self) -> tuple[str, ...]:
        from fedcomp.local.tensorflow import graphs

        return tuple(sorted(set(objections(graphs.parse(self)))))

    def __repr__(self) -> str:
        return f"GraphProgram({self.name}, {len(self.graph)} bytes)"


def check_operations(program: Program) -> None:
    """Raises PrivacyError if a graph within `program` does anything but compute."""
    for part in program.walk():
        if isinstance(part, GraphProgram) and (found := part._objections):
            listed = ", ".join(found[:10]) + (" and more" if len(found) > 10 else "")
            raise PrivacyError(
                f"The TensorFlow graph of {part.name} uses {listed}.\n"
                "A graph from a file or another party may only compute: no files, network, "
                "printing, Python callbacks or lasting state. Pass data in as an argument."
            )
