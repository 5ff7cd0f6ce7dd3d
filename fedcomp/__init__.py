"""Typed federated computations, with homomorphic encryption inserted by a compiler."""

import importlib as _importlib
import typing as _typing

__version__ = "0.2.0"

if _typing.TYPE_CHECKING:
    from fedcomp.api import *  # noqa: F403
else:
    _SUBPACKAGES = (
        "aggregators",
        "analytics",
        "circuits",
        "ir",
        "learning",
        "protocols",
        "templates",
    )

    # Loaded on first use, so that a worker process or a Bazel target can import one package alone.
    def __getattr__(name):
        if name in _SUBPACKAGES:
            return _importlib.import_module(f"fedcomp.{name}")
        if name == "__all__" or not name.startswith("_"):
            with _importlib.import_module("fedcomp.core.collector").collector_paused():
                api = _importlib.import_module("fedcomp.api")
            globals().update({public: getattr(api, public) for public in ["__all__", *api.__all__]})
            if name in globals():
                return globals()[name]
        raise AttributeError(f"module 'fedcomp' has no attribute {name!r}")

    def __dir__():
        return [*__getattr__("__all__"), "__version__"]
