"""Checks saved results: the sites' signatures, and that all else follows from what they signed."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from fedcomp.analytics import encoding
from fedcomp.analytics.engine import publishing
from fedcomp.analytics.engine.planning import StudyPlan, plan_study
from fedcomp.analytics.engine.results import Outcome, StudyOutcome
from fedcomp.analytics.study import attachments
from fedcomp.core.errors import CryptoError, FormatError
from fedcomp.deployment.runs import signatures
from fedcomp.deployment.trust.roster import Roster
from fedcomp.jobs.file import parse_job
from fedcomp.jobs.results import check_model

# The last digits of a p-value or an interval differ between machines.
_TOLERANCE = 1e-9
_ANALYSTS_OWN = ("signed", "record", "who_saw_what", "options")
# The analyst's side adds its own items to these lists.
_ADDED_TO = ("notices", "warnings", "sites_left_out")
_NEVER_DRAFTED = ("include", "derive", "analyses")


def verify_results(
    content: Mapping[str, Any], roster: Roster, methods: Sequence[str] = ()
) -> signatures.Statement:
    """Only the outside `methods` that are listed are imported."""
    figures, statement = _signed(content, roster)
    plan = plan_study(json.loads(statement.request)["study"], methods)
    outcome = publishing.outcome_of(figures, methods)
    if not statement.sites == plan.sites == tuple(outcome.sites):
        raise CryptoError("The sites that signed are not those of the study.")
    _check_unchanged(_edits(content, outcome, plan))
    return statement


def verify_job(content: Mapping[str, Any], folder: Path, roster: Roster) -> signatures.Statement:
    """`folder` has the models. The job's code is not run."""
    figures, statement = _signed(content, roster)
    expected, job = json.loads(figures), parse_job(json.loads(statement.request).get("job", {}))
    if (statement.study, statement.sites) != (job.digest, job.sites):
        raise CryptoError("The sites that signed are not those of the job.")
    found = {key: value for key, value in content.items() if key != "signed"}
    _check_unchanged(_differences(expected, found, ""))
    for listed in expected["models"]:
        check_model(folder, listed)
    return statement


def _signed(content: Mapping[str, Any], roster: Roster) -> tuple[bytes, signatures.Statement]:
    if "signed" not in content:
        raise CryptoError("These results have no signatures. Only those of real sites have them.")
    match content["signed"]:
        case {"figures": str(text), **signed}:
            figures = text.encode(errors="replace")
            return figures, signatures.verify(figures, signed, roster)
    raise FormatError("The record of the signatures is damaged.")


def _check_unchanged(differences: Iterator[str]) -> None:
    if difference := next(differences, None):
        raise CryptoError(f"The results were changed after the sites signed them: {difference}.")


def _edits(content: Mapping[str, Any], outcome: StudyOutcome, plan: StudyPlan) -> Iterator[str]:
    rules, found = {**encoding.to_json(plan.limits), "min_rows": None}, _without_own(content)
    if content["analysis"] == publishing.STUDY:
        expected = publishing.content_of(outcome)
        for own in expected["analyses"].values():
            if "analysis" in own:
                own["rules"] = rules
        found["analyses"] = {name: _without_own(own) for name, own in found["analyses"].items()}
        yield from _edits_of_record(content["record"], plan)
    else:
        first = next(iter(outcome.analyses.values()))
        notices = first.notices if isinstance(first, Outcome) else []
        expected = {**encoding.to_json(first), "warnings": [*map(str, notices)]}
    for key in expected.keys() & found.keys() & {*_ADDED_TO}:
        if all(item in found[key] for item in expected[key]):
            found[key] = expected[key]
    yield from _differences({**expected, "rules": rules}, found, "")


def _without_own(content: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in content.items() if key not in _ANALYSTS_OWN}


def _edits_of_record(record: Mapping[str, Any], plan: StudyPlan) -> Iterator[str]:
    """The sites ran the study file as it was completed: by options, and by drafting its columns."""
    written, ran = record.get("study", {}), plan.document
    keys = {*written, *ran} - {"study", attachments.KEY} if "study" in written else _NEVER_DRAFTED
    for key in sorted(keys):
        yield from _differences(ran.get(key), written.get(key), f"record.study.{key}")
    yield from _differences(plan.title, written.get("study", {}).get("title"), "record.study")
    yield from _differences(plan.digest, record.get("digest"), "record.digest")
    yield from _differences([*plan.sites], record.get("sites"), "record.sites")


def _differences(expected: Any, found: Any, place: str) -> Iterator[str]:
    if isinstance(expected, dict) and isinstance(found, dict):
        for key in {**expected, **found}:
            inner = f"{place}.{key}".removeprefix(".")
            if key in expected and key in found:
                yield from _differences(expected[key], found[key], inner)
            else:
                yield f"{inner} was {'added' if key in found else 'removed'}"
        # Order has meaning: the rows of `covariance`, for one, are in the order of `terms`.
        if place.partition(".")[0] not in ("", "record") and [*expected] != [*found]:
            yield f"the keys of {place} are in another order"
    elif isinstance(expected, list) and isinstance(found, list) and len(expected) == len(found):
        for index, pair in enumerate(zip(expected, found, strict=True)):
            yield from _differences(*pair, f"{place}[{index}]")
    elif isinstance(expected, float) and isinstance(found, (int, float)):
        if not math.isclose(expected, found, rel_tol=_TOLERANCE):
            yield f"{place} should be {expected}"
    elif expected != found:
        yield f"{place} should be {json.dumps(expected)[:200]}"
