"""Says in plain words who learns what from a program, at what cost and with what error."""

from __future__ import annotations

import contextlib
import textwrap
from collections.abc import Iterable, Iterator, Mapping

import attrs
import numpy as np

from fedcomp.compiler.analysis import labels_of
from fedcomp.compiler.chains import Chain, MapSpec, SumSpec, chains_of
from fedcomp.compiler.lower import lower
from fedcomp.compiler.pipeline import checked_policy, fhe_pipeline
from fedcomp.compiler.plan import Role
from fedcomp.compiler.policy import Encryption, hidden_parameters
from fedcomp.core.errors import CohortError, located
from fedcomp.core.formatting import counted, format_bytes, printable
from fedcomp.core.types import CLIENTS
from fedcomp.crypto import tfhe
from fedcomp.language.computation import Computation
from fedcomp.language.flattening import flatten
from fedcomp.language.flow import MAP, Flow, Var, is_move_to_clients
from fedcomp.local.builtins import BoundsCheck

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


@attrs.frozen(repr=False)
class Explanation:
    """Print it. `aggregates` has the same figures for programs."""

    text: str
    aggregates: tuple[Aggregate, ...]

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
    with contextlib.closing(tfhe.Worker()) as worker:
        aggregates = tuple(report.measure(chain, worker) for chain in report.chains)
    rounds = len(lower(compiled).turns[Role.CLIENT])
    sections = {
        "Who learns what": report.readers(),
        f"Cost, for {counted(clients, 'client')}": report.costs(aggregates, rounds),
        "Error": report.errors(aggregates),
        "Trust": report.trust(),
    }
    lines = [printable(f"{report.flow.source.__name__}: {computation.type_signature}")]
    for heading, items in sections.items():
        wrapper = textwrap.TextWrapper(_WIDTH, "  - ", "    ", break_on_hyphens=False)
        lines += ["", heading, *(wrapper.fill(printable(item)) for item in items)]
    return Explanation("\n".join(lines), aggregates)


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


class _Report:
    def __init__(self, flow: Flow, policy: Encryption, clients: int) -> None:
        self.flow, self.policy, self.clients = flow, policy, clients
        self.chains = chains_of(flow)
        self.circuits = [chain for chain in self.chains if isinstance(chain.spec, MapSpec)]
        self.labels: Mapping[Var, str] = labels_of(flow)
        self.origin = flow.producers()
        self.checks = {
            step.outputs[0]: step.program
            for step in flow.steps
            if step.op == MAP and isinstance(step.program, BoundsCheck)
        }

    def _names(self, values: Iterable[Var]) -> str:
        return _listed(self.labels.get(var, "a constant") for var in values)

    def _opened(self, chains: Iterable[Chain], *, to_clients: bool) -> list[Var]:
        return [
            var
            for chain in chains
            if (chain.decrypt.params["to"] is CLIENTS) == to_clients
            for var in chain.decrypt.outputs
        ]

    def measure(self, chain: Chain, worker: tfhe.Worker) -> Aggregate:
        opens = tuple(self.labels[var] for var in chain.decrypt.outputs)
        with located(chain.at):
            if isinstance(chain.spec, SumSpec):
                layout = chain.spec.layout(self.clients)
                errors = tuple(self.clients * self._rounding(var) for var in chain.encrypt.inputs)
                return Aggregate(
                    "bfv", opens, layout.upload_bytes, layout.failure_probability, errors
                )
            circuit = chain.spec.circuit(self.clients)
            cost = tfhe.estimate(worker, circuit)
        errors = tuple(float(np.max(bound, initial=0)) for bound in circuit.error_bounds)
        return Aggregate(
            "tfhe",
            opens,
            cost.upload_bytes,
            cost.failure_probability,
            errors,
            cost.bootstraps,
            cost.evaluation_key_bytes,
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
        yield f"The server {server}." + ("" if clear else " It reads no one client's value.")
        for step in clear:
            own = self._names(var for var in step.inputs if var.at_clients)
            yield (
                f"IN THE CLEAR: the server reads each client's {own}, because allow_clear names "
                f"{step.params['intrinsic']}."
            )
        sent = [step.inputs[0] for step in steps if is_move_to_clients(step)]
        sent = [var for var in sent if var.constant is None]
        sent += [var for step in clear if step.op == "clear_serve" for var in step.outputs]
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
        if seen := self._opened(self.circuits, to_clients=False):
            yield f"The key holder learns {self._names(seen)}."
        if len(self.circuits) < len(self.chains):
            yield "Of a BFV sum the key holder decrypts only random numbers: the server masks it."

    def costs(self, aggregates: tuple[Aggregate, ...], rounds: int) -> Iterator[str]:
        upload = format_bytes(sum(aggregate.upload_bytes for aggregate in aggregates))
        yield f"{counted(rounds, 'round')} with the clients; each uploads {upload} of ciphertexts."
        for chain, aggregate in zip(self.chains, aggregates, strict=True):
            if isinstance(chain.spec, SumSpec):
                how = chain.spec.layout(self.clients).describe()
            else:
                how = (
                    f"TFHE, {counted(aggregate.bootstraps, 'bootstrap')} at the server, "
                    f"{format_bytes(aggregate.key_bytes)} of evaluation keys, "
                    f"{aggregate.upload_bytes:,} bytes a client"
                )
            yield f"{chain.key}, for {_listed(aggregate.opens)}: {how}."

    def errors(self, aggregates: tuple[Aggregate, ...]) -> Iterator[str]:
        yield (
            "Results equal the clear program's on the inputs as their bounds round them, "
            "up to float rounding."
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
        for chain, aggregate in zip(self.chains, aggregates, strict=True):
            cause = "rounding its inputs" if aggregate.scheme == "bfv" else "approximation"
            for error in sorted(set(aggregate.errors) - {0.0}):
                pairs = zip(aggregate.opens, aggregate.errors, strict=True)
                names = _listed(name for name, own in pairs if own == error)
                clips = any(check.bounds.clip for check in self.checks.values())
                rest = ", not counting what is clipped" * clips
                yield f"Through {cause}, {names} is off by at most {error:g}{rest}."
            unit = "a ciphertext" if aggregate.scheme == "bfv" else "a call"
            chance = max(aggregate.failure_probability, np.finfo(float).tiny)
            yield f"{chain.key} fails with probability at most {chance:.2g} {unit}."

    def trust(self) -> Iterator[str]:
        yield (
            "Every party follows the protocol, and the server does not collude with the key holder."
        )
        if self.circuits:
            yield (
                "Under TFHE every client holds the circuit's secret key, so a server that colludes "
                "with one client can read every client's input to the circuit."
            )
        if len(self.circuits) < len(self.chains):
            yield "Under BFV, a server that colludes with clients learns only the others' sum."
        yield (
            f"Nothing is opened for fewer than {counted(self.policy.min_clients, 'client')}. "
            "Results can still reveal inputs: in a small cohort, through reruns over different "
            "cohorts, by bisecting a hidden threshold, or in an unrounded sum's last digits."
        )
