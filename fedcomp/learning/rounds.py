"""The federated computations of a process. Each takes the clients' data first."""

# mypy: disable-error-code="untyped-decorator"

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

import fedcomp as fc
from fedcomp.learning.arrays import Arrays, type_of, weight_key
from fedcomp.learning.holding import Holding
from fedcomp.learning.recipe import Recipe, Role
from fedcomp.learning.scores import checked_count, metrics_type, weighted_scores

# A client's count of examples times a counter must stay exact in float64.
_MAX_COUNTER = 2**32


def training_round(
    recipe: Recipe, train: Callable[..., Any], data_type: fc.Type, holding: Holding
) -> Any:
    weights_type = type_of(recipe.initial)
    returned: dict[str, Any] = {"weights": weights_type, "num_examples": np.int64}
    if recipe.metrics:
        returned["metrics"] = metrics_type(recipe.metrics)
    # The user's function goes in unwrapped, so that its own name is what a site's policy lists.
    local_train = fc.python_computation(train, weights_type, data_type, result=returned)
    noise_type = {n: (np.float64, recipe.initial[n].shape) for n in recipe.names(Role.STEPPED)}
    private_type = {"noise": noise_type, "asked": np.int64} if recipe.privacy else {}

    @fc.federated_computation(
        fc.FederatedType(data_type, fc.CLIENTS),
        fc.FederatedType(type_of(recipe.at_server), fc.SERVER),
        holding.type,
        fc.FederatedType(np.float64, fc.SERVER),
        fc.FederatedType(private_type, fc.SERVER),
    )
    def federated_averaging(data: Any, model: Any, held: Any, round: Any, private: Any) -> Any:
        site = holding.fetch(held)
        before = _weights_at_clients(recipe, model, site)
        trained = fc.federated_map(local_train, (before, data))
        after = fc.bounded(trained["weights"], _valid_weights(recipe))
        count = _count(recipe, trained["num_examples"], site)
        parts, clipped = _contribution(recipe, before, after, count)
        scores = weighted_scores(recipe.metrics and trained["metrics"], count, recipe.metrics)
        one = fc.federated_value(np.int64(1), fc.CLIENTS)
        sums = fc.federated_sum(
            {"parts": parts, "totals": {**scores, "clipped": clipped, "clients": one}}
        )
        totals = sums["totals"]
        divisor, noise = totals["num_examples"], private
        if recipe.privacy:
            # Not by those who answered: a site's data can make it drop out, and the spread of the
            # noise would then show that in the model. This way a dropout is an update of zero.
            divisor, noise = private["asked"], private["noise"]
        kept = {weight_key(name): after[name] for name in recipe.names(Role.LOCAL)}
        if recipe.hidden:
            # The sums are only sent back, so under hide_sums the server never opens them.
            sent = fc.federated_broadcast((sums["parts"], divisor, round, noise))
            stepped = fc.federated_map(_step(recipe), (site["variables"], *sent))
            kept, model = {**{key: stepped[key] for key in recipe.shared}, **kept}, ()
        else:
            model = fc.federated_map(_step(recipe), (model, sums["parts"], divisor, round, noise))
        return {
            "model": model,
            "totals": totals,
            "kept": holding.keep(held, fc.federated_zip(kept)) if kept else (),
        }

    return federated_averaging


def _weights_at_clients(recipe: Recipe, model: Any, site: Any) -> Any:
    weights = {}
    for name in recipe.initial:
        key = weight_key(name)
        is_own = key in recipe.at_sites
        weights[name] = site["variables"][key] if is_own else fc.federated_broadcast(model[key])
    return fc.federated_zip(weights)


