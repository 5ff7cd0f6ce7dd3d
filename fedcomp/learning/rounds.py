"""The federated computations that train and evaluate. Each takes the clients' data first."""

# mypy: disable-error-code="untyped-decorator"

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import attrs
import numpy as np

import fedcomp as fc
from fedcomp.core.codecs import ArraysCodec, CountCodec, JsonCodec
from fedcomp.learning.algorithm import finite_bounds
from fedcomp.learning.averaging import Averaging, Contributions, Sums, named
from fedcomp.learning.groups import WEIGHTS, Role
from fedcomp.learning.holding import Holding
from fedcomp.learning.local_training import LocalTraining
from fedcomp.learning.recipe import Recipe
from fedcomp.learning.scores import Score, checked_count, metrics_type, weighted_scores

CONFIG = JsonCodec()
# A client's count of examples times a counter must stay exact in float64.
_MAX_COUNTER = 2**32


@attrs.frozen
class Round:
    """All that a round's computation depends on. Equal rounds share one."""

    recipe: Recipe
    training: LocalTraining
    averaging: Averaging
    holding: Holding
    data_type: fc.Type
    takes_config: bool

    @property
    def metrics(self) -> dict[str, Score]:
        """Those that `train` returns."""
        return self.recipe.metrics if self.training.reports_metrics else {}

    def computation(self) -> Any:
        recipe, algorithm, averaging = self.recipe, self.recipe.algorithm, self.averaging

        @fc.federated_computation(
            fc.FederatedType(self.data_type, fc.CLIENTS),
            fc.FederatedType(recipe.at_server.codec.fields, fc.SERVER),
            self.holding.type,
            fc.FederatedType(self._given_type, fc.SERVER),
            averaging.state_type,
            self.training.type,
        )
        def federated_averaging(
            data: Any, model: Any, held: Any, given: Any, state: Any, training: Any
        ) -> Any:
            site = _Site(recipe, model, self.holding.fetch(held))
            trained = self._train(site, data, given, training)
            if averaging.hides_totals:  # If `train` failed, the count is 0, and zeros are sent.
                count = site.if_up_to_date(trained["num_examples"]["count"])
            else:
                count = site.checked_count(trained["num_examples"])
            updates, kept = self._site_update(site, trained, count)
            one, totals = fc.federated_value(np.int64(1), fc.CLIENTS), {}
            if not averaging.hides_totals:
                totals = weighted_scores(self.metrics and trained["metrics"], count, self.metrics)
                totals["clients"] = one
            others = {
                "buffers": self._weighted_buffers(trained["weights"], count),
                "totals": totals,
            }
            weight = count if algorithm.weighs_by_examples else one
            sums = averaging.add_up(Contributions(updates, weight, others, given, state))
            needed = self._needed(sums, given)
            if recipe.hidden:
                # The sums are only sent back, so under hide_sums the server never opens them.
                shared = self._step(site.held["variables"], _sent_back(needed))
                kept, model = _part(shared, algorithm.shared.vectors) | kept, ()
            else:
                model = self._step(model, needed)
            result = {"model": model, "totals": sums.others["totals"], "state": (), "kept": ()}
            if kept:
                variables = fc.federated_zip(_part(kept, recipe.at_sites.vectors))
                result["kept"] = self.holding.keep(held, variables)
            return result | sums.outputs

        return federated_averaging

    @property
    def _given_type(self) -> dict[str, Any]:
        """What the caller decides for each round."""
        fields: dict[str, Any] = {"round": np.float64, **self.averaging.given_type}
        if self.takes_config:
            fields["config"] = CONFIG.fields
        if self.recipe.algorithm.has_fixed_sites:
            fields["population"] = np.int64
        return fields

    def _train(self, site: _Site, data: Any, given: Any, training: Any) -> Any:
        layout, algorithm = self.recipe.layout, self.recipe.algorithm
        arguments = [(layout.codec().type, site.weights()), (self.data_type, data)]
        if self.takes_config:
            arguments.append((CONFIG.type, fc.federated_broadcast(given["config"])))
        if codecs := algorithm.argument_codecs:

            @fc.numpy_computation
            def train_arguments(variables: Any) -> Any:
                return algorithm.train_arguments(variables)

            values = fc.federated_map(train_arguments, site.vectors(algorithm.read_at_sites))
            arguments += [(codec.type, values[index]) for index, codec in enumerate(codecs)]
        types, values = zip(*arguments, *self.training.last_arguments(training), strict=True)
        returned: dict[str, Any] = {
            "weights": layout.codec(Role.STEPPED, Role.AVERAGED, Role.LOCAL).type,
            "num_examples": np.int64,
            **dict.fromkeys(algorithm.returns, np.float64),
        }
        if self.metrics:
            returned["metrics"] = metrics_type(self.metrics)
        # A dropout would tell the server something about the site's data, with no noise on it.
        if is_silent := self.averaging.hides_totals:
            returned["num_examples"] = CountCodec(self.recipe.max_examples).type
        train = fc.python_computation(
            self.training.function, *types, result=returned, zeros_on_failure=is_silent
        )
        return fc.federated_map(train, values)

    def _site_update(self, site: _Site, trained: Any, count: Any) -> tuple[Any, dict[str, Any]]:
        layout, algorithm = self.recipe.layout, self.recipe.algorithm
        layers = layout.by_variable(WEIGHTS, Role.LOCAL)

        @fc.numpy_computation
        def site_update(variables: Any, trained: Any) -> Any:
            return algorithm.site_update(variables, trained)

        @fc.numpy_computation
        def unless_failed(before: Any, after: Any, count: Any) -> Any:
            return {key: np.where(count > 0, after[key], before[key]) for key in layers}

        after = trained["weights"]
        results = _part(after, layout.by_variable(WEIGHTS, Role.STEPPED))
        results |= {name: named(name, trained[name], b) for name, b in algorithm.returns.items()}
        updates, own = fc.federated_map(
            site_update, (site.vectors(algorithm.read_at_sites), results)
        )
        if layers and self.averaging.hides_totals:
            arguments = (site.vectors(layers), _part(after, layers), count)
            after = fc.federated_map(unless_failed, arguments)
        kept = {key: (after if key in layers else own)[key] for key in algorithm.kept.vectors}
        return updates, kept

    def _weighted_buffers(self, after: Any, count: Any) -> Any:
        """Buffers go as values, unrounded. A rounded difference could make a variance negative."""
        groups = self.recipe.layout.by_variable(WEIGHTS, Role.AVERAGED)

        @fc.numpy_computation
        def weigh_buffers(buffers: Any, count: Any) -> Any:
            weight = count.astype(np.float64)
            return {key: buffers[key].astype(np.float64) * weight for key in groups}

        buffers, counters = {}, fc.Bounds(-_MAX_COUNTER, _MAX_COUNTER)
        for key, group in groups.items():
            dtype = group.vector.storage
            limits = finite_bounds(dtype) if dtype.kind == "f" else counters
            buffers[key] = named(group.label, after[key], limits)
        return fc.federated_map(weigh_buffers, (buffers, count)) if groups else {}

    def _needed(self, sums: Sums, given: Any) -> dict[str, Any]:
        """What the step takes, besides the variables."""
        needed = {"updates": sums.updates, "round": given["round"]}
        algorithm, totals, total_weight = self.recipe.algorithm, sums.others["totals"], None
        if not self.averaging.hides_totals:
            total_weight = totals["num_examples" if algorithm.weighs_by_examples else "clients"]
            needed |= {"buffers": sums.others["buffers"], "examples": totals["num_examples"]}
        if algorithm.has_fixed_sites:
            needed |= {"clients": totals["clients"], "population": given["population"]}
        return needed | {"divisor": self.averaging.divisor(total_weight, given)}

    def _step(self, variables: Any, needed: Any) -> Any:
        """Runs wherever its arguments are. It takes two maps, so that the sums are freed early."""
        algorithm = self.recipe.algorithm

        @fc.numpy_computation
        def mean_update(needed: Any) -> Any:
            def number(name: str) -> Any:
                return needed[name].astype(np.float64)

            means = self.averaging.means(needed["updates"], number("divisor"))
            for key in algorithm.layout.by_variable(WEIGHTS, Role.AVERAGED):
                means[key] = needed["buffers"][key] / number("examples")
            is_fixed = algorithm.has_fixed_sites
            return means, number("clients") / number("population") if is_fixed else np.float64(1)

        @fc.numpy_computation
        def optimizer_step(variables: Any, means: Any, round: Any, turnout: Any) -> Any:
            return algorithm.server_step(variables, means, round, turnout)

        means, turnout = fc.federated_map(mean_update, needed)
        shared = _part(variables, algorithm.shared.vectors)
        return fc.federated_map(optimizer_step, (shared, means, needed["round"], turnout))


