"""The Verify pass: checks the final program, and takes no earlier pass's word for anything."""

from __future__ import annotations

import attrs

from fedcomp.compiler.analysis import labels_of
from fedcomp.compiler.chains import chains_of
from fedcomp.compiler.policy import Encryption, hidden_parameters
from fedcomp.core.errors import PrivacyError
from fedcomp.core.types import SERVER
from fedcomp.language.computation import Computation
from fedcomp.language.flattening import flatten
from fedcomp.language.flow import MAP, MOVES, Flow, Step, Var
from fedcomp.local.builtins import Divide

# These keep a value with the party that has it, or move only ciphertexts and servers' values.
_KEEP_CLIENTS_VALUES = (MAP, *MOVES, "cohort_size", "encrypt", "homomorphic_map", "homomorphic_sum")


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
        chains_of(flow)
        self._check_hidden(flow)
        if self.policy.hide_sums:
            self._check_sums_hidden(flow)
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
        elif (intrinsic := step.params.get("intrinsic")) is None:
            raise PrivacyError(
                f"{step.op} would send each client's value to the server unencrypted. "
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

    def _check_hidden(self, flow: Flow) -> None:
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

    def _check_sums_hidden(self, flow: Flow) -> None:
        returned: set[Var] = set(flow.results)
        origin = flow.producers()
        for step in reversed(flow.steps):
            if step.op == MAP and isinstance(step.program, Divide) and step.outputs[0] in returned:
                returned.update(step.inputs)
            opens_sum = step.op == "decrypt" and origin[step.inputs[0]].op == "homomorphic_sum"
            if opens_sum and step.params["to"] is SERVER and not returned.issuperset(step.outputs):
                raise PrivacyError(
                    "This opens a sum to the server. Under hide_sums, the server may read only "
                    "a sum that the computation returns.",
                    step.at,
                )