def _valid_weights(recipe: Recipe) -> dict[str, fc.Bounds | None]:
    """Stops NaN and infinity at the client, in the clear as well, before they are sent or saved."""
    bounds: dict[str, fc.Bounds | None] = dict.fromkeys(recipe.initial)
    for name in recipe.names(Role.STEPPED, Role.AVERAGED, Role.LOCAL):
        dtype = recipe.initial[name].dtype
        if dtype.kind == "f":
            bounds[name] = _finite(dtype)
        elif recipe.roles[name] is Role.AVERAGED:
            bounds[name] = fc.Bounds(-_MAX_COUNTER, _MAX_COUNTER)
    return bounds


def _finite(dtype: np.dtype[Any]) -> fc.Bounds:
    return fc.Bounds(float(np.finfo(dtype).min), float(np.finfo(dtype).max))


def _count(recipe: Recipe, num_examples: Any, site: Any) -> Any:
    count = checked_count(num_examples, recipe.max_examples)
    if not recipe.hidden:
        return count

    @fc.numpy_computation
    def if_up_to_date(count: Any, site: Any) -> Any:
        return count + site["rounds_missed"]

    # A site whose model is out of date must stop before it uploads. The check adds zero to the
    # count, because the compiler drops a value that nothing uses.
    checked = fc.bounded(fc.federated_zip({"rounds_missed": site["age"]}), fc.Bounds(0, 0))
    return fc.federated_map(if_up_to_date, (count, checked))


def _contribution(recipe: Recipe, before: Any, after: Any, count: Any) -> tuple[Any, Any]:
    """Returns what a client adds to each weight's sum, and how much it clipped."""
    stepped = recipe.names(Role.STEPPED)

    @fc.numpy_computation
    def subtract(after: Any, before: Any) -> Any:
        return {n: after[n].astype(np.float64) - before[n].astype(np.float64) for n in stepped}

    update = fc.federated_map(subtract, (after, before))
    if mechanism := recipe.mechanism:

        @fc.numpy_computation
        def clip_by_norm(update: Any) -> Any:
            clipped, was_clipped = mechanism.clip(update)
            return clipped, was_clipped.astype(np.int64)

        parts, clipped = fc.federated_map(clip_by_norm, update)
        return fc.bounded(parts, mechanism.bounds), fc.bounded(clipped, fc.Bounds(0, 1))

    @fc.numpy_computation
    def weigh(update: Any, limited: Any, after: Any, count: Any) -> Any:
        weight = count.astype(np.float64)
        parts = {name: limited[name] * weight for name in stepped}
        # Buffers go as values, unrounded. A rounded difference could take a variance below zero.
        parts |= {n: after[n].astype(np.float64) * weight for n in recipe.names(Role.AVERAGED)}
        return parts, sum((update[n] != limited[n]).astype(np.int64).sum() for n in stepped)

    # Rounding comes after weighing, so that dividing by the examples shrinks its error.
    limits = {name: fc.Bounds(b.low, b.high, clip=b.clip) for name, b in recipe.bounds.items()}
    parts, clipped = fc.federated_map(weigh, (update, fc.bounded(update, limits), after, count))
    rounding: dict[str, fc.Bounds | None] = dict.fromkeys(recipe.names(Role.AVERAGED))
    rounding |= {name: recipe.weighted_bounds(name) for name in stepped}
    return fc.bounded(parts, rounding), fc.bounded(clipped, fc.Bounds(0, clip_limit(recipe)))


def clip_limit(recipe: Recipe) -> int:
    """The most that a client can report as clipped: its whole update, or each element of it."""
    sizes = (recipe.initial[name].size for name in recipe.names(Role.STEPPED))
    return 1 if recipe.privacy else max(1, sum(sizes))


