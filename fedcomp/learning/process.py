"""Federated averaging, as a process that takes one state to the next."""

from __future__ import annotations

import functools
import secrets
import time
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import attrs

import fedcomp as fc
from fedcomp.learning import rounds
from fedcomp.learning.arrays import Arrays, check_flag, check_whole, listed, to_arrays, weights_in
from fedcomp.learning.clients import Clients, greeting, warn_of_dropouts
from fedcomp.learning.holding import Holding, InState, Nothing, OnDisk, as_arrays
from fedcomp.learning.keras_models import KerasTrainer
from fedcomp.learning.optimizers import SGD, Optimizer
from fedcomp.learning.privacy import DifferentialPrivacy, check_budget
from fedcomp.learning.recipe import MAX_EXAMPLES, Recipe, Role, assign_bounds, assign_roles
from fedcomp.learning.scores import Metrics, mean_scores, metric_bounds
from fedcomp.learning.state import State

_CACHED_COMPUTATIONS = 16


def federated_averaging(
    train: Callable[..., Any],
    initial_weights: Mapping[str, Any] | None = None,
    *,
    metrics: Metrics | None = None,
    data_type: Any = None,
    optimizer: Optimizer | None = None,
    bounds: fc.Bounds | Mapping[str, fc.Bounds] | None = None,
    max_examples: int = MAX_EXAMPLES,
    buffers: Iterable[str] = (),
    local: Iterable[str] = (),
    frozen: Iterable[str] = (),
    clients_per_round: int | None = None,
    seed: int = 0,
    privacy: DifferentialPrivacy | None = None,
    hide_model: bool = False,
) -> Process:
    """Builds a process whose rounds run in the current context, encrypted if that encrypts.

    Args:
        train: `train(weights, data)` returns `(weights, num_examples)`, and then a dict of
            metrics if `metrics` names any. Or a `keras_trainer`.
        initial_weights: Arrays by name. A `keras_trainer` has its own.
        metrics: The names of the metrics, or their Bounds by name.
        data_type: The type of one client's data. Needed for SiteData, and otherwise inferred.
        optimizer: Steps the model by the mean update. By default it adds the mean as it is.
        bounds: The range and step of a client's update, for all weights or by name pattern.
        max_examples: The most examples that a client may report.
        buffers: Patterns of weights to average exactly, and not to step. Integers and batch
            normalisation's statistics are buffers already.
        local: Patterns of weights that each site trains for itself, and never sends.
        frozen: Patterns of weights that never change.
        clients_per_round: How many clients to draw for each round. By default, all take part.
        seed: Fixes those draws.
        privacy: Central differential privacy for each client's whole data.
        hide_model: Keeps the model at the sites. Needs `Encryption(hide_sums=True)`.
    """
    if not callable(train):
        raise fc.TypeMismatchError(f"`train` is a function, not a {type(train).__name__}.")
    if isinstance(train, KerasTrainer):
        initial_weights = train.initial_weights() if initial_weights is None else initial_weights
        buffers = [*listed("buffers", buffers), *train.buffers()]
        frozen = [*listed("frozen", frozen), *train.frozen()]
    if not isinstance(optimizer, Optimizer | None):
        raise fc.TypeMismatchError("`optimizer` is fedcomp.learning.SGD(...) or Adam(...).")
    if not isinstance(privacy, DifferentialPrivacy | None):
        raise fc.TypeMismatchError("`privacy` is a fedcomp.learning.DifferentialPrivacy.")
    if privacy and bounds is not None:
        raise fc.InvalidValueError("With `privacy`, clip_norm bounds an update. Drop `bounds`.")
    check_whole("max_examples", max_examples, 1)
    check_whole("seed", seed, 0)
    check_flag("hide_model", hide_model)
    if clients_per_round is not None:
        check_whole("clients_per_round", clients_per_round, 1)
    initial = to_arrays(initial_weights, "`initial_weights`")
    roles = assign_roles(initial, buffers=buffers, local=local, frozen=frozen)
    recipe = Recipe(
        initial=initial,
        roles=roles,
        bounds=assign_bounds([name for name in roles if roles[name] is Role.STEPPED], bounds),
        metrics=metric_bounds(metrics, train),
        optimizer=optimizer or SGD(),
        privacy=privacy,
        hidden=bool(hide_model),
        max_examples=int(max_examples),
    )
    return Process(train, recipe, data_type, clients_per_round, seed)


