"""What can be told about a flow's values without running it."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable, Sequence
from typing import TypeAlias

import numpy as np

from fedcomp.compiler.fusion import UNNAMED
from fedcomp.core.bounds import Bounds
from fedcomp.core.caching import BoundedCache
from fedcomp.core.errors import CompileError
from fedcomp.core.ranges import Range, broadcasts_to
from fedcomp.core.types import TensorType, tensor_types
from fedcomp.language.flow import MAP, MOVES, SELECT, Flow, Step, Var, live_steps, path_label
from fedcomp.local.builtins import BoundsCheck, Divide, LimitCheck, Weigh, tensor_program_of
from fedcomp.local.program import Program
from fedcomp.local.tensor import Builder, output_ranges
from fedcomp.local.tensorflow.program import GraphProgram

_Ranges: TypeAlias = tuple[Range | None, ...]

_KERNEL_ULPS = 16
_KEPT_ANSWERS = 64
# Bound and Encrypt both ask about each program.
_ANSWERS: weakref.WeakKeyDictionary[Program, BoundedCache[object, list[Range | None]]] = (
    weakref.WeakKeyDictionary()
)


def ranges_of(flow: Flow, wanted: Iterable[Var]) -> dict[Var, Range | None]:
    """Carries intervals from bounds, constants and dtypes. None means a dtype that is not real."""
    wanted, known = list(wanted), dict[Var, Range | None]()
    finite: set[Var] = set()

    def range_of(var: Var) -> Range | None:
        spec = var.member
        if not isinstance(spec, TensorType) or spec.dtype.kind not in "biuf":
            return None
        if var.constant is not None:
            builder = Builder()
            constant = builder.add("constant", [], value=var.constant)
            return output_ranges(builder.finish("constant", [constant]), [])[0]
        return known.get(var) or Range.of_dtype(spec.dtype)

    for step in live_steps(flow.steps, wanted):
        if (step.op in MOVES and step.inputs[0] in finite) or (
            step.op == MAP and isinstance(step.program, BoundsCheck)
        ):
            finite.add(step.outputs[0])
        if step.op in MOVES:
            known[step.outputs[0]] = range_of(step.inputs[0])
        elif step.op == MAP:
            checked = tuple(var in finite for var in step.inputs)
            ranges = _analyse(step.program, tuple(map(range_of, step.inputs)), checked)
            known.update(zip(step.outputs, ranges, strict=True))
    return {var: range_of(var) for var in wanted}


def _analyse(program: Program, inputs: _Ranges, finite: tuple[bool, ...]) -> Sequence[Range | None]:
    """A model's many tensors share one analysis where their shapes do not matter."""
    if isinstance(program, (BoundsCheck, Weigh)) and _is_alike_throughout(program, inputs):
        if isinstance(program, BoundsCheck):
            return [_checked(program.bounds, inputs[0], finite[0])]
        *values, (weight, is_finite) = zip(inputs, finite, strict=True)
        pairs = [_weighed(value, weight, (flag, is_finite)) for value, flag in values]
        return [*(product for product, _ in pairs), pairs[0][1]]
    answers = _ANSWERS.setdefault(program, BoundedCache(_KEPT_ANSWERS))
    return answers.get_or_make((inputs, finite), lambda: _output_ranges(program, inputs, finite))


def _is_alike_throughout(program: BoundsCheck | Weigh, inputs: _Ranges) -> bool:
    types = tensor_types(program.input_types, program.name)
    return (
        (program.bounds.is_uniform if isinstance(program, BoundsCheck) else bool(program.values))
        and all(given and given.is_uniform for given in inputs)
        and not any(0 in (spec.shape or ()) for spec in types)
    )


@functools.lru_cache(maxsize=_KEPT_ANSWERS)
def _checked(bounds: Bounds, given: Range, finite: bool) -> Range | None:
    return _output_ranges(BoundsCheck(TensorType(given.dtype), bounds, ""), (given,), (finite,))[0]


@functools.lru_cache(maxsize=_KEPT_ANSWERS)
def _weighed(value: Range, weight: Range, finite: tuple[bool, bool]) -> list[Range | None]:
    program = Weigh((TensorType(value.dtype),), TensorType(weight.dtype))
    return _output_ranges(program, (value, weight), finite)


