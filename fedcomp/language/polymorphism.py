"""Computations with no declared types, traced anew for each argument type."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from fedcomp.core.caching import BoundedCache
from fedcomp.core.errors import TypeMismatchError, located
from fedcomp.core.types import StructType, Type, containers_of
from fedcomp.core.values import infer_type, unnest
from fedcomp.language.computation import ConcreteComputation
from fedcomp.language.nodes import Reference
from fedcomp.language.signatures import Signature


class PolymorphicComputation:
    autograph_info__ = None  # As on Computation.

    def __init__(
        self,
        function: Callable[..., Any],
        signature: Signature,
        build: Callable[[Reference | None], ConcreteComputation],
        nesting: Callable[[], int],
    ) -> None:
        self.__name__ = signature.name
        self._function = function
        self._signature = signature
        self._build = build
        self._nesting = nesting
        self._traced: BoundedCache[object, ConcreteComputation] = BoundedCache(32)

    def specialise(self, argument: Type | None) -> ConcreteComputation:
        """Returns the computation for one argument, which may be a struct of all of them."""
        signature = self._signature
        if isinstance(argument, StructType) and signature.is_variadic and not signature.names:
            return self._for_types(argument.children())
        return self._for_types([] if argument is None else [argument])

    def _for_types(self, types: Sequence[Type]) -> ConcreteComputation:
        parameter = self._signature.parameter(types)
        key = (parameter, containers_of(parameter.type if parameter else None), self._nesting())
        computation = self._traced.get(key) or self._build(parameter)
        if not computation.node.free:
            self._traced.put(key, computation)
        return computation

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with located():
            computation, args = self.resolve(args, kwargs)
            return computation(*args)

    def resolve(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[ConcreteComputation, tuple[Any, ...]]:
        """Returns the computation for a call's arguments, and those arguments by position."""
        if kwargs:
            args = self._by_position(args, kwargs)
        return self._for_types([unnest(arg, _type_of)[0] for arg in args]), args

    def _by_position(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        try:
            bound = inspect.signature(self._function).bind(*args, **kwargs)
        except TypeError as error:
            raise TypeMismatchError(f"{self.__name__}: {error}.") from None
        if bound.kwargs:
            raise TypeMismatchError(
                f"{self.__name__} cannot take {', '.join(bound.kwargs)} by keyword alone. "
                "Pass every parameter before it too."
            )
        return bound.args

    def __repr__(self) -> str:
        return f"<polymorphic computation {self.__name__}>"


def _type_of(value: Any) -> Type:
    spec = getattr(value, "type_signature", None)
    return spec if isinstance(spec, Type) else infer_type(value)