def _part(values: Any, keys: Iterable[str]) -> dict[str, Any]:
    return {key: values[key] for key in keys}


@attrs.frozen(eq=False)
class _Site:
    """What the clients have at the start of a call: their own variables, and the server's."""

    recipe: Recipe
    model: Any
    held: Any
    _sent: dict[str, Any] = attrs.field(factory=dict, init=False)

    def weights(self) -> Any:
        return self.vectors(self.recipe.layout.by_variable(WEIGHTS))

    def vectors(self, keys: Iterable[str]) -> Any:
        return fc.federated_zip({key: self._vector(key) for key in keys})

    def _vector(self, key: str) -> Any:
        if key in self.recipe.at_sites.vectors:
            return self.held["variables"][key]
        if key not in self._sent:
            self._sent[key] = fc.federated_broadcast(self.model[key])
        return self._sent[key]

    def checked_count(self, num_examples: Any) -> Any:
        return self.if_up_to_date(checked_count(num_examples, self.recipe.max_examples))

    def if_up_to_date(self, count: Any) -> Any:
        if not self.recipe.hidden:
            return count

        @fc.numpy_computation
        def if_up_to_date(count: Any, site: Any) -> Any:
            return count + site["rounds_missed"]

        # A site whose model is out of date must stop before it uploads. The check adds zero to the
        # count, because the compiler drops a value that nothing uses.
        checked = fc.bounded(fc.federated_zip({"rounds_missed": self.held["age"]}), fc.Bounds(0, 0))
        return fc.federated_map(if_up_to_date, (count, checked))


