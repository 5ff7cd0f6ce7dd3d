"""From the figures that the sites signed to the JSON that the analyst gets."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from fedcomp.analytics import encoding
from fedcomp.analytics.engine.planning import Planned
from fedcomp.analytics.engine.results import Outcome, Sample, StudyOutcome, Withheld
from fedcomp.analytics.engine.run import FIGURES_VERSION, Ran
from fedcomp.analytics.methods.registry import method_class
from fedcomp.analytics.notices import Notice
from fedcomp.core.errors import FormatError

STUDY = "run"
RESULTS_VERSION = 2
# What stands beside a method's own figures, and could be taken for one of them.
_AROUND = {*attrs.fields_dict(Sample), "title", "format", "rehearsal"}


def restore(content: Mapping[str, Any], outside: Sequence[str] = ()) -> Outcome | StudyOutcome:
    """Takes signed figures, or a result's JSON of this release or an earlier one."""
    if content.get("analysis", STUDY) != STUDY:
        return _analysis(content, outside)
    analyses = {
        name: _analysis(each, outside) if "analysis" in each else encoding.from_json(Withheld, each)
        for name, each in content["analyses"].items()
    }
    return attrs.evolve(encoding.from_json(StudyOutcome, content), analyses=analyses)


def _analysis(content: Mapping[str, Any], outside: Sequence[str]) -> Outcome:
    outcome = encoding.from_json(Outcome, content)
    own = {key: value for key, value in content.items() if key not in _AROUND}
    result_type = method_class(outcome.analysis, outside).result_type
    return attrs.evolve(outcome, body=encoding.from_json(result_type, own))


def outcome_of(figures: bytes, outside: Sequence[str] = ()) -> StudyOutcome:
    """Derives the p-values and intervals."""
    content = json.loads(figures)
    if content.get("version") != FIGURES_VERSION:
        raise FormatError(
            "The sites' figures are of another version. Upgrade fedcomp to read them."
        )
    outcome = restore(content, outside)
    assert isinstance(outcome, StudyOutcome)
    return encoding.derived(outcome)


def content_of(outcome: StudyOutcome) -> dict[str, Any]:
    """All of a study's JSON that follows from its figures."""
    content: dict[str, Any] = {"analysis": STUDY, "format": RESULTS_VERSION}
    content |= encoding.to_json(outcome)
    content["warnings"] = [*map(str, outcome.notices)]
    for name, own in outcome.analyses.items():
        if isinstance(own, Withheld):
            content["warnings"].append(f"{name} is withheld. {own.withheld}")
        else:
            content["analyses"][name]["warnings"] = [*map(str, own.notices)]
            content["warnings"] += [f"{name}: {notice}" for notice in own.notices]
    return content


def with_notices(outcome: StudyOutcome, notices: Sequence[Notice]) -> StudyOutcome:
    return attrs.evolve(outcome, notices=[*dict.fromkeys([*notices, *outcome.notices])])


def who_saw_what(
    analyses: Sequence[Planned], ran: Ran, *, names_were_shared: bool
) -> dict[str, Any]:
    """The analyses share their sums, so the calls and uploads are those of the whole study."""
    server = [
        "The results, and no total behind them.",
        "How many sums there were, and their lengths.",
    ]
    if names_were_shared:
        server.append("In the clear: sites' column names and types, and their common categories.")
    if any(planned.shows_sites for planned in analyses):
        server.append("Through what is given by site: some of each site's own figures.")
    kinds = (kind.reveals for planned in analyses for kind in planned.declaration.queries)
    assumptions = [
        "At least one key holder is honest, and no site helps the server.",
        "The server follows the protocol, unless every site requires approval of the study.",
    ]
    if ran.signed is None:
        assumptions.append(
            "This run simulated every party in one process, which read all the files."
        )
    return {
        "server": server,
        "sites": ["The study.", f"Totals over the sites: {'; '.join(dict.fromkeys(kinds))}."],
        "keyholder": ["Sums under a random mask, which tell it nothing."],
        "assumptions": assumptions,
        "calls": ran.calls,
        "uploads": ran.uploads,
        "uploads_in_the_clear": ran.uploads_in_the_clear,
        "names_in_the_clear": names_were_shared,
        "upload_bytes": ran.upload_bytes,
    }
