"""The names on `fedcomp` itself. docs/api.md documents each."""

import typing as _typing

import fedcomp.ir as ir
import fedcomp.random as random
from fedcomp.compiler.explain import Explanation, explain
from fedcomp.compiler.pipeline import CompilerPipeline, fhe_pipeline
from fedcomp.compiler.policy import Encryption
from fedcomp.core.bounds import Bounds
from fedcomp.core.errors import (
    BoundsError,
    CohortError,
    CompileError,
    CostWarning,
    CryptoError,
    DeadlineError,
    DropoutError,
    DropoutWarning,
    ExecutionError,
    FedcompError,
    FormatError,
    InvalidValueError,
    MissingExtraError,
    MissingFileError,
    PlacementError,
    PrivacyError,
    ResultOverflowError,
    TracingError,
    TracingWarning,
    TypeMismatchError,
    UnknownFieldError,
)
from fedcomp.core.sources import DataSource
from fedcomp.core.types import (
    CLIENTS,
    SERVER,
    FederatedType,
    FunctionType,
    SequenceType,
    StructType,
    StructWithPythonType,
    TensorType,
    Type,
    to_type,
)
from fedcomp.deployment.context import remote_context
from fedcomp.executors.context import ExecutionContext, adding_noise, current_policy, local_context
from fedcomp.executors.dask.context import dask_context
from fedcomp.executors.dropouts import collect_dropouts
from fedcomp.executors.interface import Executor, ExecutorFactory
from fedcomp.executors.transcript import record
from fedcomp.language.computation import Computation
from fedcomp.language.context_stack import set_default_context
from fedcomp.language.decorators import (
    federated_computation,
    numpy_computation,
    python_computation,
    tf_computation,
)
from fedcomp.language.intrinsics.folds import (
    federated_aggregate,
    federated_max,
    federated_min,
    federated_select,
)
from fedcomp.language.intrinsics.mapping import bounded, federated_eval, federated_map
from fedcomp.language.intrinsics.modular import federated_secure_modular_sum
from fedcomp.language.intrinsics.placement import (
    federated_broadcast,
    federated_value,
    federated_zip,
)
from fedcomp.language.intrinsics.sequences import sequence_map, sequence_reduce, sequence_sum
from fedcomp.language.intrinsics.sums import (
    federated_mean,
    federated_secure_sum,
    federated_secure_sum_bitwidth,
    federated_sum,
)
from fedcomp.plans.payloads import SiteData
from fedcomp.wire.storage import load, save

__all__ = [
    "CLIENTS",
    "SERVER",
    "Bounds",
    "BoundsError",
    "CohortError",
    "CompileError",
    "CompilerPipeline",
    "Computation",
    "CostWarning",
    "CryptoError",
    "DeadlineError",
    "DropoutError",
    "DropoutWarning",
    "Encryption",
    "ExecutionContext",
    "ExecutionError",
    "Executor",
    "ExecutorFactory",
    "Explanation",
    "FedcompError",
    "FederatedType",
    "FormatError",
    "FunctionType",
    "InvalidValueError",
    "MissingExtraError",
    "MissingFileError",
    "PlacementError",
    "PrivacyError",
    "ResultOverflowError",
    "SequenceType",
    "SiteData",
    "StructType",
    "StructWithPythonType",
    "TensorType",
    "TracingError",
    "TracingWarning",
    "Type",
    "TypeMismatchError",
    "UnknownFieldError",
    "adding_noise",
    "bounded",
    "collect_dropouts",
    "current_policy",
    "dask_context",
    "explain",
    "federated_aggregate",
    "federated_broadcast",
    "federated_computation",
    "federated_eval",
    "federated_map",
    "federated_max",
    "federated_mean",
    "federated_min",
    "federated_secure_modular_sum",
    "federated_secure_sum",
    "federated_secure_sum_bitwidth",
    "federated_select",
    "federated_sum",
    "federated_value",
    "federated_zip",
    "fhe_pipeline",
    "ir",
    "load",
    "local_context",
    "numpy_computation",
    "open_source",
    "python_computation",
    "random",
    "record",
    "remote_context",
    "save",
    "sequence_map",
    "sequence_reduce",
    "sequence_sum",
    "set_default_context",
    "tf_computation",
    "to_type",
]


def open_source(data: _typing.Any, *, site: str = "site", min_rows: int = 1) -> DataSource:
    """Returns a file or DataFrame as a site's data set, for `local_context(sites=...)`."""
    from fedcomp import tables  # It loads Polars, which takes longer than all the rest.

    return tables.open_source(data, site=site, min_rows=min_rows)


set_default_context(local_context())
