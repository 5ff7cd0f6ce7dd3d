"""Variables that last for one call, and captured values frozen into the graph."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

from fedcomp.core.errors import TracingError
from fedcomp.local.tensorflow.allowlist import ANONYMOUS
from fedcomp.local.tensorflow.runtime import resource_variables, tf

_TABLE_KEYS = (tf.string, tf.int64, tf.int32)
_TABLE_VALUES = (tf.int64, tf.int32, tf.string, tf.float32, tf.float64, tf.bool)


def local_variables(graph: Any) -> Any:
    """Returns a scope in which `tf.Variable` makes a variable that is new on each call."""

    def create(create_as_usual: Callable[..., Any], **options: Any) -> Any:
        # One made lazily in a loop's body, as an optimiser's are, must outlast that body.
        # TensorFlow lifts it out of the graph, and it comes back as a captured variable.
        if tf.executing_eagerly() or tf.compat.v1.get_default_graph() is not graph:
            return create_as_usual(**options)
        initial = options["initial_value"]
        value = tf.convert_to_tensor(initial() if callable(initial) else initial, options["dtype"])
        shape = value.shape if options["shape"] is None else tf.TensorShape(options["shape"])
        # The handle is used bare: an Identity of it hangs TensorFlow's tracer in `Dataset.reduce`.
        handle, _ = _new_variable(value, shape)
        return resource_variables.BaseResourceVariable(
            handle=handle,
            shape=shape,
            dtype=value.dtype,
            handle_name=options["name"] or "Variable",
            unique_id=handle.name,
            in_graph_mode=False,
            **{
                key: options[key]
                for key in ("trainable", "constraint", "synchronization", "aggregation")
            },
        )

    return tf.variable_creator_scope(create)


def freeze_captures(graph: Any, name: str) -> dict[str, Any]:
    """Adds a copy of each captured value to `graph`, and returns them by placeholder."""
    for variable in graph.variables:
        if variable.name.startswith("StateVar") and not tf.is_symbolic_tensor(variable.handle):
            raise TracingError(
                f"{name} uses a tf.random.Generator from outside, which would give the same "
                "numbers on every call. Use the functions of tf.random, or make the generator "
                "inside with from_non_deterministic_state()."
            )
    copies = {}
    for outer, placeholder in list(graph.captures):
        if placeholder.op.type == "Placeholder":  # TensorFlow has copied the small tensors.
            copies[placeholder.op.name] = _copy(outer, placeholder, name)
    return copies


def _copy(outer: Any, placeholder: Any, name: str) -> Any:
    graph = placeholder.graph
    if tf.is_symbolic_tensor(outer):
        raise TracingError(f"{name} uses a tensor of another trace. Pass it as an argument.")
    if outer.dtype == tf.variant:
        raise TracingError(
            f"{name} uses a dataset that was made outside it. Pass the dataset as an argument, "
            "or make it inside."
        )
    if outer.dtype != tf.resource:
        with graph.as_default():
            return _constant(outer)
    contents = resource_variables.get_eager_safe_handle_data(outer)
    if contents and len(contents.shape_and_type) == 1:
        (held,) = contents.shape_and_type
        value = tf.raw_ops.ReadVariableOp(resource=outer, dtype=held.dtype)
        with graph.as_default():
            return _after(*_new_variable(_constant(value), tf.TensorShape(held.shape)))
    return _copy_table(outer, placeholder, name)


def _copy_table(outer: Any, placeholder: Any, name: str) -> Any:
    graph = placeholder.graph
    # A table's handle does not tell its dtypes, and its users may all be in nested functions.
    uses = {
        op.type: (op.get_attr("Tin"), op.get_attr("Tout"))
        for op in placeholder.consumers()
        if op.type in ("LookupTableImportV2", "LookupTableFindV2")
    }
    if "LookupTableImportV2" in uses:  # It was made in the trace, and the graph fills it.
        key_dtype, value_dtype = uses["LookupTableImportV2"]
        with graph.as_default():
            return tf.raw_ops.AnonymousHashTable(key_dtype=key_dtype, value_dtype=value_dtype)
    for key_dtype, value_dtype in uses.values() or itertools.product(_TABLE_KEYS, _TABLE_VALUES):
        try:
            # A look-up checks the dtypes, whereas an export with wrong ones aborts the process.
            tf.raw_ops.LookupTableFindV2(
                table_handle=outer,
                keys=tf.zeros([1], key_dtype),
                default_value=tf.zeros([], value_dtype),
            )
            keys, values = tf.raw_ops.LookupTableExportV2(
                table_handle=outer, Tkeys=key_dtype, Tvalues=value_dtype
            )
        except tf.errors.OpError:
            continue
        if keys.shape.rank != 1 or values.shape.rank != 1:
            break
        order = keys.numpy().argsort()  # A hash table's order differs between processes.
        keys, values = tf.gather(keys, order), tf.gather(values, order)
        with graph.as_default():
            table = tf.raw_ops.AnonymousHashTable(key_dtype=key_dtype, value_dtype=value_dtype)
            filled = tf.raw_ops.LookupTableImportV2(
                table_handle=table, keys=_constant(keys), values=_constant(values)
            )
            return _after(table, filled)
    raise TracingError(
        f"{name} uses an iterator or another resource that was made outside it. Only tensors, "
        "variables and static lookup tables can be captured."
    )


def _constant(eager: Any) -> Any:
    return tf.constant(eager.numpy(), eager.dtype)


def _new_variable(value: Any, shape: Any) -> tuple[Any, Any]:
    """Returns the handle, and the operation that gives it its first value."""
    handle = tf.raw_ops.VarHandleOp(dtype=value.dtype, shape=shape, shared_name=ANONYMOUS)
    return handle, tf.raw_ops.AssignVariableOp(resource=handle, value=value)


def _after(handle: Any, operation: Any) -> Any:
    with tf.control_dependencies([operation]):
        return tf.identity(handle)