def _output_ranges(
    program: Program, inputs: tuple[Range | None, ...], finite: tuple[bool, ...]
) -> list[Range | None]:
    try:
        lowered = tensor_program_of(program)
    except CompileError:
        return [None] * len(program.output_types)  # It may give any value of its dtype.
    fitted = [
        own and _fitted(own, spec) for own, spec in zip(inputs, lowered.input_types, strict=True)
    ]
    ranges = output_ranges(lowered, fitted, finite=finite)
    return [own and _padded(own) for own in ranges] if isinstance(program, GraphProgram) else ranges


def _fitted(known: Range, spec: TensorType) -> Range:
    """A parameter of unknown size takes one range for all of its elements."""
    parts = (known.low, known.high, known.step)
    if known.is_uniform or all(broadcasts_to(part.shape, spec.shape or ()) for part in parts):
        return known
    whole = Range.of_dtype(known.dtype)
    if not all(part.size for part in parts):
        return whole
    step = known.step.flat[0] if np.ptp(known.step) == 0 else whole.step
    return Range(known.low.min(), known.high.max(), step)


def _padded(known: Range) -> Range:
    """TensorFlow's kernels differ from NumPy's in the last digits, and flush subnormals to zero."""
    if known.dtype.kind != "f":
        return known
    info = np.finfo(known.dtype)
    low, high = known.low.astype(np.float64), known.high.astype(np.float64)
    slack = _KERNEL_ULPS * float(info.eps) * np.maximum(np.abs(low), np.abs(high))
    slack = np.where(known.step > slack, 0, slack + float(info.smallest_normal))
    with np.errstate(over="ignore"):
        least, most = (
            np.clip(end, info.min, info.max).astype(known.dtype)
            for end in (low - slack, high + slack)
        )
        return Range(least, most, known.step)


def labels_of(flow: Flow) -> dict[Var, str]:
    """Names each value as the user would."""
    labels = dict(zip(flow.parameters, map(path_label, flow.parameter_paths), strict=True))
    packed: dict[Var, list[str]] = {}
    for step in flow.steps:
        inputs = [labels.get(var, "a constant") for var in step.inputs]
        if step.op == "encrypt":
            packed[step.outputs[0]] = inputs[: step.params["roles"].count("client")]
        elif step.op == "homomorphic_sum":
            packed[step.outputs[0]] = [_sum_of(label) for label in packed[step.inputs[0]]]
        elif step.op == "homomorphic_map":
            is_bare = step.program.name == UNNAMED
            fed = f"a function of {' and '.join(dict.fromkeys(packed[step.inputs[0]]))}"
            packed[step.outputs[0]] = (
                [fed] * len(step.program.output_types) if is_bare else _result_labels(step)
            )
        elif step.op == "decrypt":
            labels.update(zip(step.outputs, packed[step.inputs[0]], strict=False))
        else:
            labels.update(zip(step.outputs, _output_labels(step, inputs), strict=False))
    return labels


def _sum_of(label: str) -> str:
    return "a sum of sums" if label.count("the sum of") > 1 else f"the sum of {label}"


def _output_labels(step: Step, inputs: list[str]) -> list[str]:
    if step.op == "federated_sum":
        return [_sum_of(label) for label in inputs]
    if step.op == "cohort_size":
        return ["the number of clients"]
    if step.op in MOVES:
        return inputs
    if step.op == SELECT:
        return ["the rows that it selects"]
    if step.op != MAP:
        return [f"the result of {step.params['intrinsic']}"] * len(step.outputs)
    if isinstance(step.program, (BoundsCheck, LimitCheck)):
        return inputs
    if isinstance(step.program, Weigh):
        return [*(f"{label} times {inputs[-1]}" for label in inputs[:-1]), inputs[-1]]
    if isinstance(step.program, Divide):
        return ["a mean"]
    return _result_labels(step)


def _result_labels(step: Step) -> list[str]:
    name, count = step.program.name, len(step.program.output_types)
    if count == 1:
        return [f"the result of {name}"]
    return [f"result {index} of {name}" for index in range(count)]
