"""Indexing, look-ups and searches."""

from __future__ import annotations

from typing import Any

import numpy as np

from fedcomp.core.errors import InvalidValueError, TracingError, TypeMismatchError
from fedcomp.local.tensor.numpy_rules.arguments import to_axis, to_int, to_ints
from fedcomp.local.tensor.numpy_rules.elementwise import where
from fedcomp.local.tensor.numpy_rules.promotion import cast, promote
from fedcomp.local.tensor.numpy_rules.shapes import (
    WHOLE,
    concatenate,
    moveaxis,
    new_axes,
    ravel,
    size,
)
from fedcomp.local.tensor.ops import checked_indices
from fedcomp.local.tensor.tracer import (
    Tracer,
    as_constant,
    emit,
    implements,
    is_traced,
    lift,
    sizes_of,
    static_size,
)


@implements(Tracer.__getitem__, scalars=False)
def getitem(x: Tracer, key: Any) -> Tracer:
    given = [_to_item(item) for item in (key if isinstance(key, tuple) else (key,))]
    items = _one_item_an_axis(x, given)
    if any(map(_is_array, items)):
        result = _advanced_index(x, items)
    else:
        result = emit("index", x, key=[item for item in items if item is not ...])
    if result.shape == () and not any(item is ... for item in given):
        return Tracer(result.builder, result.id, is_scalar=True)
    return result


def _is_array(item: Any) -> bool:
    return isinstance(item, (Tracer, np.ndarray))


def _is_mask(item: Any) -> bool:
    return isinstance(item, np.ndarray) and item.dtype.kind == "b"


def _to_item(item: Any) -> Any:
    if item is None or item is ...:
        return item
    if isinstance(item, slice):
        parts = (item.start, item.stop, item.step)
        return tuple(None if part is None else to_int(part) for part in parts)
    if is_traced(item):
        item = lift(item)
        if item.dtype.kind == "b":
            raise TracingError(
                "Selecting by a traced mask cannot be traced, since the size of the result "
                "depends on the data. Use np.where(mask, x, 0), or x.sum(where=mask)."
            )
    else:
        item = as_constant(item)
        item = item if item.size or _is_mask(item) else item.astype(np.int64)
    if item.dtype.kind not in "iu" and not (_is_mask(item) and item.ndim):
        raise TypeMismatchError("An index is an integer, a slice, None, ... or an array of these.")
    return int(item) if isinstance(item, np.ndarray) and item.ndim == 0 else item


def _one_item_an_axis(x: Tracer, given: list[Any]) -> list[Any]:
    """Spells out masks and `...`. The latter also stays, as it parts the arrays around it."""
    used = sum(i.ndim if _is_mask(i) else i is not None and i is not ... for i in given)
    ellipses = sum(item is ... for item in given)
    if used > x.ndim or ellipses > 1:
        raise TypeMismatchError(f"There are too many indices for {x.type}.")
    items: list[Any] = []
    for item in given if ellipses else [*given, ...]:
        if item is ...:
            items += [..., *[WHOLE] * (x.ndim - used)]
        elif _is_mask(item):
            axis = sum(each is not None and each is not ... for each in items)
            if item.shape != tuple(static_size(x, axis + i) for i in range(item.ndim)):
                raise TypeMismatchError(f"A mask of shape {item.shape} does not match {x.type}.")
            items += item.nonzero()
        else:
            items.append(item)
    return items


def _advanced_index(x: Tracer, items: list[Any]) -> Tracer:
    # Beside an array an int counts as one too, when NumPy decides where the new axes go.
    places = [i for i, item in enumerate(items) if _is_array(item) or isinstance(item, int)]
    adjacent = places[-1] - places[0] < len(places)
    items = [item for item in items if item is not ...]
    key = [WHOLE if _is_array(item) else item for item in items]
    x = x if all(item == WHOLE for item in key) else emit("index", x, key=key)
    kept = [item for item in items if not isinstance(item, int)]
    arrays = {axis: item for axis, item in enumerate(kept) if _is_array(item)}
    axis, indices = next(iter(arrays.items()))
    if len(arrays) > 1:
        indices, stride = 0, 1
        for each in reversed(arrays):
            # The look-up wraps and checks each index before it is merged with the others.
            length = static_size(x, each)
            indices = indices + _look_up(np.arange(length) * stride, arrays[each], 0)
            stride *= length
        x = moveaxis(x, list(arrays), range(axis, axis + len(arrays)))
        before, after = sizes_of(x)[:axis], sizes_of(x)[axis + len(arrays) :]
        x = x.reshape([-1 if n is None else n for n in (*before, stride, *after)])
    result = lift(_look_up(x, indices, axis))
    rank = np.ndim(indices)
    return result if adjacent else moveaxis(result, range(axis, axis + rank), range(rank))


def _look_up(table: Any, indices: Any, axis: int) -> Any:
    if not is_traced(indices) and table.shape[axis] is not None:
        indices = checked_indices(np.asarray(indices), table.shape[axis])
        if not is_traced(table):
            return table.take(indices, axis)
    return emit("take", table, indices, axis=axis)


