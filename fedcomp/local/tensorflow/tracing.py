"""Turns a Python function into a graph program."""

from __future__ import annotations

import contextlib
import functools
import os
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from fedcomp.core.errors import InvalidValueError, TracingError, TypeMismatchError, located
from fedcomp.core.location import Location
from fedcomp.core.types import SequenceType, TensorType, Type, leaf_types
from fedcomp.core.values import infer_type, to_tensor, unnest
from fedcomp.local.tensorflow import datasets, graphs, state
from fedcomp.local.tensorflow.program import GraphProgram
from fedcomp.local.tensorflow.runtime import StagingError, func_graph, tf

_TENSORFLOW = os.path.dirname(tf.__file__)
_LIBRARIES = tuple(
    folder + os.sep
    for folder in (
        _TENSORFLOW,
        os.path.join(os.path.dirname(_TENSORFLOW), "keras"),
        str(Path(__file__).parents[2]),
    )
)


def trace(
    function: Callable[[list[Any]], Any], input_types: Sequence[Type], name: str
) -> tuple[GraphProgram, Type]:
    inputs: list[Any] = []
    outputs: list[Any] = []
    result_types: list[Type] = []

    def body() -> None:
        with located():
            for spec in map(datasets.tensor_spec, input_types):
                inputs.append(tf.compat.v1.placeholder(spec.dtype, spec.shape))
            arguments = list(map(from_graph, inputs, input_types))
        with state.local_variables(graph), _users_errors():
            result = function(arguments)
        with located():
            result_type, leaves = unnest(result, functools.partial(_result_type, name))
            for leaf, spec in zip(leaves, leaf_types(result_type), strict=True):
                outputs.append(to_graph(leaf, spec, f"A result of {name}"))
            result_types.append(result_type)

    graph = func_graph.FuncGraph("computation")
    # A seed from `tf.random.set_seed` would be stored, and every site would draw alike.
    graph.seed = None
    func_graph.func_graph_from_py_func(None, body, (), {}, func_graph=graph)
    with tf.init_scope(), located():
        copies = state.freeze_captures(graph, name)
    with graph.as_default():
        # Assertions and assignments run even if no result reads them.
        effects = [tf.group(graph.control_outputs)] if graph.control_outputs else []
        with tf.control_dependencies(effects):
            results = [tf.raw_ops.Identity(input=output).op.name for output in outputs]

    definition = graph.as_graph_def()
    for node in definition.node:
        if (copy := copies.get(node.name)) is not None:
            node.op = "Identity"
            node.input.insert(0, copy.name)
            node.ClearField("attr")
            node.attr["T"].type = copy.dtype.as_datatype_enum
    parameters = [tensor.op.name for tensor in inputs]
    data, names = graphs.canonical(definition, parameters, results)
    lines = {
        new: _line_of(graph.get_operation_by_name(old).traceback) for old, new in names.items()
    }
    program = GraphProgram(
        name,
        tuple(input_types),
        tuple(leaf_types(result_types[0])),
        data,
        tuple(names[old] for old in parameters),
        tuple(names[old] for old in results),
        traced_here=True,
        locations={node: line for node, line in lines.items() if line},
    )
    return program, result_types[0]


def is_traced(value: Any) -> bool:
    return isinstance(value, (tf.Tensor, tf.Variable, tf.data.Dataset)) or (
        # Keras wraps its variables, and the gradient of `tf.gather` is sparse.
        hasattr(type(value), "__tf_tensor__") or isinstance(value, tf.IndexedSlices)
    )


def from_graph(tensor: Any, spec: Type) -> Any:
    """Returns what the user's code sees of a leaf."""
    return datasets.from_variant(tensor, spec) if isinstance(spec, SequenceType) else tensor


def to_graph(value: Any, spec: Type, what: str) -> Any:
    """Returns the tensor that stands for a traced value or a constant leaf."""
    if isinstance(spec, SequenceType):
        if is_traced(value):
            return datasets.to_variant(value, spec)
        return datasets.unpack(list(map(tf.constant, datasets.pack(value, spec, what))), spec)
    assert isinstance(spec, TensorType)
    if is_traced(value):
        return tf.identity(tf.convert_to_tensor(value))
    return tf.constant(to_tensor(value, spec, what), datasets.tensor_spec(spec).dtype)


def _result_type(name: str, value: Any) -> Type:
    if value is None:
        raise InvalidValueError(
            f"{name} returned None. Is a return statement missing, or a gradient unconnected?"
        )
    if isinstance(value, tf.data.Dataset):
        return datasets.sequence_type(value)
    if isinstance(value, (tf.RaggedTensor, tf.TensorArray)):
        raise TypeMismatchError(
            f"{name} returned a {type(value).__name__}. Return dense tensors, with to_tensor() "
            "or stack()."
        )
    if isinstance(value, tf.IndexedSlices):
        value = tf.convert_to_tensor(value)
    return datasets.tensor_type(value) if is_traced(value) else infer_type(value)


@contextlib.contextmanager
def _users_errors() -> Iterator[None]:
    try:
        yield
    except tf.errors.OperatorNotAllowedInGraphError as error:
        raise TracingError(
            "A tensor has no value while it is traced, so Python cannot branch on it or loop over "
            "it.\nUse tf.where or tf.cond, or put @tf.function under @tf_computation.",
            _line_of(traceback.extract_tb(error.__traceback__)),
        ) from None
    except StagingError as error:
        # AutoGraph puts this in the place of any exception whose class it cannot rebuild.
        raise error.__context__ or error from None


def _line_of(frames: Iterable[Any]) -> Location | None:
    for frame in reversed(list(frames)):
        path = frame.filename
        is_glue = os.path.basename(path).startswith(("contextlib.py", "__autograph_generated_file"))
        if not (is_glue or path.startswith(_LIBRARIES)):
            return Location.at(path, frame.lineno, frame.name)
    return None