def _sent_back(value: Any) -> Any:
    """Broadcasts the parts that are at the server."""
    if isinstance(value, dict):
        return {key: _sent_back(part) for key, part in value.items()}
    is_at_server = value.type_signature.placement is fc.SERVER
    return fc.federated_broadcast(value) if is_at_server else value


def local_evaluation(
    evaluate: Callable[..., Any],
    weights: ArraysCodec,
    data_type: fc.Type,
    metrics: Mapping[str, Score],
) -> Any:
    if not metrics:
        raise fc.InvalidValueError(
            'Name the scores that `evaluate` returns, as in metrics=["loss", "accuracy"].'
        )
    returned = {"metrics": metrics_type(metrics), "num_examples": np.int64}
    return fc.python_computation(evaluate, weights.type, data_type, result=returned)


def evaluation_round(
    recipe: Recipe,
    evaluate: Callable[..., Any],
    metrics: Mapping[str, Score],
    data_type: fc.Type,
    holding: Holding,
) -> Any:
    score = local_evaluation(evaluate, recipe.layout.codec(), data_type, metrics)

    @fc.federated_computation(
        fc.FederatedType(data_type, fc.CLIENTS),
        fc.FederatedType(recipe.at_server.codec.fields, fc.SERVER),
        holding.type,
    )
    def evaluation(data: Any, model: Any, held: Any) -> Any:
        site = _Site(recipe, model, holding.fetch(held))
        scored = fc.federated_map(score, (site.weights(), data))
        count = site.checked_count(scored["num_examples"])
        return fc.federated_sum(weighted_scores(scored["metrics"], count, metrics))

    return evaluation
