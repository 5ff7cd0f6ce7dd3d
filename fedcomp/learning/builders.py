"""The functions that check a user's options, and build a Process from them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import fedcomp as fc
from fedcomp.learning.algorithm import Algorithm
from fedcomp.learning.arrays import check_flag, check_whole, listed
from fedcomp.learning.averaging import Averaging, ByAggregator
from fedcomp.learning.budget import Budget
from fedcomp.learning.control_variates import (
    MEAN_CONTROL,
    SITE_CONTROL,
    Scaffold,
    check_takes_correction,
)
from fedcomp.learning.example_privacy import ExamplePrivacy, PrivateTraining
from fedcomp.learning.groups import WEIGHTS, Role
from fedcomp.learning.layout import Layout, assign_bounds, assign_roles
from fedcomp.learning.local_training import LocalTraining
from fedcomp.learning.noisy_mean import NoisyMean
from fedcomp.learning.optimizers import SGD, Optimizer, check_optimizer
from fedcomp.learning.privacy import DifferentialPrivacy
from fedcomp.learning.process import Process
from fedcomp.learning.recipe import MAX_EXAMPLES, Recipe
from fedcomp.learning.scores import Metrics, metric_bounds
from fedcomp.learning.trainers import Trainer
from fedcomp.learning.weighted_mean import WeightedMean
from fedcomp.learning.weights import flatten_weights

# A tensor that barely changes has steps as fine as 2**-83, and examples / step must fit its dtype.
_MOST_EXAMPLES_IN_FLOAT32 = 2**40


def federated_averaging(
    train: Callable[..., Any],
    initial_weights: Mapping[Any, Any] | None = None,
    *,
    metrics: Metrics | None = None,
    data_type: Any = None,
    optimizer: Optimizer | None = None,
    aggregator: Any = None,
    bounds: fc.Bounds | Mapping[str, fc.Bounds] | None = None,
    max_examples: int = MAX_EXAMPLES,
    buffers: Iterable[str] = (),
    local: Iterable[str] = (),
    frozen: Iterable[str] = (),
    clients_per_round: int | None = None,
    seed: int = 0,
    privacy: DifferentialPrivacy | ExamplePrivacy | None = None,
    hide_model: bool = False,
) -> Process:
    """Builds a process whose rounds run in the current context, encrypted if that encrypts.

    Args:
        train: `train(weights, data)` or `train(weights, data, config)` returns
            `(weights, num_examples)`, and then a dict of metrics if `metrics` names any. Or a
            `keras_trainer` or a `torch_trainer`.
        initial_weights: Arrays by name, which may be nested. A trainer has its own.
        metrics: The names of the metrics, or a dict from names to None, Bounds or Summed.
        data_type: The type of one client's data. Needed for SiteData, and otherwise inferred.
        optimizer: Steps the model by the mean update. By default it adds the mean as it is.
        aggregator: A factory from `fc.aggregators`, to use in place of the weighted mean.
        bounds: The range and step of a client's update, for all weights or by name pattern. By
            default each round chooses them from the updates.
        max_examples: The most examples that a client may report.
        buffers: Patterns of weights to average exactly, and not to step. Integers and batch
            normalisation's statistics are buffers already.
        local: Patterns of weights that each site trains for itself, and never sends.
        frozen: Patterns of weights that never change.
        clients_per_round: How many clients to draw for each round. By default, all take part.
        seed: Fixes those draws.
        privacy: Differential privacy, for each client's whole data or for each example.
        hide_model: Keeps the model at the sites. Needs `Encryption(hide_sums=True)`.
    """
    if not isinstance(privacy, DifferentialPrivacy | ExamplePrivacy | None):
        raise fc.TypeMismatchError("`privacy` is a DifferentialPrivacy or an ExamplePrivacy.")
    training = LocalTraining(train)
    if isinstance(privacy, ExamplePrivacy):
        # The noise is in what each site sends, so that may be summed in any way.
        training, privacy = PrivateTraining(train, privacy), None
        assert isinstance(train, Trainer)
        frozen = [*listed("frozen", frozen), *train.buffers()]
    if privacy and bounds is not None:
        raise fc.InvalidValueError("With `privacy`, clip_norm bounds an update. Drop `bounds`.")
    if aggregator is not None and (privacy or hide_model or bounds is not None):
        raise fc.InvalidValueError(
            "An `aggregator` decides by itself what is summed and opened, so it cannot be combined "
            "with `bounds`, `privacy` or `hide_model`."
        )
    if privacy and privacy.noise_by == "server" and hide_model:
        raise fc.InvalidValueError(
            "With noise_by='server', the server must see the sum, which hide_model keeps from it. "
            "Leave out one of them."
        )
    patterns = {"buffers": buffers, "local": local, "frozen": frozen}
    layout = layout_of(
        train, initial_weights, patterns, max_examples, bounds, is_noised=bool(privacy)
    )
    algorithm = Algorithm(layout, _checked(optimizer))
    recipe = _recipe(train, algorithm, metrics, max_examples, hide_model)
    averaging: Averaging
    if aggregator is not None:
        if "aggregator" in recipe.metrics:
            raise fc.InvalidValueError("A round reports 'aggregator' itself. Rename that metric.")
        averaging = ByAggregator.of(algorithm, aggregator)
    elif privacy:
        averaging = NoisyMean(algorithm, privacy)
    else:
        # A second try would spend the sites' budget again, so that must never be needed.
        finds_ranges = not isinstance(training, PrivateTraining)
        averaging = WeightedMean(algorithm, recipe.max_examples, recipe.hidden, finds_ranges)
    return Process(
        recipe,
        training,
        averaging,
        budget=Budget(privacy) if privacy else None,
        data_type=data_type,
        clients_per_round=clients_per_round,
        seed=seed,
    )


def scaffold(
    train: Callable[..., Any],
    initial_weights: Mapping[Any, Any] | None = None,
    *,
    metrics: Metrics | None = None,
    data_type: Any = None,
    optimizer: Optimizer | None = None,
    max_examples: int = MAX_EXAMPLES,
    buffers: Iterable[str] = (),
    local: Iterable[str] = (),
    frozen: Iterable[str] = (),
    clients_per_round: int | None = None,
    seed: int = 0,
    hide_model: bool = False,
) -> Process:
    """SCAFFOLD (Karimireddy et al., 2020), which corrects each site's drift to its own data.

    `train(weights, data, config, correction)` adds `correction` to the gradient of each step of
    plain SGD. It returns `(weights, num_examples, total_step_size)`, and then any metrics.
    `total_step_size` is the sum of its steps' learning rates. A `keras_trainer` or a
    `torch_trainer` does all that. The options are those of `federated_averaging`.
    """
    patterns = {"buffers": buffers, "local": local, "frozen": frozen}
    algorithm = Scaffold(
        layout_of(train, initial_weights, patterns, max_examples), _checked(optimizer)
    )
    recipe = _recipe(train, algorithm, metrics, max_examples, hide_model)
    check_takes_correction(train)
    return Process(
        recipe,
        LocalTraining(train),
        WeightedMean(algorithm, recipe.max_examples, recipe.hidden),
        data_type=data_type,
        clients_per_round=clients_per_round,
        seed=seed,
    )


def layout_of(
    train: Callable[..., Any],
    weights: Mapping[Any, Any] | None,
    patterns: Mapping[str, Iterable[str]],
    max_examples: int,
    bounds: fc.Bounds | Mapping[str, fc.Bounds] | None = None,
    *,
    is_noised: bool = False,
) -> Layout:
    if not callable(train):
        raise fc.TypeMismatchError(f"`train` is a function, not a {type(train).__name__}.")
    check_whole("max_examples", max_examples, 1)
    names = {option: listed(option, given) for option, given in patterns.items()}
    if isinstance(train, Trainer):
        weights = train.initial_weights() if weights is None else weights
        names["buffers"] += train.buffers()
        names["frozen"] += train.frozen()
    initial, structure = flatten_weights(weights, "`initial_weights`")
    roles = assign_roles(initial, **names)
    return Layout(
        initial=initial,
        structure=structure,
        roles=roles,
        bounds=assign_bounds([name for name in roles if roles[name] is Role.STEPPED], bounds),
        in_float64=is_noised or max_examples > _MOST_EXAMPLES_IN_FLOAT32,
    )


def _checked(optimizer: Optimizer | None) -> Optimizer:
    optimizer = SGD() if optimizer is None else optimizer
    check_optimizer(optimizer, {WEIGHTS, MEAN_CONTROL, SITE_CONTROL})
    return optimizer


def _recipe(
    train: Callable[..., Any],
    algorithm: Algorithm,
    metrics: Metrics | None,
    max_examples: int,
    hide_model: bool,
) -> Recipe:
    check_flag("hide_model", hide_model)
    return Recipe(
        algorithm=algorithm,
        metrics=metric_bounds(metrics, train),
        hidden=bool(hide_model),
        max_examples=int(max_examples),
    )
