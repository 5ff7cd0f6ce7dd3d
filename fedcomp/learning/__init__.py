"""Federated learning on encrypted sums. docs/learning-reference.md documents each name."""

from fedcomp.learning.checkpoints import load_checkpoint, save_checkpoint
from fedcomp.learning.evaluation import Evaluation, cross_site_evaluate
from fedcomp.learning.history import plot_metrics, read_metrics
from fedcomp.learning.keras_models import keras_trainer
from fedcomp.learning.loop import fit
from fedcomp.learning.models import Model, ModelKind, ModelLocator, NPModelLocator, save_model
from fedcomp.learning.optimizers import SGD, Adam
from fedcomp.learning.privacy import DifferentialPrivacy
from fedcomp.learning.process import Process, federated_averaging
from fedcomp.learning.site_store import load_site_weights
from fedcomp.learning.state import State

__all__ = [
    "SGD",
    "Adam",
    "DifferentialPrivacy",
    "Evaluation",
    "Model",
    "ModelKind",
    "ModelLocator",
    "NPModelLocator",
    "Process",
    "State",
    "cross_site_evaluate",
    "federated_averaging",
    "fit",
    "keras_trainer",
    "load_checkpoint",
    "load_site_weights",
    "plot_metrics",
    "read_metrics",
    "save_checkpoint",
    "save_model",
]
