"""`fedcomp approve KIT STUDY --data NAME=FILE`, or with `--plan`, `--list` or `--revoke`."""

from __future__ import annotations

import argparse
import datetime
import math
import re
from pathlib import Path

from fedcomp.cli.site import add_data, named_paths, open_data
from fedcomp.core.errors import InvalidValueError
from fedcomp.core.formatting import format_table, printable
from fedcomp.deployment.parties import review, vetting
from fedcomp.deployment.trust import code
from fedcomp.deployment.trust.approvals import Approvals, PlanApproval
from fedcomp.deployment.trust.certificates import MAX_DAYS, SITE, now
from fedcomp.deployment.trust.kit import POLICY, Kit
from fedcomp.deployment.trust.plugins import load_protocols
from fedcomp.deployment.trust.policy import SitePolicy

_STUDY_DAYS = 90


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kit", metavar="KIT", type=Path, help="the site's kit; it may be running")
    action = parser.add_mutually_exclusive_group(required=True)
    action.add_argument(
        "study",
        metavar="STUDY",
        nargs="?",
        help='a study or job file, the start of a received one\'s fingerprint, or "last"; a '
        "job needs its whole fingerprint",
    )
    action.add_argument(
        "--plan",
        help="approve a plan, with the source of its Python functions as it is now: the start of "
        'a received plan\'s fingerprint, a file, or "last"',
    )
    action.add_argument("--list", action="store_true", help="list what is approved")
    action.add_argument(
        "--revoke", metavar="FINGERPRINT", help="withdraw the approval whose fingerprint starts so"
    )
    add_data(parser, "the table that the study reads, as the site registers it")
    parser.add_argument(
        "--days",
        type=int,
        metavar="N",
        help=f"expire in N days (default: {_STUDY_DAYS} for a study or a job, never for a plan)",
    )
    parser.add_argument(
        "--acknowledge", action="store_true", help="approve a study or a job that its review flags"
    )
    parser.add_argument(
        "--override-history",
        action="store_true",
        help="if every site does so, publish a study that differs from an earlier one by a few "
        "patients",
    )
    parser.add_argument(
        "--other-cohort",
        action="store_true",
        help="approve a study although another on the same data has other sites",
    )
    parser.add_argument(
        "--budget",
        type=float,
        metavar="EPSILON",
        help="with a job that has [privacy], the most that all training here may ever spend "
        "(default: as it is, or else this job's epsilon)",
    )


def run(arguments: argparse.Namespace) -> None:
    if arguments.days is not None and (arguments.list or arguments.revoke is not None):
        arguments.usage_error("--days is for a new approval")
    if arguments.days is not None and not 1 <= arguments.days <= MAX_DAYS:
        arguments.usage_error(f"--days is from 1 to {MAX_DAYS}")
    kit = Kit.load(arguments.kit, SITE)
    policy = kit.policy(SitePolicy)
    if arguments.budget is not None and arguments.study is None:
        arguments.usage_error("--budget goes with a job that has [privacy]")
    is_study = False
    if arguments.list:
        _list(kit, policy)
    elif arguments.revoke is not None:
        _revoke(kit, policy, arguments.revoke)
    elif arguments.study is not None:
        is_study = _approve_run(kit, policy, arguments)
    else:
        expires = None if arguments.days is None else now() + datetime.timedelta(arguments.days)
        _approve_plan(kit, policy, arguments.plan, expires)
    if not (policy.require_approval if is_study else policy.needs_approval):
        print(
            "Note: this site does not yet require approval. To have it do so, set "
            f"`require_approval = true` in {printable(str(kit.folder / POLICY))}, and restart it."
        )