class Process:
    """Made by `federated_averaging`. It holds nothing that changes from round to round."""

    def __init__(
        self,
        train: Callable[..., Any],
        recipe: Recipe,
        data_type: Any,
        clients_per_round: int | None,
        seed: int,
    ) -> None:
        self._data_type = None if data_type is None else fc.to_type(data_type)
        self._recipe = recipe
        self._clients_per_round, self._seed = clients_per_round, seed
        # By whether the sites are deployed. A roll call reads no variables, only their age.
        self._holdings = {False: InState(recipe.at_sites), True: OnDisk(recipe.at_sites)}
        self._ages = {False: InState({}), True: OnDisk({})}
        self._nothing = Nothing({})
        cached = functools.lru_cache(_CACHED_COMPUTATIONS)
        self._training = cached(functools.partial(rounds.training_round, recipe, train))
        self._roll_call = cached(rounds.roll_call)
        self._catch_up = cached(functools.partial(rounds.catch_up, recipe.shared))
        self._evaluation = cached(
            lambda evaluate, metrics, *rest: rounds.evaluation_round(
                recipe, evaluate, dict(metrics), *rest
            )
        )

    def initialize(self) -> State:
        recipe = self._recipe
        return State(
            run=secrets.token_hex(16), settings=recipe.settings, variables=dict(recipe.at_server)
        )

    def next(self, state: State, client_data: Any) -> tuple[State, dict[str, Any]]:
        """Runs one round. If it raises, `state` is still good for another try."""
        started, recipe = time.perf_counter(), self._recipe
        recipe.check_state(state)
        clients, round = Clients.of(client_data, self._data_type), state.round + 1
        chosen = clients.sample(self._clients_per_round, self._seed, round)
        private: dict[str, Any] = {}
        budget: dict[str, Any] = {}
        if (privacy := recipe.privacy) and (mechanism := recipe.mechanism):
            noisy = state.noisy_rounds + 1
            check_budget(privacy, noisy)
            shapes = {name: recipe.initial[name].shape for name in recipe.names(Role.STEPPED)}
            noise = {name: mechanism.noise(shape) for name, shape in shapes.items()}
            private = {"noise": noise, "asked": len(chosen or clients.names)}
            budget = {"epsilon": privacy.epsilon(noisy), "delta": float(privacy.delta)}
            budget["noisy_rounds"] = noisy
            state = attrs.evolve(state, noisy_rounds=noisy)
        holding = self._holding(clients)
        state = self._with_sites_up_to_date(state, clients)
        held = holding.argument(state, clients, chosen)
        computation = self._training(clients.type, holding)
        try:
            outcome = clients.call(computation, chosen, state.variables, held, round, private)
        except (fc.BoundsError, fc.CompileError, fc.TypeMismatchError) as error:
            if hint := self._hint(error):
                error.add_note(hint)
            raise
        totals = outcome.result["totals"]
        count = int(totals["clients"])
        metrics = {
            "round": round,
            **mean_scores(totals),
            "clients": count,
            "dropouts": list(outcome.dropouts),
            "clipped_fraction": int(totals["clipped"]) / (count * rounds.clip_limit(recipe)),
            **budget,
            "upload_bytes": outcome.upload_bytes,
            "seconds": time.perf_counter() - started,
        }
        variables = {**state.variables, **as_arrays(outcome.result["model"])}
        state = attrs.evolve(state, round=round, variables=variables, metrics=metrics)
        state = holding.after(state, clients, chosen, held, outcome.result["kept"])
        warn_of_dropouts(f"Round {round}", outcome.dropouts)
        return state, dict(metrics)

    def evaluate(
        self,
        state: State,
        evaluate: Callable[..., Any],
        client_data: Any,
        *,
        metrics: Metrics | None = None,
        data_type: Any = None,
    ) -> dict[str, Any]:
        """Returns the mean scores of the model as each site has it, hidden and local layers too.

        `evaluate(weights, data)` returns `(metrics, num_examples)`.
        """
        self._recipe.check_state(state)
        clients = Clients.of(client_data, self._data_type if data_type is None else data_type)
        holding = self._holding(clients)
        bounds = tuple(metric_bounds(metrics, evaluate).items())
        computation = self._evaluation(evaluate, bounds, clients.type, holding)
        state = self._with_sites_up_to_date(state, clients)
        held = holding.argument(state, clients, None)
        outcome = clients.call(computation, None, state.variables, held)
        warn_of_dropouts("The evaluation", outcome.dropouts)
        return mean_scores(outcome.result)

    def client_weights(self, state: State, client: int | str) -> Arrays:
        """In a simulation: the whole model as a client has it, by its name or its place."""
        self._recipe.check_state(state)
        name = client if isinstance(client, str) else f"client{client}"
        if state.round and self._recipe.at_sites and name not in state.sites:
            raise fc.InvalidValueError(
                f"The state has no weights of {name!r}. It has those of the simulated clients that "
                f"have trained: {', '.join(state.sites) or 'none'}."
            )
        own = state.sites[name].variables if name in state.sites else self._recipe.at_sites
        if self._recipe.hidden and state.sites:  # This client may have missed the last round.
            latest = max(state.sites.values(), key=lambda site: site.round).variables
            own = {**own, **{key: latest[key] for key in self._recipe.shared}}
        weights = weights_in({**state.variables, **own})
        return {key: weights[key] for key in self._recipe.initial}

    def computations(self, *, deployed: bool = False) -> dict[str, Any]:
        """What `next` may call, by name: to explain, or for a site to approve."""
        recipe = self._recipe
        holding = self._holdings[deployed] if recipe.at_sites else self._nothing
        data_type = self._data_type or fc.to_type(())
        found = {"round": self._training(data_type, holding)}
        if deployed and (recipe.at_sites or recipe.privacy or self._clients_per_round):
            found["greeting"] = greeting()
        if recipe.hidden:
            found["roll_call"] = self._roll_call(self._ages[deployed])
            found["catch_up"] = self._catch_up(holding)
        return found

    def explain(
        self, policy: fc.Encryption | None = None, *, num_clients: int | None = None
    ) -> Any:
        """`fedcomp.explain` of one round."""
        policy = policy or fc.Encryption(hide_sums=self._recipe.hidden)
        return fc.explain(self.computations()["round"], policy, num_clients=num_clients)

    def _holding(self, clients: Clients) -> Holding:
        return self._holdings[clients.is_deployed] if self._recipe.at_sites else self._nothing

    def _with_sites_up_to_date(self, state: State, clients: Clients) -> State:
        """Checks that the context hides sums, and passes a hidden model to sites that lack it."""
        if not self._recipe.hidden:
            return state
        ages, holding = self._ages[clients.is_deployed], self._holding(clients)
        with fc.record() as transcript:
            held = ages.argument(state, clients, None)
            counts, _ = clients.call(self._roll_call(ages), None, held, reads_data=False).result
        # The first exchange carries the run's name. All that follows it is the probe's sum.
        sent_back = [m for m in transcript if m.sender == "server" and m.receiver != "keyholder"]
        sent_back = [message for message in sent_back if message.round > 1]
        if not sent_back or not all(message.encrypted for message in sent_back):
            raise fc.PrivacyError(
                "hide_model is set, but this context would show the server the sums. Run under "
                "fhe_pipeline(Encryption(hide_sums=True))."
            )
        if not counts["current"]:
            raise fc.CohortError(
                f"None of the {counts['present']} sites that answered has the hidden model of "
                f"round {state.round}. Bring back one that took part in that round."
            )
        if counts["current"] == counts["present"]:
            return state
        held = holding.argument(state, clients, None, same_round=True)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", fc.CostWarning)  # The copy has to be exact.
            kept = clients.call(self._catch_up(holding), None, held, reads_data=False).result
        return holding.after(state, clients, None, held, kept)

    def _hint(self, error: fc.FedcompError) -> str | None:
        if isinstance(error, fc.CompileError) and not self._recipe.hidden:
            return "Under a policy with hide_sums, build the process with hide_model=True."
        if isinstance(error, fc.BoundsError) and "num_examples" in error.message:
            return (
                "A client must report from 1 to max_examples examples. Leave out a client that "
                "has none, or raise max_examples."
            )
        if isinstance(error, fc.BoundsError) and any(
            f"field {name} is outside" in error.message for name in self._recipe.metrics
        ):
            return (
                "A metric gets its own range from a dict, as in metrics={'loss': Bounds(0, 1e12)}."
            )
        if error.message.startswith("The result of"):
            return (
                "`train` returns (weights, num_examples), and then a dict of metrics if "
                "federated_averaging is given their names, as in metrics=['loss']."
            )
        return None
