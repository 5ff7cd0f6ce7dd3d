"""Federated learning on encrypted sums. docs/learning-reference.md documents each name."""

from fedcomp.aggregators.recommended import (
    compression_aggregator,
    dp_aggregator,
    robust_aggregator,
    secure_aggregator,
)
from fedcomp.learning import templates
from fedcomp.learning.builders import federated_averaging, scaffold
from fedcomp.learning.callbacks import StopTraining, TensorBoard
from fedcomp.learning.checkpoints import load_checkpoint, save_checkpoint
from fedcomp.learning.evaluation import Evaluation, cross_site_evaluate
from fedcomp.learning.example_privacy import ExamplePrivacy
from fedcomp.learning.history import plot_metrics, read_metrics
from fedcomp.learning.keras_models import keras_trainer
from fedcomp.learning.loop import fit
from fedcomp.learning.models import Model, ModelKind, ModelLocator, NPModelLocator, save_model
from fedcomp.learning.optimizers import SGD, Adagrad, Adam, Optimizer, Yogi
from fedcomp.learning.partitions import partition
from fedcomp.learning.privacy import DifferentialPrivacy
from fedcomp.learning.process import Process
from fedcomp.learning.randomness import repeatable
from fedcomp.learning.scores import Summed, pooled_auc, score_histogram
from fedcomp.learning.site_budget import load_site_budget, set_site_budget
from fedcomp.learning.site_store import load_site_weights
from fedcomp.learning.state import State
from fedcomp.learning.torch_models import torch_trainer
from fedcomp.learning.weighted_mean import ClippingWarning

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "ClippingWarning",
    "DifferentialPrivacy",
    "Evaluation",
    "ExamplePrivacy",
    "Model",
    "ModelKind",
    "ModelLocator",
    "NPModelLocator",
    "Optimizer",
    "Process",
    "State",
    "StopTraining",
    "Summed",
    "TensorBoard",
    "Yogi",
    "compression_aggregator",
    "cross_site_evaluate",
    "dp_aggregator",
    "federated_averaging",
    "fit",
    "keras_trainer",
    "load_checkpoint",
    "load_site_budget",
    "load_site_weights",
    "partition",
    "plot_metrics",
    "pooled_auc",
    "read_metrics",
    "repeatable",
    "robust_aggregator",
    "save_checkpoint",
    "save_model",
    "scaffold",
    "score_histogram",
    "secure_aggregator",
    "set_site_budget",
    "templates",
    "torch_trainer",
]
