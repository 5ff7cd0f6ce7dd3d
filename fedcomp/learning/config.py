"""A round's settings, and whether a user's function takes them."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

import fedcomp as fc
from fedcomp.learning.trainers import Trainer


def plain_config(value: Any, what: str = "config") -> Any:
    """Python's own values, as JSON would give them back."""
    if isinstance(value, (np.ndarray, np.generic)):
        value = value.tolist()
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: plain_config(item, f"{what}[{key!r}]") for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [plain_config(item, what) for item in value]
    if not isinstance(value, int | float | str | None):
        raise fc.TypeMismatchError(
            f"{what} is sent to the sites, so it holds numbers, text, lists, and dicts with text "
            f"keys; this {type(value).__name__} is none of those."
        )
    return value


def takes_config(train: Callable[..., Any], config: Any) -> bool:
    """A third parameter with a default is left alone, unless it is called config and gets one."""
    if not isinstance(config, Mapping | None):
        raise fc.TypeMismatchError(f"`config` is a dict, not a {type(config).__name__}.")
    if isinstance(train, Trainer):
        return True
    third = next(iter(positional_parameters(train)[2:]), None)
    if third and third.default is third.empty:
        return True
    if config is not None and (third is None or third.name != "config"):
        raise fc.TypeMismatchError(
            "`config` is given, but `train` does not take it. Write train(weights, data, config)."
        )
    return config is not None


def positional_parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    parameters = inspect.signature(function).parameters.values()
    return [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
