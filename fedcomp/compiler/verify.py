"""The Verify pass: checks the final program, and takes no earlier pass's word for anything."""

from __future__ import annotations

import attrs

from fedcomp.compiler.analysis import labels_of
from fedcomp.compiler.chains import AssignedChain, chains_of
from fedcomp.compiler.extremes import searches_in
from fedcomp.compiler.policy import Encryption, hidden_parameters
from fedcomp.core.errors import PrivacyError
from fedcomp.core.types import SERVER
from fedcomp.language.computation import Computation
from fedcomp.language.flattening import flatten
from fedcomp.language.flow import MAP, MOVES, SELECT, Flow, Step, Var, constant_of
from fedcomp.language.intrinsics.folds import EXTREMES
from fedcomp.local.builtins import Divide

# These keep a value with the party that has it, or move only ciphertexts and servers' values.
_KEEP_CLIENTS_VALUES = (
    *(MAP, *MOVES, "cohort_size"),
    *("encrypt", "homomorphic_map", "homomorphic_sum", SELECT),
)


@attrs.frozen
class Verify:
    """Raises PrivacyError unless each value reaches only the parties that may read it.

    A client's values are for that client alone, and hidden ones for the server alone. Opening a
    sum over clients is the one step that widens a value's readers.
    """

    policy: Encryption

    def __call__(self, computation: Computation) -> Computation:
        flow = flatten(computation)
        for step in flow.steps:
            self._check_upload(step)
        self._check_noise(flow, chains_of(flow))
        secrets = self._check_hidden(flow)
        if self.policy.hide_sums:
            self._check_sums_hidden(flow, secrets)
        return computation

    def _check_upload(self, step: Step) -> None:
        if step.op in _KEEP_CLIENTS_VALUES:
            return
        if step.op == "decrypt":
            if step.inputs[0].at_clients and step.params["to"] is SERVER:
                raise PrivacyError(
                    "This opens each client's own value to the server. Only a sum over clients "
                    "may be opened.",
                    step.at,
                )
        elif (intrinsic := step.params.get("intrinsic")) is None or (
            intrinsic in (*EXTREMES, "federated_select")
            and intrinsic not in self.policy.allow_clear
        ):
            raise PrivacyError(
                f"{intrinsic or step.op} would send each client's value to the server unencrypted. "
                "A pass has left out or removed its encryption.",
                step.at,
            )
        elif intrinsic not in self.policy.allow_clear:
            raise PrivacyError(
                f"{intrinsic} has no encrypted form, so the server would read each client's "
                f'value.\nUse a sum instead, or accept that with allow_clear=["{intrinsic}"].',
                step.at,
            )
        least = step.params.get("min_clients", 0)
        if step.op != "clear_serve" and least < self.policy.min_clients:
            raise PrivacyError(
                f"This opens an aggregate of as few as {least} clients, and the policy's "
                f"min_clients is {self.policy.min_clients}.",
                step.at,
            )

    def _check_noise(self, flow: Flow, chains: list[AssignedChain]) -> None:
        """A policy that asks for noise gets it on every aggregate, or the program is refused."""
        if self.policy.noise is None:
            return
        for step in (step for step in flow.steps if "intrinsic" in step.params):
            raise PrivacyError(f"No noise can be added to {step.params['intrinsic']}.", step.at)
        if isinstance(self.policy.noise, tuple) and len(chains) != 1:
            raise PrivacyError(
                f"`noise` has a scale for each tensor of one sum, but there are {len(chains)}."
            )
        for chain in chains:
            wanted = self.policy.noise_for(len(chain.encrypt.inputs))
            if not chain.protocol.can_mask or chain.encrypt.params.get("noise") != wanted:
                raise PrivacyError(
                    f"This aggregate, under {chain.protocol.title}, would be opened without the "
                    "policy's noise.",
                    chain.at,
                )

    def _check_hidden(self, flow: Flow) -> set[Var]:
        labels = labels_of(flow)
        secrets = {var: labels[var] for var in hidden_parameters(flow, self.policy)}
        for step in flow.steps:
            secret = next((secrets[var] for var in step.inputs if var in secrets), None)
            if secret is None or step.op == "homomorphic_sum":
                continue
            if step.op != "homomorphic_map" and any(var.at_clients for var in step.outputs):
                raise PrivacyError(
                    f"This gives the clients a value that depends on {secret}, which is hidden "
                    "from them, and would give it away.\nSum the value over the clients, and "
                    "use only the sum.",
                    step.at,
                )
            secrets.update(dict.fromkeys(step.outputs, secret))
        return set(secrets)

    def _check_sums_hidden(self, flow: Flow, secrets: set[Var]) -> None:
        returned = set(flow.results)
        for step in reversed(flow.steps):
            if step.op == MAP and isinstance(step.program, Divide) and step.outputs[0] in returned:
                returned.update(step.inputs)
        for search in searches_in(flow):
            if search.found[-1] in returned:
                returned.update(search.totals)
        folded = {var for step in flow.steps if "intrinsic" in step.params for var in step.inputs}
        origin = flow.producers()
        for chain in chains_of(flow):
            if chain.decrypt.params["to"] is not SERVER:
                continue
            allowed = returned | secrets | folded if chain.after else set(returned)
            if chain.each is None:
                pairs = zip(chain.encrypt.inputs, chain.decrypt.outputs, strict=True)
                allowed.update(
                    total for own, total in pairs if constant_of(own, origin) is not None
                )
            if not allowed.issuperset(chain.decrypt.outputs):
                raise PrivacyError(
                    "This opens a sum, or a map over one, to the server. Under hide_sums, the "
                    "server may read only what the computation returns.",
                    chain.at,
                )