def _approve_run(kit: Kit, policy: SitePolicy, arguments: argparse.Namespace) -> bool:
    """Returns whether it is a study, and not a job."""
    from fedcomp.approval import approving, received  # These load the analyses.
    from fedcomp.approval.checks import kind_of, tables_of
    from fedcomp.jobs.checkpoints import state_folder
    from fedcomp.jobs.file import Job
    from fedcomp.learning.site_budget import budget_in, set_site_budget

    study, paths = received.find(kit, policy, arguments.study), named_paths(arguments)
    kind, privacy = kind_of(study), study.privacy if isinstance(study, Job) else None
    if study.data not in paths:
        arguments.usage_error(f"the {kind} reads {study.data}: add --data {study.data}=FILE")
    is_exact = Path(arguments.study).is_file() or arguments.study.lower() == study.digest
    if isinstance(study, Job) and not is_exact:
        # The server can send another job after the review, even one with the same first digits.
        raise InvalidValueError(
            "Approve a job by its file, or by the whole fingerprint that its review printed."
        )
    received.kept_studies(kit).check_shown(arguments.study, study.digest)
    if arguments.budget is not None and not (privacy and 0 < arguments.budget < math.inf):
        arguments.usage_error("--budget is a positive number, for a job that has [privacy]")
    if arguments.override_history and isinstance(study, Job):
        arguments.usage_error("--override-history is for a study")
    source = open_data(str(study.data), paths, kit, policy, tables_of(study))
    expires = now() + datetime.timedelta(arguments.days or _STUDY_DAYS)
    flags = approving.approve(
        study,
        kit,
        policy,
        source,
        expires,
        acknowledges=arguments.acknowledge,
        allow_other_cohort=arguments.other_cohort,
        overrides_history=arguments.override_history,
    )
    for flag in flags:
        print(f"Acknowledged: {printable(flag)}")
    print(printable(f"Approved the {kind} {study.title or ''!r} until {expires:%Y-%m-%d}."))
    print(f"Fingerprint: {study.digest}\nIt runs only while {study.data} stays as it is now.")
    if arguments.override_history:
        print("If every site overrides the history, the study is not held against earlier ones.")
    if privacy and arguments.budget:
        before = budget_in(folder := state_folder(kit.folder))
        set_site_budget(folder, arguments.budget, before.delta if before else privacy["delta"])
        print(printable(f"The privacy budget in {folder} is an epsilon of {arguments.budget:g}."))
    return not isinstance(study, Job)


def _approve_plan(
    kit: Kit, policy: SitePolicy, name: str, expires: datetime.datetime | None
) -> None:
    load_protocols(policy.protocols)
    plan = review.find_plan(kit, name)
    review.kept_plans(kit).check_shown(name, plan.digest.hex())
    review.check_could_run(plan, policy)
    modules, fingerprint = vetting.source_of(plan), plan.digest.hex()
    sources = code.digests_of(modules)
    Approvals(kit.folder).add(
        PlanApproval(fingerprint=fingerprint, approved=now(), expires=expires, sources=sources)
    )
    print(f"Approved the plan {fingerprint}{f', until {expires:%Y-%m-%d}' if expires else ''}.")
    if modules:
        print("It runs only while these files stay as they are:")
    for module in modules.values():
        print(f"  {printable(module.path)}")
    for function in vetting.python_functions(plan):
        if function.partition(":")[0] not in modules:
            print(f"Note: {function} has no Python source, so a change to it goes unnoticed.")


def _list(kit: Kit, policy: SitePolicy) -> None:
    approvals = Approvals(kit.folder).all()
    rows = [
        (a.kind, a.fingerprint[:16], f"{a.approved:%Y-%m-%d}", _expiry(a.expires), a.summary())
        for a in approvals
    ]
    recorded = {approval.fingerprint for approval in approvals}
    rows += [
        ("plan", fingerprint[:16], f"in {POLICY}", "never", "whatever its functions' source")
        for fingerprint in policy.approved_plans or ()
        if fingerprint not in recorded
    ]
    header = ("kind", "fingerprint", "approved", "expires", "")
    print(format_table([header, *rows]) if rows else "Nothing is approved.")


def _expiry(expires: datetime.datetime | None) -> str:
    if expires is None:
        return "never"
    return f"{expires:%Y-%m-%d}{' (expired)' if now() > expires else ''}"


def _revoke(kit: Kit, policy: SitePolicy, start: str) -> None:
    if not re.fullmatch("[0-9a-f]{4,64}", start := start.lower()):
        raise InvalidValueError("--revoke takes at least 4 digits of a fingerprint. See --list.")
    # Without its record such a plan would still run, and with any source.
    if any(fingerprint.startswith(start) for fingerprint in policy.approved_plans or ()):
        raise InvalidValueError(
            f"That plan is in approved_plans. First take it out of {kit.folder / POLICY}, and "
            "restart the site."
        )
    found = Approvals(kit.folder).matching(start)
    if len(found) != 1:
        raise InvalidValueError(f"{len(found) or 'No'} approvals match {start}. See --list.")
    from fedcomp.approval.admission import fingerprints_of_one_study

    for fingerprint in fingerprints_of_one_study(kit, policy, start):
        found += Approvals(kit.folder).matching(fingerprint)
    for path in dict.fromkeys(found):
        path.unlink()
        print(f"Revoked the {printable(path.stem.replace('-', ' '))}.")
