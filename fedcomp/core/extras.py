"""Checks for optional dependencies, without importing them."""

import importlib.metadata
import importlib.util
import re

from fedcomp.core.errors import MissingExtraError


def require_extra(extra: str, module: str, purpose: str) -> None:
    """Raises MissingExtraError, with the command to run, unless top-level `module` is there."""
    if importlib.util.find_spec(module) is None:
        raise MissingExtraError(
            f"{purpose} needs fedcomp's '{extra}' extra, which is not installed.\n"
            f"Run: {install_command(extra)}"
        )


def install_command(extra: str) -> str:
    """Names the extra's own packages, since no registry has fedcomp and a clone may be gone."""
    try:
        requirements = importlib.metadata.requires("fedcomp") or []
    except importlib.metadata.PackageNotFoundError:
        requirements = []
    packages = [
        f'"{requirement.partition(";")[0].strip()}"'
        for requirement in requirements
        if re.search(rf"""extra == ["']{extra}["']""", requirement)
        and not requirement.startswith("fedcomp")
    ]
    return "pip install " + (" ".join(packages) or f'".[{extra}]"')


def require_seal(
    what_needs: str = "Sums under BFV need",
    instead: str = 'Sum under masks instead, with Encryption(sums="masks") or --sums masks.',
) -> None:
    """It is a dependency only on the platforms for which it has a wheel."""
    if importlib.util.find_spec("seal") is None:
        raise MissingExtraError(
            f"{what_needs} seal-python, which is not installed. It has no wheel for Arm "
            f"Linux, Alpine or Intel Macs.\n{instead}"
        )
