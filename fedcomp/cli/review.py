"""`fedcomp review KIT`, or `fedcomp review KIT STUDY --data NAME=FILE [--report PAGE.html]`."""

from __future__ import annotations

import argparse
from pathlib import Path

from fedcomp.analytics.report import as_html, as_text
from fedcomp.approval import received
from fedcomp.approval.checks import Proposal, kind_of, tables_of
from fedcomp.approval.job_review import review_job
from fedcomp.approval.review import review
from fedcomp.approval.waiting import waiting
from fedcomp.cli.analysis import write_whole
from fedcomp.cli.site import add_data, named_paths, open_data
from fedcomp.core.sources import DataSource
from fedcomp.deployment.trust.certificates import SITE
from fedcomp.deployment.trust.kit import Kit
from fedcomp.deployment.trust.policy import SitePolicy
from fedcomp.jobs.file import Job


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kit", metavar="KIT", type=Path, help="the site's kit; it may be running")
    parser.add_argument(
        "study",
        metavar="STUDY",
        nargs="?",
        help='a study or job file, the start of a received one\'s fingerprint, or "last" (default: '
        "list those that wait for review)",
    )
    add_data(parser, "the table that the study reads, as the site registers it")
    parser.add_argument(
        "--report", type=Path, metavar="PAGE.html", help="also write the review as one web page"
    )


def run(arguments: argparse.Namespace) -> int:
    paths, page = named_paths(arguments), arguments.report
    if page is not None:
        if arguments.study is None:
            arguments.usage_error("--report is for the review of one study")
        inputs = [Path(name).resolve() for name in (arguments.study, *paths.values())]
        if page.suffix.lower() not in (".html", ".htm") or page.resolve() in inputs:
            arguments.usage_error("--report takes a name that ends in .html, and is no input's")
    kit = Kit.load(arguments.kit, SITE)
    policy = kit.policy(SitePolicy)
    if arguments.study is None:

        def if_given(study: Proposal) -> DataSource | None:
            name, tables = str(study.data), tables_of(study)
            is_given = paths.keys() >= {name, *tables}
            return open_data(name, paths, kit, policy, tables) if is_given else None

        print(as_text(waiting(kit, policy, if_given)))
        return 0
    study = received.find(kit, policy, arguments.study)
    if study.data not in paths:
        arguments.usage_error(
            f"the {kind_of(study)} reads {study.data}: add --data {study.data}=FILE"
        )
    source = open_data(str(study.data), paths, kit, policy, tables_of(study))
    if isinstance(study, Job):
        found = review_job(study, kit, policy, source)
    else:
        found = review(study, kit, policy, source)
    print(as_text(found.document))
    received.kept_studies(kit).note_shown(study.digest)
    if page is not None:
        write_whole(page, as_html(found.document))
    return 0 if found.can_approve else 1
