"""`fedcomp site KIT --data NAME=FILE`."""

from __future__ import annotations

import argparse
import contextlib
import os
from collections.abc import Iterable, Mapping
from typing import Any

from fedcomp.cli import serving
from fedcomp.core.errors import FedcompError, FormatError, InvalidValueError
from fedcomp.core.formatting import counted, printable
from fedcomp.core.sources import DataSource
from fedcomp.deployment.parties import review, vetting
from fedcomp.deployment.parties.site import Site, check_setup
from fedcomp.deployment.runs.site_run import Admitted
from fedcomp.deployment.trust import code
from fedcomp.deployment.trust.approvals import Approvals
from fedcomp.deployment.trust.certificates import SITE
from fedcomp.deployment.trust.kit import AUDIT_LOG, PLANS, Kit
from fedcomp.deployment.trust.plugins import load_protocols
from fedcomp.deployment.trust.policy import SitePolicy, check_data_name, parse_size
from fedcomp.deployment.workers.site_workers import SiteWorkers


def add_arguments(parser: argparse.ArgumentParser) -> None:
    serving.add_arguments(parser)
    add_data(
        parser, "register a file, or a database's URL#TABLE, under the name that plans use for it"
    )
    parser.add_argument(
        "--schema", metavar="FILE", help="with --check, read every column as this schema says"
    )
    parser.add_argument(
        "--show-plan",
        metavar="PLAN",
        help='print what a plan would do here, without joining: "last", the start of a received '
        "plan's fingerprint, or a file",
    )


def run(arguments: argparse.Namespace) -> None:
    paths = named_paths(arguments)
    if arguments.schema and not arguments.check:
        arguments.usage_error("--schema goes with --check: an analysis brings its own schema")
    serving.check_route(arguments)
    kit = Kit.load(arguments.kit, SITE)
    policy = kit.policy(SitePolicy)
    load_protocols(policy.protocols)
    if arguments.show_plan is not None:
        plan = review.find_plan(kit, arguments.show_plan)
        print(review.describe_plan(plan, policy, Approvals(kit.folder)))
        review.kept_plans(kit).note_shown(plan.digest.hex())
        return
    check_setup(kit, policy, paths)
    with serving.stopping_on_sigterm():
        for name in paths:
            open_data(name, paths, kit, policy)  # A wrong path is told at once.
        if arguments.check:
            serving.check_writable(kit.folder / AUDIT_LOG, kit.folder / PLANS)
            Approvals(kit.folder).all()
            serving.print_setup(kit, policy)
            for notice in [*kit.upgrade_notices(), *vetting.policy_notices(policy)]:
                print(f"Note: {notice}")
            _check_functions(policy)
            _check_methods(policy)
            for name, path in paths.items():
                print(f"Data: {name} is {printable(_shown(path))}")
            _check_data(paths, arguments.schema, kit, policy)
            return
        with Site(kit, policy, paths, serving.say, _admit_study) as site:
            site.audit.append(
                "registered", data={n: _shown(p, whole=True) for n, p in paths.items()}
            )
            serving.serve(site, arguments)


def _admit_study(*arguments: Any) -> Admitted:
    from fedcomp.approval.admission import admit  # A site may never need the analyses.

    return admit(*arguments)


def add_data(parser: argparse.ArgumentParser, about: str) -> None:
    parser.add_argument(
        "--data", action="extend", nargs="+", default=[], metavar="NAME=FILE", help=about
    )


def named_paths(arguments: argparse.Namespace) -> dict[str, str]:
    paths: dict[str, str] = {}
    for item in arguments.data:
        name, _, path = item.partition("=")
        if not name or not path:
            arguments.usage_error(f"--data takes NAME=FILE, not {item!r}")
        if (name := check_data_name(name)) in paths:
            arguments.usage_error(f"--data names {name} twice")
        paths[name] = os.path.expanduser(path)  # A shell leaves a tilde after "=" alone.
    return paths


def open_data(
    name: str, paths: Mapping[str, str], kit: Kit, policy: SitePolicy, tables: Iterable[str] = ()
) -> DataSource:
    """Opens one of the data sets that `--data` gives, with the other `tables` that it needs."""
    from fedcomp.tables import open_source

    for each in (names := [name, *tables]):
        if each not in paths:
            raise InvalidValueError(f"The study reads {each}: add --data {each}=FILE")
    return open_source(
        {"main": paths[name], **{each: paths[each] for each in names[1:]}},
        main="main",
        site=kit.name,
        min_rows=policy.min_rows_of_plans,
        columns=policy.columns,
    )


def _shown(path: str, whole: bool = False) -> str:
    from fedcomp.tables.database import is_url, without_secrets

    return os.path.abspath(path) if whole and not is_url(path) else without_secrets(path)


def _check_functions(policy: SitePolicy) -> None:
    """Imports each as a call would: in a worker, away from the keys."""
    workers = SiteWorkers(parse_size(policy.max_memory))
    with (
        contextlib.closing(workers),
        workers.for_python.reserved(code.installed_modules(policy.python_functions)),
    ):
        for function in policy.python_functions:
            try:
                version = code.version_of(code.modules_of(function))
                workers.for_python.check_function(function)
            except FedcompError as error:
                error.add_note(f"(while importing {function}, which is in python_functions)")
                raise
            print(f"Function: {function}, version {version[:12]}")


def _check_methods(policy: SitePolicy) -> None:
    for name in policy.methods:
        from fedcomp.analytics.methods.registry import load_method  # It loads the analyses.

        print(f"Method: {name}, of kind {printable(load_method(name).kind)}")


def _check_data(
    paths: dict[str, str], schema_file: str | None, kit: Kit, policy: SitePolicy
) -> None:
    """With no schema a column's problem is only a warning, as a study's schema may settle it."""
    from fedcomp.tables.inspection import inspect
    from fedcomp.tables.schema import read_document, schema_in
    from fedcomp.tables.spelling import name_key

    document, what = read_document(schema_file)
    schema, problems = schema_in(document, what), []
    # A study can label a column that it works out by a formula, and that no file has.
    derive = document.get("derive", {})
    formulas = {name_key(name) for name in derive if isinstance(derive[name], str)}
    for name in (name for name in paths if name not in schema.tables):
        found = inspect(open_data(name, paths, kit, policy, schema.tables), schema, kit.name)
        faults = [each for each in found.problems if name_key(each.column or "") not in formulas]
        fatal = [each for each in faults if schema_file or each.column is None]
        doubts = [*found.warnings, *(each for each in faults if each not in fatal)]
        for line in [*found.choices, *(f"Warning: {each.text}" for each in doubts)]:
            print(f"  {printable(line)}")
        problems += [each.text for each in fatal]
    if problems:
        raise FormatError(
            "\n".join([f"The data has {counted(len(problems), 'problem')}.", *problems])
        )
