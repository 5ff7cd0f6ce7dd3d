"""Learning algorithms composed of four blocks. docs/language.md documents each name."""

from fedcomp.learning.templates.blocks import (
    build_apply_optimizer_finalizer,
    build_broadcast_process,
    build_model_delta_client_work,
    reject_non_finite_update,
)
from fedcomp.learning.templates.composition import LearningAlgorithmState, compose_learning_process
from fedcomp.learning.templates.processes import (
    ClientResult,
    ClientWorkProcess,
    DistributionProcess,
    FinalizerProcess,
    LearningProcess,
    LearningProcessOutput,
    ModelWeights,
)

__all__ = [
    "ClientResult",
    "ClientWorkProcess",
    "DistributionProcess",
    "FinalizerProcess",
    "LearningAlgorithmState",
    "LearningProcess",
    "LearningProcessOutput",
    "ModelWeights",
    "build_apply_optimizer_finalizer",
    "build_broadcast_process",
    "build_model_delta_client_work",
    "compose_learning_process",
    "reject_non_finite_update",
]