@implements(np.take)
def take(a: Any, indices: Any, axis: Any = None, *, mode: str = "raise") -> Any:
    a = ravel(a) if axis is None else lift(a)
    axis = to_axis(axis or 0, a.ndim)
    indices = lift(indices) if is_traced(indices) else as_constant(indices)
    if indices.dtype.kind not in "biu" and (is_traced(indices) or indices.size):
        raise TypeMismatchError(f"Indices must be integers, not {indices.dtype}.")
    if mode not in ("raise", "clip", "wrap"):
        raise InvalidValueError("The mode of a look-up is 'raise', 'clip' or 'wrap'.")
    if mode != "raise" or indices.dtype.kind not in "iu":
        indices = indices.astype(np.int64)
    if mode == "clip":
        indices = np.clip(indices, 0, size(a, axis) - 1)
    elif mode == "wrap":
        indices = indices % size(a, axis)
    return _look_up(a, indices, axis)


@implements(np.choose)
def choose(a: Any, choices: Any, *, mode: str = "raise") -> Any:
    table = lift(choices)
    if table.ndim != 1:
        raise TracingError("np.choose can be traced with scalar choices. Use np.select.")
    if mode == "raise":  # Unlike np.take, np.choose does not count from the end.
        a = cast(a, np.int64) if lift(a).dtype.kind in "bi" else lift(a)
        a = where(a < 0, size(table), a) if a.dtype.kind == "i" else a
    return take(table, a, mode=mode)


@implements(np.repeat)
def repeat(a: Tracer, repeats: Any, axis: Any = None) -> Any:
    a = ravel(a) if axis is None else a
    axis = to_axis(axis or 0, a.ndim)
    return take(a, np.repeat(np.arange(static_size(a, axis)), to_ints(repeats)), axis)


def _count_edges(edges: Any, values: Any, *, equal_too: bool) -> Any:
    """How many edges sort before each value. NaN sorts last."""
    edges, values = lift(edges).copy(), lift(values).copy()
    if edges.ndim != 1:
        raise TypeMismatchError(f"Edges must have one axis, unlike {edges.type}.")
    dtype = promote(edges, values)
    edges, values = cast(edges, dtype), new_axes(cast(values, dtype), [values.ndim])
    before = edges <= values if equal_too else edges < values
    if dtype.kind == "f":
        missing = emit("isnan", values)
        before = before | (missing if equal_too else missing & ~emit("isnan", edges))
    return before.sum(-1)


def _check_increasing(edges: Any) -> None:
    if not is_traced(edges) and np.ndim(edges) == 1:
        edges = as_constant(edges)
        if np.any(edges[1:] < edges[:-1]):
            raise InvalidValueError("The edges are not in order. Sort them.")


@implements(np.searchsorted)
def searchsorted(a: Any, v: Any, side: str = "left") -> Any:
    if side not in ("left", "right"):
        raise InvalidValueError("The side of np.searchsorted is 'left' or 'right'.")
    _check_increasing(a)
    return _count_edges(a, v, equal_too=side == "right")


@implements(np.digitize)
def digitize(x: Any, bins: Any, right: bool = False) -> Any:
    count = _count_edges(bins, x, equal_too=not right)
    bins = lift(bins) if is_traced(bins) else as_constant(bins)
    if bins.shape in ((0,), (1,)):
        return count
    if is_traced(bins):
        return where(bins[-1] < bins[0], size(bins) - count, count)
    falling = bins[-1] < bins[0]
    _check_increasing(bins[::-1] if falling else bins)
    return bins.size - count if falling else count


@implements(np.histogram)
def histogram(a: Any, bins: Any = 10, range: Any = None, *, weights: Any = None) -> Any:
    a = ravel(a)
    if not is_traced(bins) and np.ndim(bins) == 0:
        if range is None or is_traced(range) or isinstance(bins, str):
            raise TracingError("np.histogram needs its edges, or a constant `range`, to be traced.")
        bins = np.histogram_bin_edges(np.zeros(0, a.dtype), bins, range)
    _check_increasing(bins)
    edges = lift(bins).copy()
    if edges.ndim != 1:
        raise TypeMismatchError(f"Edges must have one axis, unlike {edges.type}.")
    column = new_axes(a, [1])
    # The last bin alone includes its upper edge.
    below = concatenate([column < edges[1:-1], column <= edges[-1:]], 1)
    inside = (edges[:-1] <= column) & below
    if weights is None:
        return inside.sum(0), edges
    weights = new_axes(ravel(weights), [1])
    return where(inside, weights, 0).sum(0, weights.dtype), edges


@implements(np.isin, scalars=False)
def isin(element: Any, test_elements: Any, *, invert: bool = False) -> Any:
    element = lift(element)
    found = (new_axes(element, [element.ndim]) == ravel(test_elements)).any(-1)
    return cast(~found if invert else found, bool)
