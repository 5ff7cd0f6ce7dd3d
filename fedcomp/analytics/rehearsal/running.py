"""A rehearsal from start to end, and the mistakes that it shows."""

from __future__ import annotations

import hashlib
import json
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import attrs

from fedcomp.analytics.api import Study
from fedcomp.analytics.engine.planning import StudyPlan
from fedcomp.analytics.rehearsal import reading
from fedcomp.analytics.rehearsal.cohort import make_up
from fedcomp.analytics.rehearsal.dictionary import dictionary
from fedcomp.analytics.rehearsal.files import Files, files_of
from fedcomp.analytics.report import Document, as_csv, as_excel, as_html
from fedcomp.analytics.report.folder import OUTPUT_NAME, check_folder
from fedcomp.analytics.result import Result
from fedcomp.analytics.study.file import StudyFile, load_study_file
from fedcomp.core.errors import FedcompError, InvalidValueError, MissingExtraError
from fedcomp.core.extras import require_extra
from fedcomp.core.files import replacing

DATA = "data"
# It has a digest of each file that a rehearsal wrote beside its results.
MANIFEST, MANIFEST_VERSION = "rehearsal.json", 1


@attrs.frozen(eq=False)
class Rehearsal:
    """`mistakes` would stop an analysis, and `slips` only look wrong."""

    result: Result
    dictionary: Document
    mistakes: list[str]
    slips: list[str]
    written: list[Path]


def rehearse(
    study: Any,
    out: str | Path,
    *,
    seed: int = 0,
    rows: int | None = None,
    progress: Callable[[str], None] = lambda _: None,
) -> Rehearsal:
    """Makes up about `rows` patients for each site in `out`/data, and runs the study on them."""
    file, folder = load_study_file(study), Path(out)
    plan = reading.plan_alone(file)
    progress("making up the files")
    cohort = make_up(plan, seed, rows)
    files, described = files_of(plan, cohort), dictionary(plan, cohort.survey)
    contents = {DATA / path: content for path, content in files.contents.items()}
    contents |= _forms_of(described)
    _replace_own(folder, contents)
    result = _run(file, files, folder / DATA, progress=progress)
    written = [*(folder / path for path in contents), *result.save(folder)]
    return Rehearsal(
        result, described, _mistakes(cohort.mistakes, result), reading.slips(plan), written
    )


def findings(plan: StudyPlan) -> list[str]:
    """What `rehearse` would say of a study's file, with nothing kept. For a site's review."""
    try:
        cohort = make_up(reading.plan_alone(plan.file), seed=0)
        files = files_of(plan, cohort)
        with tempfile.TemporaryDirectory() as name:
            _write(Path(name), files.contents)
            mistakes = _mistakes(cohort.mistakes, _run(plan.file, files, Path(name), sums="masks"))
    except FedcompError as error:
        mistakes = [error.message]
    return [*mistakes, *reading.slips(plan)]


def _run(file: StudyFile, files: Files, folder: Path, **options: Any) -> Result:
    sites = {site: folder / path for site, path in files.sites.items()}
    result = Study(sites, schema=file, **options).run()
    analyses = {name: {**own, "rehearsal": True} for name, own in result["analyses"].items()}
    content = {"rehearsal": True, **result.content, "analyses": analyses}
    content["record"] = {"rehearsal": True, **content["record"]}
    return Result(content, file.header.methods if file.header else ())


def _mistakes(impossible: list[str], result: Result) -> list[str]:
    """An analysis that has no patients is told of once, by its cause."""
    if any(not text.startswith("analyses.") for text in impossible):
        return impossible
    return impossible + [
        f"analyses.{name}: {own['withheld']}"
        for name, own in result["analyses"].items()
        if "withheld" in own and not any(t.startswith(f"analyses.{name}: ") for t in impossible)
    ]


def _forms_of(document: Document) -> dict[Path, bytes]:
    forms = {"html": as_html(document).encode(), "csv": as_csv(document).encode("utf-8-sig")}
    try:
        require_extra("office", "xlsxwriter", "A workbook")
    except MissingExtraError:
        pass  # Saving the results says so.
    else:
        forms["xlsx"] = as_excel(document)
    return {Path(f"dictionary.{suffix}"): content for suffix, content in forms.items()}


def _write(folder: Path, contents: Mapping[Path, bytes]) -> None:
    for path, content in contents.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        with replacing(folder / path) as file:
            file.write(content)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _json_in(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _replace_own(folder: Path, contents: Mapping[Path, bytes]) -> None:
    """Replaces or removes only what a rehearsal wrote, and nobody has changed since."""
    earlier = _json_in(folder / MANIFEST).get("files", {})
    present = [*(folder / DATA).rglob("*"), *(folder / path for path in contents)]
    present = sorted({p for p in present if p.is_symlink() or (p.exists() and not p.is_dir())})
    strangers = [
        path
        for path in present
        if not path.name.startswith(".")
        and (
            path.is_symlink()
            or _digest(path.read_bytes())
            not in earlier.get(path.relative_to(folder).as_posix(), ())
        )
    ]
    if not _json_in(folder / "results.json").get("rehearsal"):
        strangers += [path for path in sorted(folder.glob("*")) if OUTPUT_NAME.fullmatch(path.name)]
    if (folder / MANIFEST).exists() and not earlier:
        strangers.append(folder / MANIFEST)
    if strangers:
        raise InvalidValueError(
            f"{strangers[0]} is not as a rehearsal wrote it, so it may be real, and nothing was "
            "written. Give the rehearsal a folder of its own."
        )
    check_folder(folder)
    digests = {path.as_posix(): [_digest(content)] for path, content in contents.items()}

    def record(files: Mapping[str, list[str]]) -> None:
        text = json.dumps({"format": MANIFEST_VERSION, "files": files}, indent=2)
        _write(folder, {Path(MANIFEST): f"{text}\n".encode()})

    # If it is interrupted, the next rehearsal knows both the old files and the new.
    record({name: [*earlier.get(name, ()), *digests.get(name, ())] for name in earlier | digests})
    for path in (path for path in present if not path.name.startswith(".")):
        path.unlink()
    for path in sorted((folder / DATA).glob("*/")):
        if not any(path.iterdir()):
            path.rmdir()
    _write(folder, contents)
    record(digests)
