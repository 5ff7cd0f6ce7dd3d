"""Training, as a process that takes one state to the next."""

from __future__ import annotations

import contextlib
import functools
import secrets
import time
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import attrs

import fedcomp as fc
from fedcomp.learning import hidden, rounds
from fedcomp.learning.arrays import check_whole, weights_in
from fedcomp.learning.averaging import Averaging
from fedcomp.learning.budget import Budget
from fedcomp.learning.clients import Clients, Outcome, greeting, warn_of_dropouts
from fedcomp.learning.config import plain_config
from fedcomp.learning.explanation import explain_round
from fedcomp.learning.groups import Variables
from fedcomp.learning.holding import Holding, InState, Nothing, OnDisk
from fedcomp.learning.local_training import LocalTraining
from fedcomp.learning.origin import Origin
from fedcomp.learning.recipe import Recipe
from fedcomp.learning.rounds import Round
from fedcomp.learning.scores import Metrics, mean_scores, metric_bounds
from fedcomp.learning.state import State
from fedcomp.learning.trainers import Trainer

_CACHED_COMPUTATIONS = 16


class Process:
    """Made by `federated_averaging` or `scaffold`. Only its privacy budget changes as it runs."""

    def __init__(
        self,
        recipe: Recipe,
        training: LocalTraining,
        averaging: Averaging,
        *,
        budget: Budget | None = None,
        data_type: Any,
        clients_per_round: int | None,
        seed: int,
    ) -> None:
        check_whole("seed", seed, 0)
        if clients_per_round is not None:
            check_whole("clients_per_round", clients_per_round, 1)
        self._data_type = None if data_type is None else fc.to_type(data_type)
        self._recipe, self._training, self._averaging = recipe, training, averaging
        self._budget, self._clients_per_round, self._seed = budget, clients_per_round, seed
        self._settings = recipe.settings | training.settings | averaging.settings
        # By whether the sites are deployed. A roll call reads no variables, only their age.
        self._holdings = {False: InState(recipe.at_sites), True: OnDisk(recipe.at_sites)}
        self._ages = {False: InState(Variables()), True: OnDisk(Variables())}
        self._nothing = Nothing(Variables())
        cached = functools.lru_cache(_CACHED_COMPUTATIONS)
        self._computation = cached(Round.computation)
        self._roll_call = cached(hidden.roll_call)
        self._catch_up = cached(functools.partial(hidden.catch_up, recipe.algorithm.shared))
        self._evaluation = cached(
            lambda evaluate, metrics, *rest: rounds.evaluation_round(
                recipe, evaluate, dict(metrics), *rest
            )
        )

    def initialize(self) -> State:
        return State(
            run=secrets.token_hex(16),
            settings=self._settings,
            variables=dict(self._recipe.at_server.initial),
            aggregator=self._averaging.arrays_of(self._averaging.first_state()),
        )

    def next(
        self, state: State, client_data: Any, *, config: Mapping[str, Any] | None = None
    ) -> tuple[State, dict[str, Any]]:
        """Runs one round. If it raises, `state` is still good for another try."""
        return self._next(state, self._clients(client_data), config)

    def _next(
        self, state: State, clients: Clients, config: Any, last_round: int | None = None
    ) -> tuple[State, dict[str, Any]]:
        started, recipe, number = time.perf_counter(), self._recipe, self._check(state).round + 1
        chosen = clients.sample(self._clients_per_round, self._seed, number)
        is_deployed = self._differs_when_deployed and clients.is_deployed
        round = self._round(clients.type, config, fc.current_policy(), deployed=is_deployed)
        averaging = round.averaging
        given = self._given(round, state, clients, chosen, config)
        training = round.training.argument(state, clients, chosen, last_round)
        state = self._with_sites_up_to_date(state, clients)

        def attempt(round: Round) -> tuple[Outcome, Any]:
            held = round.holding.argument(state, clients, chosen)
            model, own = (
                recipe.at_server.pack(state.variables),
                averaging.state_from(state.aggregator),
            )
            computation = self._computation(round)
            return clients.call(computation, chosen, model, held, given, own, training), held

        with averaging.in_force(), self._charging(state, averaging) as noisy_rounds:
            outcome, held = self._with_second_try(attempt, round, number)
        result = outcome.result
        metrics = {
            "round": number,
            **self._counted(round, outcome, given),
            **averaging.report({**result, "round": number}),
            **round.training.report(),
            **(self._budget.report(noisy_rounds) if self._budget else {}),
            "upload_bytes": outcome.upload_bytes,
            "seconds": time.perf_counter() - started,
        }
        stepped = attrs.evolve(
            state,
            round=number,
            settings=self._settings,
            noisy_rounds=noisy_rounds,
            variables={**state.variables, **recipe.at_server.unpack(result["model"])},
            metrics=metrics,
            aggregator=averaging.arrays_of(result["state"]),
            population=given.get("population", 0),
        )
        warn_of_dropouts(f"Round {number}", outcome.dropouts)
        return round.holding.after(stepped, clients, chosen, held, result["kept"]), dict(metrics)

    def _with_second_try(
        self, attempt: Callable[[Round], tuple[Outcome, Any]], round: Round, number: int
    ) -> tuple[Outcome, Any]:
        try:
            with fc.record() as transcript:
                return attempt(round)
        except (fc.BoundsError, fc.CompileError, fc.TypeMismatchError) as error:
            if hint := self._hint(error):
                error.add_note(hint)
            raise
        except fc.DropoutError as error:
            # The exchanges whose sums may be open. Round 0 is the key holders' own.
            asked = {m.round for m in transcript if m.is_download}
            opened = {m.round for m in transcript if not (m.is_download or m.is_upload)}
            if not round.averaging.second_try or max(asked, default=0) != 2 or 2 in opened:
                raise
            cause = error.message.splitlines()[0]
        message = f"Round {number} is run again, in one exchange. {cause}"
        warnings.warn(fc.DropoutWarning(message), stacklevel=4)
        return attempt(attrs.evolve(round, averaging=round.averaging.second_try))

    def _check(self, state: State) -> State:
        self._recipe.check_state(state, self._settings)
        return state

    def _origin(self, clients: Clients, config: Any) -> Origin:
        layout = self._recipe.layout
        settings = {
            "the data": clients.identity,
            "`config`": None if callable(config) else config,
            "`optimizer`": self._recipe.algorithm.optimizer,
            "`bounds`": {name: repr(bounds) for name, bounds in layout.bounds.items()},
            "`privacy`": self._budget and self._budget.terms,
            "the sampling": [self._clients_per_round, self._seed],
        }
        return Origin.of(self._training.train, layout.initial, settings)

    def _clients(self, client_data: Any) -> Clients:
        return Clients.of(client_data, self._data_type, self._training.train)

    @property
    def _differs_when_deployed(self) -> bool:
        return bool(self._recipe.at_sites) or self._training.differs_when_deployed

    def _round(
        self,
        data_type: fc.Type | None,
        config: Any,
        policy: fc.Encryption | None,
        *,
        deployed: bool,
    ) -> Round:
        recipe = self._recipe
        return Round(
            recipe,
            self._training.at(deployed=deployed),
            self._averaging.under(policy),
            self._holdings[deployed] if recipe.at_sites else self._nothing,
            fc.to_type(()) if data_type is None else data_type,
            recipe.algorithm.takes_config(self._training.train, config),
        )

    def _given(
        self, round: Round, state: State, clients: Clients, chosen: list[str] | None, config: Any
    ) -> dict[str, Any]:
        given = round.averaging.given(lambda: len(chosen or clients.names))
        given["round"] = state.round + 1
        if round.takes_config:
            given["config"] = rounds.CONFIG.encode(plain := plain_config(config or {}))
            if isinstance(train := self._training.train, Trainer):
                train.check_config(plain)  # A site does not tell the server why it fails.
        if self._recipe.algorithm.has_fixed_sites:
            given["population"] = len(clients.names)
            if state.population not in (0, given["population"]):
                raise fc.CohortError(
                    f"The algorithm keeps a mean over this run's {state.population} clients, so it "
                    f"cannot go on with {given['population']}. Name them all, even those that are "
                    "down, or start a new run from state.weights."
                )
        return given

    def _charging(
        self, state: State, averaging: Averaging
    ) -> contextlib.AbstractContextManager[int]:
        if not self._budget:
            return contextlib.nullcontext(0)
        return self._budget.charging(state, in_advance=averaging.hides_totals)

    def _counted(self, round: Round, outcome: Outcome, given: Mapping[str, Any]) -> dict[str, Any]:
        totals, dropouts = outcome.result["totals"], list(outcome.dropouts)
        unknown = dict.fromkeys([*self._recipe.metrics, "num_examples"])
        if round.averaging.hides_totals:
            return {**unknown, "clients": given["asked"] - len(dropouts), "dropouts": dropouts}
        scores = mean_scores(totals, round.metrics)
        return {**unknown, **scores, "clients": int(totals["clients"]), "dropouts": dropouts}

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
        self._check(state)
        data_type = self._data_type if data_type is None else data_type
        clients = Clients.of(client_data, data_type, evaluate)
        holding = self._holding(clients)
        scores = metric_bounds(metrics, evaluate)
        computation = self._evaluation(evaluate, tuple(scores.items()), clients.type, holding)
        state = self._with_sites_up_to_date(state, clients)
        held = holding.argument(state, clients, None)
        outcome = clients.call(
            computation, None, self._recipe.at_server.pack(state.variables), held
        )
        warn_of_dropouts("The evaluation", outcome.dropouts)
        return mean_scores(outcome.result, scores)

    def client_weights(self, state: State, client: int | str) -> dict[Any, Any]:
        """In a simulation: the whole model as a client has it, by its name or its place."""
        self._check(state)
        name = client if isinstance(client, str) else f"client{client}"
        if state.round and self._recipe.at_sites and name not in state.sites:
            raise fc.InvalidValueError(
                f"The state has no weights of {name!r}. It has those of the simulated clients that "
                f"have trained: {', '.join(state.sites) or 'none'}."
            )
        held = state.sites[name].variables if name in state.sites else self._recipe.at_sites.initial
        if self._recipe.hidden and state.sites:  # This client may have missed the last round.
            latest = max(state.sites.values(), key=lambda site: site.round).variables
            held = {**held, **{key: latest[key] for key in self._recipe.algorithm.shared.initial}}
        weights = weights_in({**state.variables, **held})
        layout = self._recipe.layout
        return layout.structure.restore({key: weights[key] for key in layout.initial})

    def computations(
        self, *, deployed: bool = False, config: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """What `next` may call in the current context, by name."""
        round = self._round(self._data_type, config, fc.current_policy(), deployed=deployed)
        return self._computations(round, deployed=deployed)

    def _computations(self, round: Round, *, deployed: bool) -> dict[str, Any]:
        found = {"round": self._computation(round)}
        if second_try := round.averaging.second_try:
            found["second_try"] = self._computation(attrs.evolve(round, averaging=second_try))
        if deployed and (self._differs_when_deployed or self._budget or self._clients_per_round):
            found["greeting"] = greeting()
        if self._recipe.hidden:
            found["roll_call"] = self._roll_call(self._ages[deployed])
            found["catch_up"] = self._catch_up(round.holding)
        return found

    def explain(
        self, policy: fc.Encryption | None = None, *, num_clients: int | None = None
    ) -> fc.Explanation:
        """Who learns what from a round: under `policy`, or else in the current context."""
        policy = fc.current_policy() if policy is None else policy
        round = self._round(self._data_type, None, policy, deployed=False)
        return explain_round(round, self._computation(round), policy, num_clients)

    def plans(
        self, context: fc.ExecutionContext, *, config: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """The plans that `context` would send to deployed sites, by name, for them to approve."""
        round = self._round(self._data_type, config, context.policy, deployed=True)
        noisy = context.with_noise(noise) if (noise := round.averaging.noise) else context
        return {
            name: (noisy if name == "round" else context).plan(computation)
            for name, computation in self._computations(round, deployed=True).items()
        }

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
        sent_back = [message for message in transcript if message.is_download and message.round > 1]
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
        hides_sums = (policy := fc.current_policy()) and policy.hide_sums
        if isinstance(error, fc.CompileError) and hides_sums and not self._recipe.hidden:
            return "Under a policy with hide_sums, build the process with hide_model=True."
        if isinstance(error, fc.BoundsError) and any(
            f"field {name} is outside" in error.message for name in self._recipe.metrics
        ):
            return (
                "A metric gets its own range from a dict, as in metrics={'loss': Bounds(0, 1e12)}."
            )
        if isinstance(error, fc.TypeMismatchError) and error.message.startswith("The result of"):
            more = "".join(f", {name}" for name in self._recipe.algorithm.returns)
            return (
                f"`train` returns (weights, num_examples{more}), and then a dict of metrics if "
                "the process is given their names, as in metrics=['loss']."
            )
        return None
