"""What every kind of local program offers."""

from __future__ import annotations

import abc
from collections.abc import Iterator, Sequence
from typing import ClassVar

from fedcomp.core.errors import CompileError
from fedcomp.core.structural import Structural
from fedcomp.core.types import Type
from fedcomp.core.values import Leaf


class Program(Structural, abc.ABC):
    """A function from flat leaves to flat leaves (see `core.values`) that runs at one party.

    Subclasses are `@attrs.frozen(eq=False, slots=False)` and check themselves when built, because
    they are also built from untrusted bytes. `name` is for people, and is marked `eq=False`.
    """

    name: str
    input_types: tuple[Type, ...]
    output_types: tuple[Type, ...]

    # Part of an intrinsic rather than a user's map: deterministic, and never moved by `maps="all"`.
    is_builtin: ClassVar[bool] = False

    def _declare(self, name: str, inputs: Sequence[Type], outputs: Sequence[Type]) -> None:
        """Sets the three attributes above, in a frozen subclass that derives them."""
        vars(self).update(name=name, input_types=tuple(inputs), output_types=tuple(outputs))

    @abc.abstractmethod
    def run(self, inputs: Sequence[Leaf]) -> list[Leaf]:
        """Returns leaves of exactly `output_types`. Never changes its inputs."""

    def parts(self) -> tuple[Program, ...]:
        """The programs that this one calls, for a site that must approve each."""
        return ()

    def walk(self) -> Iterator[Program]:
        """Yields this program and every one within it."""
        yield self
        for part in dict.fromkeys(self.parts()):
            yield from part.walk()

    def to_tensor_program(self) -> Program:
        """Returns an equivalent `TensorProgram`, or raises CompileError naming the obstacle."""
        raise CompileError(
            f"The compiler cannot see inside {self.name}. Write it as a numpy_computation."
        )
