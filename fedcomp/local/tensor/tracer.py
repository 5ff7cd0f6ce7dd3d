"""Records NumPy code as a tensor program."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fedcomp.core.bounds import Bounds
from fedcomp.core.errors import InvalidValueError, TracingError
from fedcomp.core.types import TensorType, Type
from fedcomp.core.values import infer_type, to_tensor, unnest
from fedcomp.local.tensor.builder import Builder
from fedcomp.local.tensor.program import TensorProgram


class Tracer(np.lib.mixins.NDArrayOperatorsMixin):
    def __init__(self, builder: Builder, id: int) -> None:
        self.builder, self.id, self.type = builder, id, builder.type_of(id)
        self.dtype, self.shape = self.type.dtype, self.type.shape

    def astype(self, dtype: Any) -> Tracer:
        return Tracer(self.builder, self.builder.add("cast", [self.id], dtype=dtype))

    def __array_ufunc__(self, ufunc: Any, method: Any, *inputs: Any, **kwargs: Any) -> Any:
        if method != "__call__" or kwargs:
            raise TracingError(f"np.{ufunc.__name__} cannot be traced in this form.")
        kinds = [type(x) if type(x) in (int, float) else x.dtype for x in inputs]
        dtypes = ufunc.resolve_dtypes((*kinds, None))
        ids = [
            x.astype(dtype).id
            if isinstance(x, Tracer)
            else self.builder.add("constant", value=np.asarray(x, dtype))
            for x, dtype in zip(inputs, dtypes, strict=False)
        ]
        name = ufunc.__name__
        if name.startswith("greater"):
            name, ids = name.replace("greater", "less"), ids[::-1]
        return Tracer(self.builder, self.builder.add(name, ids))


def _lift(builder: Builder, value: Any, spec: Any) -> int:
    if isinstance(value, Tracer):
        return value.id
    return builder.add("constant", value=to_tensor(value, spec))


def trace(
    function: Callable[[list[Tracer]], Any], input_types: Sequence[TensorType], name: str
) -> tuple[TensorProgram, Type]:
    builder = Builder()
    result = function([Tracer(builder, builder.input(spec)) for spec in input_types])
    if result is None:
        raise InvalidValueError(f"{name} returned None. Is a return missing?")
    spec, leaves = unnest(result, infer_type)
    return builder.finish(name, [_lift(builder, x, infer_type(x)) for x in leaves]), spec


def call_program(program: TensorProgram, operands: Sequence[Any]) -> list[Tracer]:
    builder = next(x.builder for x in operands if isinstance(x, Tracer))
    ids = [_lift(builder, x, spec) for x, spec in zip(operands, program.input_types, strict=True)]
    return [Tracer(builder, id) for id in builder.inline(program, ids)]


def apply_bounds(tracer: Tracer, bounds: Bounds) -> Tracer:
    return Tracer(tracer.builder, tracer.builder.add("bounded", [tracer.id], bounds=bounds))
