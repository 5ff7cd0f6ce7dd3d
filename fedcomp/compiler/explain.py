"""Says in plain words who learns what from a program, at what cost and with what error."""

from __future__ import annotations

import contextlib
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence

import attrs
import numpy as np

from fedcomp.compiler.analysis import labels_of
from fedcomp.compiler.chains import AssignedChain, chains_of, selection_of
from fedcomp.compiler.extremes import Search, searches_in
from fedcomp.compiler.lower import lower
from fedcomp.compiler.pipeline import checked_policy, fhe_pipeline
from fedcomp.compiler.policy import Encryption, hidden_parameters
from fedcomp.compiler.separate import why_a_circuit
from fedcomp.core.errors import CohortError, located
from fedcomp.core.formatting import counted, format_bytes, printable
from fedcomp.language.computation import Computation
from fedcomp.language.flattening import flatten
from fedcomp.language.flow import MAP, SELECT, Flow, Var, is_move_to_clients
from fedcomp.local.builtins import BoundsCheck
from fedcomp.plans.party import PartyResources
from fedcomp.plans.roles import Role
from fedcomp.protocols.interface import Cost

_DEFAULT_COHORT = 10
_LISTED = 8
_WIDTH = 100


@attrs.frozen
class Aggregate:
    """One encrypted sum or circuit. `errors` is what rounding or approximation can add."""

    scheme: str
    opens: tuple[str, ...]
    upload_bytes: int
    failure_probability: float
    errors: tuple[float, ...]
    bootstraps: int = 0
    key_bytes: int = 0
    seconds: float = 0.0


@attrs.frozen
class Extreme:
    """One encrypted minimum or maximum. `leak` bounds what its sums show beyond the result."""

    opens: str
    rounds: int
    failure_probability: float
    leak: float


@attrs.frozen(repr=False)
class Explanation:
    """Print it. `aggregates` and `extremes` have the same figures for programs."""

    text: str
    aggregates: tuple[Aggregate, ...]
    extremes: tuple[Extreme, ...] = ()

    def __str__(self) -> str:
        return self.text

    __repr__ = __str__

    def __contains__(self, words: str) -> bool:
        return words in self.text


def explain(
    computation: Computation, policy: Encryption | None = None, *, num_clients: int | None = None
) -> Explanation:
    """Compiles `computation` under `policy`, and describes it. Nothing runs, and no key is made."""
    policy = checked_policy(policy)
    clients = max(_DEFAULT_COHORT, policy.min_clients) if num_clients is None else num_clients
    if clients < policy.min_clients:
        raise CohortError(f"num_clients is {clients}, and min_clients is {policy.min_clients}.")
    compiled = fhe_pipeline(policy).compile(computation)
    report = _Report(flatten(compiled), policy, clients)
    with contextlib.closing(PartyResources()) as resources:
        costs = [report.measure(chain, resources) for chain in report.chains]
        selections = report.selections.values()
        retrievals = [spec.protocol.measure(spec, clients, resources) for spec in selections]
    aggregates = tuple(map(report.summarise, report.chains, costs))
    rounds = len(lower(compiled).turns[Role.CLIENT])
    sections = {
        "Who learns what": [*report.readers(), *_what_blocks_reveal(costs)],
        f"Cost, for {counted(clients, 'client')}": report.costs(costs, retrievals, rounds),
        "Error": report.errors(aggregates, costs),
        "Trust": report.trust(),
    }
    lines = [printable(f"{report.flow.source.__name__}: {computation.type_signature}")]
    for heading, items in sections.items():
        wrapper = textwrap.TextWrapper(_WIDTH, "  - ", "    ", break_on_hyphens=False)
        lines += ["", heading, *(wrapper.fill(printable(item)) for item in items)]
    return Explanation("\n".join(lines), aggregates, report.extremes)


def _what_blocks_reveal(costs: Sequence[Cost]) -> Iterator[str]:
    for rows in dict.fromkeys(cost.block_rows for cost in costs if cost.block_rows):
        yield (
            "From the number of blocks that a client uploads, the server and anyone who watches "
            f"the network learn its number of rows, rounded up to a multiple of {rows:,}. "
            "A client with no rows sends one block. A larger block_rows reveals less."
        )


def _listed(items: Iterable[str]) -> str:
    unique = list(dict.fromkeys(items))
    if len(unique) > _LISTED:
        unique[_LISTED - 1 :] = [f"{len(unique) - _LISTED + 1} more"]
    return " and ".join(filter(None, [", ".join(unique[:-1]), *unique[-1:]]))


