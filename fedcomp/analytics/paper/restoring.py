"""From a result's JSON, of this release or an earlier one, to its typed outcome."""

from __future__ import annotations

import importlib
import types
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import attrs

import fedcomp as fc
from fedcomp.analytics.encoding import from_json
from fedcomp.analytics.engine.results import Outcome, Sample, StudyOutcome, Withheld

Content: TypeAlias = Mapping[str, Any]

STUDY = "run"
# What stands beside a method's own figures, and could be taken for one of them.
_AROUND = {*attrs.fields_dict(Sample), "title", "format", "rehearsal"}


def method_class(kind: str, outside: Sequence[Any] = ()) -> Any:
    names = {"stats": "Summary", "regress": "Regression", "survival": "Curves", "count": "Counted"}
    if kind not in names:
        raise fc.InvalidValueError(f"{kind} is not a kind of analysis.")
    module = importlib.import_module(f"fedcomp.analytics.methods.{kind}.document")
    return types.SimpleNamespace(result_type=getattr(module, names[kind]), **vars(module))


def restore(content: Content, outside: Sequence[Any] = ()) -> Outcome | StudyOutcome:
    if content["analysis"] != STUDY:
        return _analysis(content, outside)
    analyses = {
        name: from_json(Withheld, each) if "analysis" not in each else _analysis(each, outside)
        for name, each in content["analyses"].items()
    }
    return attrs.evolve(from_json(StudyOutcome, content), analyses=analyses)


def _analysis(content: Content, outside: Sequence[Any]) -> Outcome:
    outcome = from_json(Outcome, content)
    own = {key: value for key, value in content.items() if key not in _AROUND}
    result_type = method_class(outcome.analysis, outside).result_type
    return attrs.evolve(outcome, body=from_json(result_type, own))
