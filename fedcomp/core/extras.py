"""Checks for optional dependencies, without importing them."""

import importlib.util

from fedcomp.core.errors import MissingExtraError


def require_extra(extra: str, module: str, purpose: str) -> None:
    """Raises MissingExtraError, with the command to run, unless top-level `module` is there."""
    if importlib.util.find_spec(module) is None:
        raise MissingExtraError(
            f"{purpose} needs fedcomp's '{extra}' extra, which is not installed.\n"
            f'In a clone of fedcomp, run: pip install ".[{extra}]"'
        )