def _rounding_of(check: BoundsCheck) -> float:
    steps, dtype = check.bounds.step, check.type.dtype
    if steps is None:
        return 0.0
    step = float(np.max(steps, initial=0))
    if dtype.kind != "f":
        return step // 2
    if np.all(np.frexp(steps)[0] == 0.5):
        return step / 2
    # A multiple of any other step is rounded once more, to the dtype.
    ends = check.bounds.range_for(dtype)
    reach = float(np.max(np.maximum(np.abs(ends.low), np.abs(ends.high)), initial=0))
    return step / 2 + reach * float(np.finfo(dtype).eps) / 2


def _search_labels(searches: Iterable[Search]) -> dict[Var, str]:
    labels: dict[Var, str] = {}
    for search in searches:
        *leading, result = search.found
        labels |= dict.fromkeys([*search.totals, result], search.label)
        labels |= dict.fromkeys(leading, f"all but the last digit of {search.label}")
    return labels


class _Report:
    def __init__(self, flow: Flow, policy: Encryption, clients: int) -> None:
        self.flow, self.policy, self.clients = flow, policy, clients
        self.chains = chains_of(flow)
        self.selections = {step: selection_of(step) for step in flow.steps if step.op == SELECT}
        users = [*self.chains, *self.selections.values()]
        self.protocols = list(dict.fromkeys(each.protocol for each in users))
        searches = searches_in(flow)
        self.labels: Mapping[Var, str] = labels_of(flow) | _search_labels(searches)
        self.extremes = tuple(
            Extreme(
                each.label,
                len(each.totals),
                each.failure_probability,
                each.leak(clients, policy.min_clients),
            )
            for each in searches
        )
        self.origin = flow.producers()
        self.checks = {
            step.outputs[0]: step.program
            for step in flow.steps
            if step.op == MAP and isinstance(step.program, BoundsCheck)
        }

    def _names(self, values: Iterable[Var]) -> str:
        return _listed(self.labels.get(var, "a constant") for var in values)

    def _opened(self, chains: Iterable[AssignedChain], *, to_clients: bool) -> list[Var]:
        return [
            var
            for chain in chains
            if chain.goes_to_clients == to_clients
            for var in chain.decrypt.outputs
        ]

    def measure(self, chain: AssignedChain, resources: PartyResources) -> Cost:
        with located(chain.at):
            return chain.protocol.measure(chain.spec, self.clients, resources)

    def summarise(self, chain: AssignedChain, cost: Cost) -> Aggregate:
        errors = cost.errors
        if errors is None:  # An exact sum is off only by what its inputs' bounds round.
            errors = tuple(self.clients * self._rounding(var) for var in chain.encrypt.inputs)
        return Aggregate(
            chain.protocol.name,
            tuple(self.labels[var] for var in chain.decrypt.outputs),
            cost.upload_bytes,
            cost.failure_probability or 0.0,
            errors,
            cost.bootstraps,
            cost.key_bytes,
            cost.seconds,
        )

    def _opened_from(self, sources: set[Var]) -> list[Var]:
        reached = set(sources)
        for step in self.flow.steps:
            if not reached.isdisjoint(step.inputs):
                reached.update(step.outputs)
        return [var for chain in self.chains for var in chain.decrypt.outputs if var in reached]

    def _rounding(self, var: Var) -> float:
        """The most that the bounds applied to a value, one after another, round it by."""
        total = 0.0
        while var in self.checks:
            total += _rounding_of(self.checks[var])
            var = self.origin[var].inputs[0]
        return total

    def readers(self) -> Iterator[str]:
        steps, opened = self.flow.steps, self._opened(self.chains, to_clients=False)
        clear = [step for step in steps if "intrinsic" in step.params]
        server = f"learns {self._names(opened)}" if opened else "opens nothing"
        if any(step.op == "cohort_size" for step in steps) or self.chains:
            server += ", and which clients took part" if opened else "; it knows who took part"
        if clear:
            yield f"The server {server}."
        elif self.extremes:
            yield f"The server {server}. A minimum or maximum is a value that some client holds."
        else:
            yield f"The server {server}. It reads no one client's value."
        if self.extremes:
            yield (
                f"The sums opened for {_listed(each.opens for each in self.extremes)} show neither "
                "who holds such a value, nor how many do, nor what the others hold. They are "
                f"within a statistical distance of {sum(each.leak for each in self.extremes):.2g} "
                "of random numbers made from the result alone."
            )
        for step in clear:
            own = self._names(var for var in step.inputs if var.at_clients)
            yield (
                f"IN THE CLEAR: the server reads each client's {own}, because allow_clear names "
                f"{step.params['intrinsic']}."
            )
        if self.selections:
            keys = self._names(step.inputs[0] for step in self.selections)
            yield f"In federated_select the server learns the length of {keys}, but no key."
        sent = [step.inputs[0] for step in steps if is_move_to_clients(step)]
        sent = [var for var in sent if var.constant is None]
        sent += [var for step in clear if step.op == "clear_serve" for var in step.outputs]
        sent += [step.outputs[0] for step in self.selections]
        unseen = self._opened(self.chains, to_clients=True)
        learnt = f"its own data, and {self._names([*sent, *unseen])}" if sent or unseen else ""
        yield f"A client learns the program and its bounds. It has {learnt or 'only its own data'}."
        if unseen:
            yield f"The opening of {self._names(unseen)} goes to the clients, not to the server."
        if hidden := hidden_parameters(self.flow, self.policy):
            names = self._names(var for var in self.flow.parameters if var in hidden)
            yield f"No client is sent {names}, which stays at the server."
            if hints := self._opened_from(hidden):
                yield f"Whoever learns {self._names(hints)} learns something of {names}."
        read_there = [chain for chain in self.chains if chain.protocol.keyholder_sees is None]
        if seen := self._opened(read_there, to_clients=False):
            yield f"The key holder learns {self._names(seen)}."
        yield from filter(None, (protocol.keyholder_sees for protocol in self.protocols))

    def costs(
        self, costs: Sequence[Cost], retrievals: Sequence[Cost], rounds: int
    ) -> Iterator[str]:
        upload = format_bytes(sum(cost.upload_bytes for cost in (*costs, *retrievals)))
        upload += " of ciphertexts"
        if any(cost.block_rows for cost in costs):
            upload += ", if its rows fit one block"
        yield f"{counted(rounds, 'round')} with the clients; each uploads {upload}."
        yield from dict.fromkeys(f"federated_select: {cost.description}." for cost in retrievals)
        for count in sorted({each.rounds for each in self.extremes}):
            names = _listed(each.opens for each in self.extremes if each.rounds == count)
            fewer = " Narrower bounds, with a step, take fewer." if count > 1 else ""
            yield f"Finding {names} takes {counted(count, 'round')}, a digit in each.{fewer}"
        for chain, cost in zip(self.chains, costs, strict=True):
            yield f"{chain.key}, for {self._names(chain.decrypt.outputs)}: {cost.description}."
            if chain.protocol.runs_maps:
                reason = why_a_circuit(chain, self.origin, self.policy)
                yield f"{chain.key} needs a circuit because {reason}."

    def errors(self, aggregates: Sequence[Aggregate], costs: Sequence[Cost]) -> Iterator[str]:
        yield (
            "Results equal the clear program's on the inputs as their bounds round them, "
            "up to float rounding."
        )
        if self.policy.noise:
            yield (
                f"Each key holder then adds Gaussian noise of scale {self.policy.noise} to each "
                "sum, in whole steps. With K key holders the variance is K times that of one."
            )
        by_bounds: dict[str, list[Var]] = {}
        for var, check in self.checks.items():
            rounding = _rounding_of(check)
            effect = (
                f"rounding moves a value by at most {rounding:g}" if rounding else "not rounded"
            )
            outside = "clipped" if check.bounds.clip else "an error"
            text = f"{check.bounds}: {effect}, and a value outside is {outside}"
            by_bounds.setdefault(text, []).append(var)
        for text, values in by_bounds.items():
            yield f"For {self._names(values)}, {text}."
        if self.extremes:
            yield (
                f"The search for {_listed(each.opens for each in self.extremes)} fails with "
                f"probability at most {sum(e.failure_probability for e in self.extremes):.2g}, "
                "and then gives a less extreme value."
            )
        clips = any(check.bounds.clip for check in self.checks.values())
        rest = ", not counting what is clipped" if clips else ""
        for chain, aggregate, cost in zip(self.chains, aggregates, costs, strict=True):
            cause = "rounding its inputs" if cost.errors is None else "approximation"
            for error in sorted(set(aggregate.errors) - {0.0}):
                pairs = zip(aggregate.opens, aggregate.errors, strict=True)
                names = _listed(name for name, bound in pairs if bound == error)
                yield f"Through {cause}, {names} is off by at most {error:g}{rest}."
            if cost.failure_probability is not None:
                chance = max(cost.failure_probability, float(np.finfo(float).tiny))
                unit = cost.failure_unit
                yield f"{chain.key} fails with probability at most {chance:.2g} {unit}."

    def trust(self) -> Iterator[str]:
        for protocol in self.protocols:
            yield from protocol.trust
        yield (
            f"Nothing is opened for fewer than {counted(self.policy.min_clients, 'client')}. "
            "Results can still reveal inputs: in a small cohort, through reruns over different "
            "cohorts, by bisecting a hidden threshold, or in an unrounded sum's last digits."
        )
