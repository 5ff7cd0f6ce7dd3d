"""A client's data, in any form that torch_trainer takes, as batches of tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import attrs
import numpy as np

import fedcomp as fc
from fedcomp.core.codecs import BFLOAT16

_TARGETS = ("y", "labels", "label")
_FORMS = (
    'A torch_trainer\'s examples are (x, y), or a dict with "x" and "y", or a dict of the model\'s '
    'keyword arguments and "labels". Its data is arrays in that form, a list of such batches, a '
    "Dataset or a DataLoader."
)


@attrs.frozen
class Batch:
    inputs: tuple[Any, ...]
    keywords: dict[str, Any]
    targets: Any

    @classmethod
    def of(cls, examples: Any, device: Any, float_dtype: Any) -> Batch:
        """Floats get the model's dtype. Labels and indices become int64, as PyTorch wants."""
        import torch

        def placed(value: Any, is_target: bool = False) -> Any:
            tensor = to_tensor(value)
            if tensor.is_floating_point():
                return tensor.to(device, float_dtype)
            is_index = is_target or tensor.dtype.is_signed
            return tensor.to(device, torch.int64 if is_index else tensor.dtype)

        if isinstance(examples, Mapping) and examples.keys() == {"x", "y"}:
            examples = examples["x"], examples["y"]
        if isinstance(examples, (tuple, list)) and len(examples) >= 2:
            *inputs, targets = examples
            return cls(tuple(_mapped(placed, inputs)), {}, placed(targets, True))
        names = [name for name in _TARGETS if isinstance(examples, Mapping) and name in examples]
        if len(names) != 1:
            raise fc.TypeMismatchError(_FORMS)
        keywords = {name: placed(value) for name, value in examples.items() if name != names[0]}
        return cls((), keywords, placed(examples[names[0]], True))

    @property
    def is_named(self) -> bool:
        return bool(self.keywords)

    @property
    def size(self) -> int:
        return len(self.targets)


def to_tensor(value: Any) -> Any:
    import torch

    if isinstance(value, torch.Tensor):
        return value
    array = np.asarray(value)
    if array.dtype.name == BFLOAT16:
        return torch.from_numpy(array.astype(np.float32)).bfloat16()
    return torch.from_numpy(np.require(array, requirements=["C", "W"]))


def batches(
    data: Any, batch_size: int, *, shuffle: bool = False, lone_last: bool = True
) -> Iterable[Any]:
    """Without `lone_last`, a last example joins the batch before it: BatchNorm needs two."""
    import torch
    from torch.utils.data import DataLoader, Dataset, IterableDataset

    def rows_of(count: int) -> list[list[int]]:
        order = torch.randperm(count).tolist() if shuffle else list(range(count))
        rows = [order[start : start + batch_size] for start in range(0, count, batch_size)]
        if not lone_last and len(rows) > 1 and len(rows[-1]) == 1:
            rows[-2:] = [rows[-2] + rows[-1]]
        return rows

    if isinstance(data, IterableDataset):
        data = DataLoader(data, batch_size)
    elif isinstance(data, Dataset):
        data = DataLoader(data, batch_sampler=rows_of(len(data)))
    if _is_batches(data) or isinstance(data, DataLoader):
        loader: Iterable[Any] = data
        return loader
    count, take = by_row(data)
    return map(take, rows_of(count))


def by_row(data: Any) -> tuple[int, Callable[[list[int]], Any]]:
    """Returns the number of rows, and a function that makes a batch of some of them."""
    from torch.utils.data import DataLoader, Dataset, IterableDataset

    loader = DataLoader(data) if isinstance(data, Dataset) else data
    makes_batches = isinstance(loader, DataLoader) and loader.batch_sampler is not None
    if makes_batches and not isinstance(dataset := loader.dataset, IterableDataset):
        return len(dataset), lambda rows: loader.collate_fn([dataset[row] for row in rows])
    if isinstance(loader, DataLoader) or _is_batches(data):
        raise fc.TypeMismatchError(
            "ExamplePrivacy draws each batch from all the rows, so it takes arrays or a Dataset "
            "with a length, and not a stream or a list of batches."
        )
    if not isinstance(data, (Mapping, tuple, list)):
        raise fc.TypeMismatchError(_FORMS)
    sizes = {len(part) for part in _parts(data)}
    if len(sizes) != 1:
        raise fc.InvalidValueError("A client's inputs and targets differ in their number of rows.")
    return sizes.pop(), functools.partial(_rows, data)


def _is_batches(data: Any) -> bool:
    return isinstance(data, list) and not any(hasattr(item, "shape") for item in data)


def _rows(data: Any, rows: list[int]) -> Any:
    return _mapped(lambda part: part[rows], data)


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _mapped(function, item) for key, item in value.items()}
    if isinstance(value, (tuple, list)):
        return [_mapped(function, item) for item in value]
    return function(value)


def _parts(value: Any) -> Iterator[Any]:
    if isinstance(value, (Mapping, tuple, list)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _parts(item)
    else:
        yield value
