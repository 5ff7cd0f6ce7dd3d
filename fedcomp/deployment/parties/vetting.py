"""A party's own check of a plan against its policy, from what the plan's commands declare."""

from __future__ import annotations

from collections.abc import Mapping

from fedcomp.core.errors import PrivacyError
from fedcomp.core.types import FederatedType, Type
from fedcomp.deployment.trust import code
from fedcomp.deployment.trust.approvals import Approvals, PlanApproval
from fedcomp.deployment.trust.plugins import check_protocols
from fedcomp.deployment.trust.policy import KeyHolderPolicy, SitePolicy
from fedcomp.local.python import PythonProgram
from fedcomp.plans import basic
from fedcomp.plans.checker import check_plan
from fedcomp.plans.command import Effect
from fedcomp.plans.payloads import Bundle, Payload, input_id
from fedcomp.plans.plan import Action, Plan, slots
from fedcomp.plans.roles import Role
from fedcomp.protocols.interface import protocols_of


def python_functions(plan: Plan) -> list[str]:
    return sorted({p.import_name for p in plan.programs if isinstance(p, PythonProgram)})


def sends_in_the_clear(action: Action) -> bool:
    """The checker has made sure that whatever else a site sends is an upload of its own."""
    return action.command == basic.send and isinstance(action.target, Type)


def check_site_plan(plan: Plan, policy: SitePolicy) -> None:
    """Raises unless the policy allows `plan`. Imports and runs nothing that the plan names.

    It leaves out approval, which changes while a site runs, and the operations of TensorFlow
    graphs, which a worker checks.
    """
    check_plan(plan, Role.CLIENT)
    check_protocols(plan, policy.protocols)
    is_clear = any(sends_in_the_clear(action) for _, _, action in plan.actions())
    if is_clear and not policy.allow_clear:
        raise PrivacyError("The plan would send values in the clear, and allow_clear is false.")
    if not policy.encrypted_maps and any(each.hides_servers_values for each in protocols_of(plan)):
        raise PrivacyError("The plan has an encrypted map, and encrypted_maps is false.")
    if policy.allow_clear and Effect.OPENS in plan.effects:
        # Whatever this plan sends: a later one could send what it stores.
        raise PrivacyError(
            "The plan has this site decrypt under a key that every site uses, and allow_clear is "
            "true, so the server could have it pass on another site's value."
        )
    opened_here = (a.target for _, _, a in plan.actions() if Effect.OPENS in a.command.effects)
    if policy.cohort is not None and any(spec.is_summed for spec in opened_here):
        raise PrivacyError(
            "The plan opens a sum at the sites, where no key holder checks `cohort`."
        )
    # A selection has no aggregate, and so a plan with nothing else has no min_clients.
    is_aggregated = is_clear or any(spec.is_summed for spec in plan.specs)
    if is_aggregated and max(plan.min_clients, 1) < policy.min_clients:
        raise PrivacyError(
            f"The plan's min_clients is {max(plan.min_clients, 1)}, and this site's is "
            f"{policy.min_clients}."
        )
    for name in python_functions(plan):
        if name not in policy.python_functions:
            raise PrivacyError(f"The plan calls {name!r}, which is not in python_functions.")


def check_approval(
    plan: Plan, policy: SitePolicy, approvals: Approvals, modules: Mapping[str, code.Module]
) -> PlanApproval | None:
    """`modules` is the source of the plan's functions. Returns the approval, if it rests on one."""
    if not policy.needs_approval:
        return None
    fingerprint = plan.digest.hex()
    if approval := approvals.find(PlanApproval, fingerprint):
        approval.check_in_force()
        approval.check_sources(code.digests_of(modules))
    elif fingerprint not in (policy.approved_plans or ()):
        raise PrivacyError(
            f"The plan {fingerprint} is not in approved_plans, and `fedcomp approve` has not "
            "approved it."
        )
    return approval


def source_of(plan: Plan) -> dict[str, code.Module]:
    return code.merged(map(code.modules_of, python_functions(plan)))


def policy_notices(policy: SitePolicy) -> list[str]:
    """What the policy leaves open that an operator might not expect."""
    notices = _approval_notices(policy)
    if policy.share_names and policy.needs_approval:
        notices.append("share_names does nothing here, since this site requires approval.")
    if policy.columns is None:
        reader = "an approved study or plan" if policy.needs_approval else "the analyst"
        notices.append(
            f"columns is not set, so {reader} can use every column of the registered data, "
            "including any that identifies patients."
        )
    return notices


def _approval_notices(policy: SitePolicy) -> list[str]:
    if not policy.needs_approval:
        return [
            "require_approval is false, so the analyst can run any sum over the registered data, "
            "including one that asks about a single patient. min_cell binds only studies."
        ]
    if not (policy.approved_plans and policy.python_functions):
        return []
    return [
        "A fingerprint in approved_plans does not cover the source of Python functions, so such a "
        "plan still runs after they are edited. To cover it, run `fedcomp approve KIT --plan "
        "FINGERPRINT`, and take the fingerprint out of the list."
    ]


def check_arguments(plan: Plan, values: Mapping[str, Payload]) -> None:
    """Zeros for every site but one would turn an approved sum into that site's value."""
    shared = {
        input_id(index)
        for index, slot in enumerate(slots(plan.parameter))
        if isinstance(slot, FederatedType) and slot.all_equal
    }
    if any(isinstance(value, Bundle) and name not in shared for name, value in values.items()):
        raise PrivacyError("The server sent a value of its own in place of this site's data.")


def check_keyholder_plan(plan: Plan, policy: KeyHolderPolicy) -> None:
    check_plan(plan, Role.KEYHOLDER)
    check_protocols(plan, policy.protocols)
