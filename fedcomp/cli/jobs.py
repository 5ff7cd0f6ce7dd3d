"""What `fedcomp run` and `fedcomp rehearse` do with a job's file."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedcomp.analytics.report import as_text
from fedcomp.cli.analysis import progress_bar
from fedcomp.core.formatting import printable
from fedcomp.jobs import results, running
from fedcomp.jobs.file import Job, is_job, read_job
from fedcomp.tables.schema import read_document


def is_job_file(path: Path) -> bool:
    return path.is_file() and is_job(read_document(path)[0])


def run(job: Job, files: Mapping[str, str], arguments: argparse.Namespace) -> int:
    for option in ("only", "data", "min_clients", "min_rows", "min_cell"):
        if getattr(arguments, option):
            arguments.usage_error(f"--{option.replace('_', '-')} is for a study, and not a job")
    with progress_bar() as progress:
        content = running.run_job(
            job,
            Path(arguments.schema).parent,
            arguments.out,
            kit=arguments.kit,
            files=files,
            sums=arguments.sums,
            progress=progress,
        )
    _show(content, arguments)
    return 0


def rehearse(arguments: argparse.Namespace) -> None:
    path, options = Path(arguments.study), {"seed": arguments.seed, "rows": arguments.rows}
    with progress_bar() as progress:
        content = running.rehearse(
            read_job(path), path.parent, arguments.out, progress=progress, **options
        )
    _show(content, arguments)


def _show(content: Mapping[str, Any], arguments: argparse.Namespace) -> None:
    print(json.dumps(content, indent=2) if arguments.json else as_text(results.summary(content)))
    names = ", ".join([results.FILE, *(each["file"] for each in content["models"])])
    print(printable(f"Written in {arguments.out}: {names}"), file=sys.stderr)