def _step(recipe: Recipe) -> Any:
    @fc.numpy_computation
    def optimizer_step(variables: Any, sums: Any, divisor: Any, round: Any, noise: Any) -> Any:
        new, divisor = {}, divisor.astype(np.float64)
        for name in recipe.names(Role.AVERAGED):
            mean = sums[name] / divisor
            is_float = recipe.initial[name].dtype.kind == "f"
            new[weight_key(name)] = mean if is_float else np.rint(mean)
        for name in recipe.names(Role.STEPPED):
            total = sums[name] + noise[name] if recipe.privacy else sums[name]
            slots = {s: variables[f"{s}/{name}"].astype(np.float64) for s in recipe.optimizer.slots}
            change, slots = recipe.optimizer.step(total / divisor, slots, round)
            new[weight_key(name)] = variables[weight_key(name)].astype(np.float64) + change
            new |= {f"{slot}/{name}": value for slot, value in slots.items()}
        cast = {key: new[key].astype(first.dtype) for key, first in recipe.shared.items()}
        return {
            key: fc.bounded(value, _finite(value.dtype)) if value.dtype.kind == "f" else value
            for key, value in cast.items()
        }

    return optimizer_step


def roll_call(holding: Holding) -> Any:
    """Counts the sites that have a hidden model's latest round, and those that answer.

    It also sends a sum back in the way that a round does, to show whether the context hides it.
    """

    @fc.numpy_computation
    def count(site: Any) -> Any:
        return {"current": (site["age"] == 0).astype(np.int64), "present": np.int64(1)}

    @fc.federated_computation(fc.FederatedType((), fc.CLIENTS), holding.type)
    def roll_call(data: Any, held: Any) -> Any:
        site = holding.fetch(held)
        # The probe is a sum of the sites' own values, since no policy hides a constant's.
        probe = fc.federated_broadcast(fc.federated_sum(site["age"]))
        return fc.federated_sum(fc.federated_map(count, site)), probe

    return roll_call


def catch_up(shared: Arrays, holding: Holding) -> Any:
    """Gives every site the hidden model, as a hidden mean over the sites that have it."""

    @fc.numpy_computation
    def offer(site: Any) -> Any:
        is_current = site["age"] == 0
        own = site["variables"]
        values = {key: np.where(is_current, own[key], 0).astype(np.float64) for key in shared}
        return values, is_current.astype(np.int64)

    @fc.numpy_computation
    def adopt(own: Any, sums: Any, holders: Any) -> Any:
        holders = fc.bounded(holders, fc.Bounds(1, 2**31)).astype(np.float64)
        return {
            key: (sums[key] / holders).astype(first.dtype) if key in shared else own[key]
            for key, first in holding.initial.items()
        }

    @fc.federated_computation(fc.FederatedType((), fc.CLIENTS), holding.type)
    def catch_up(data: Any, held: Any) -> Any:
        site = holding.fetch(held)
        sums = fc.federated_broadcast(fc.federated_sum(fc.federated_map(offer, site)))
        return holding.keep(held, fc.federated_map(adopt, (site["variables"], *sums)))

    return catch_up


def local_evaluation(
    evaluate: Callable[..., Any], weights: Arrays, data_type: fc.Type, metrics: Mapping[str, Any]
) -> Any:
    if not metrics:
        raise fc.InvalidValueError(
            'Name the scores that `evaluate` returns, as in metrics=["loss", "accuracy"].'
        )
    returned = {"metrics": metrics_type(metrics), "num_examples": np.int64}
    return fc.python_computation(evaluate, type_of(weights), data_type, result=returned)


def evaluation_round(
    recipe: Recipe,
    evaluate: Callable[..., Any],
    metrics: Mapping[str, fc.Bounds],
    data_type: fc.Type,
    holding: Holding,
) -> Any:
    score = local_evaluation(evaluate, recipe.initial, data_type, metrics)

    @fc.federated_computation(
        fc.FederatedType(data_type, fc.CLIENTS),
        fc.FederatedType(type_of(recipe.at_server), fc.SERVER),
        holding.type,
    )
    def evaluation(data: Any, model: Any, held: Any) -> Any:
        site = holding.fetch(held)
        own = fc.federated_map(score, (_weights_at_clients(recipe, model, site), data))
        count = _count(recipe, own["num_examples"], site)
        return fc.federated_sum(weighted_scores(own["metrics"], count, metrics))

    return evaluation
