"""The sites of a study, and the analyses that run on them."""

from __future__ import annotations

import copy
import datetime
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import attrs

import fedcomp as fc
from fedcomp.analytics import encoding
from fedcomp.analytics.engine import publishing
from fedcomp.analytics.engine.local import name_sites
from fedcomp.analytics.engine.planning import SINGLE
from fedcomp.analytics.engine.results import Outcome
from fedcomp.analytics.engine.session import Published, Session, Settings, visiting
from fedcomp.analytics.methods import registry
from fedcomp.analytics.methods.interface import Method
from fedcomp.analytics.methods.options import option_of
from fedcomp.analytics.result import Result
from fedcomp.analytics.rules.limits import MIN_CLIENTS
from fedcomp.analytics.study import attachments
from fedcomp.analytics.study.file import Header, load_study_file
from fedcomp.core.formatting import counted
from fedcomp.tables import open_source
from fedcomp.tables.source import TableSource

# The modules for models and hidden values load pandas, so each is imported where it is used.
if TYPE_CHECKING:
    from fedcomp.analytics.hidden.quantising import QuantisedModel
    from fedcomp.analytics.hidden.visit import Concealed

_DATA, _MODEL, _TREES = "table", "model.onnx", "model.json"
# A level's name is shared only if so many of a site's patients have it.
_ROWS_TO_NAME_A_LEVEL = 2


def _checked_limits(**limits: int | None) -> dict[str, int]:
    for name, value in limits.items():
        if value is not None and (type(value) is not int or value < 1):
            raise fc.InvalidValueError(f"{name} is a whole number, at least 1.")
    return {name: value for name, value in limits.items() if value is not None}


class ValidationResult(Result):
    """`quantised` is kept out of the mapping, so that no report holds the hidden model."""

    quantised: QuantisedModel | None = None


class Study:
    """`sites` is a list of files or DataFrames, or a dict of them by site name.

    A site with several tables is a folder, or a dict of them by their names.

    Every analysis runs encrypted, with all the parties simulated in this process. `schema` is a
    schema or a study file. A limit that is not given is the study file's, or else the default.
    `progress` is told how far the work has come.
    """

    def __init__(
        self,
        sites: Sequence[Any] | Mapping[str, Any],
        *,
        schema: Any = None,
        min_clients: int | None = None,
        min_rows: int | None = None,
        min_cell: int | None = None,
        sums: str | None = None,
        progress: Callable[[str], None] = lambda _: None,
    ) -> None:
        self._file = load_study_file(schema)
        header, named = self._file.header or Header(), name_sites(sites)
        limits = _checked_limits(min_clients=min_clients, min_cell=min_cell)
        least_rows = _checked_limits(min_rows=min_rows).get("min_rows", _ROWS_TO_NAME_A_LEVEL)
        sources = {}
        for site, data in named.items():
            if not isinstance(
                source := open_source(data, main=header.data, site=site, min_rows=least_rows),
                TableSource,
            ):
                raise fc.InvalidValueError(f"{data} holds arrays, and an analysis needs a table.")
            sources[site] = source
        if header.sites not in (None, tuple(sorted(named))):
            raise fc.CohortError(
                f"The study's sites are {', '.join(header.sites or ())}, but the files are "
                f"those of {', '.join(sorted(named))}. Name each file's site, as in SITE=FILE."
            )
        if len(named) < (least := min_clients or header.min_clients or MIN_CLIENTS):
            raise fc.CohortError(
                f"A result needs at least {least} sites (min_clients), one file each, so that it "
                f"shows no site's own figures. This has {counted(len(named), 'site')}."
            )
        self._settings = Settings(
            header.data or _DATA, limits, sums, progress, sources, min_rows or 1
        )

    @classmethod
    def remote(
        cls,
        kit: str | os.PathLike[str],
        data: str | None = None,
        *,
        schema: Any = None,
        min_clients: int | None = None,
        min_cell: int | None = None,
        sums: str | None = None,
        progress: Callable[[str], None] = lambda _: None,
    ) -> Self:
        """A study of the tables that a deployment's sites have registered as `data`."""
        study = cls.__new__(cls)
        study._file = load_study_file(schema)
        if not (data := data or (study._file.header or Header()).data):
            raise fc.InvalidValueError("Name the sites' table, with --data or `data` in [study].")
        limits = _checked_limits(min_clients=min_clients, min_cell=min_cell)
        study._settings = Settings(data, limits, sums, progress, kit=kit)
        return study

    def analyse(self, method: Method[Any]) -> Result:
        """Runs one analysis, as a study of its own."""
        if method.kind == "count" and getattr(method, "hide_threshold", False):
            from fedcomp.analytics.hidden import threshold

            return Result(self._hiding(threshold.count, method))
        with visiting(self._settings) as session:
            published = self._run_one(session, method)
        return Result(_single(session, published), published.plan.header.methods)

    def _hiding(self, work: Callable[..., Concealed], *arguments: Any) -> dict[str, Any]:
        with visiting(self._settings) as session:
            concealed = work(session, self._file, *arguments)
        return concealed.told(_single(session, concealed.published))

    def _run_one(self, session: Session, method: Method[Any]) -> Published:
        outside = [] if method.kind in registry.BUILT_IN else [registry.import_name(type(method))]
        return session.run(session.plan(self._file, {SINGLE: registry.to_table(method)}, outside))

    def _built_in(self, kind: str, **options: Any) -> Result:
        return self.analyse(registry.method_class(kind)(**options))

    def stats(self, columns: Sequence[str] | None = None, **options: Any) -> Result:
        """Describes `columns`, or all of them. The options are those of `fedcomp stats`."""
        return self._built_in("stats", columns=columns, **options)

    def regress(
        self, label: str | None = None, features: Sequence[str] = (), **options: Any
    ) -> Result:
        """Fits a model, given as a formula or by a label and features. See `fedcomp regress`."""
        if options.get("formula") is None and not len(features) and "~" in (label or ""):
            options["formula"], label = label, None
        return self._built_in("regress", label=label, features=features, **options)

    def survival(self, time: str, event: str, **options: Any) -> Result:
        """Kaplan-Meier curves, and the log-rank test. See `fedcomp survival`."""
        return self._built_in("survival", time=time, event=event, **options)

    def count(self, where: str, **options: Any) -> Result:
        """Counts the rows that meet a condition."""
        return self._built_in("count", where=where, **options)

    def boost(
        self,
        label: str,
        features: Sequence[str],
        *,
        trees: int = 100,
        depth: int = 3,
        rate: float = 0.1,
        **options: Any,
    ) -> Result:
        """Trains gradient-boosted trees. See docs/prediction.md."""
        sizes = {"trees": trees, "depth": depth, "rate": rate}
        return self._built_in("boost", label=label, features=features, **sizes, **options)

    def validate(
        self,
        model: Any,
        label: str,
        features: Sequence[str] | None = None,
        *,
        hide_model: bool = False,
        auc_cuts: int = 0,
        sample: Any = None,
        **options: Any,
    ) -> Result:
        """Scores a fitted model, a model's file or a result of `boost`. See docs/prediction.md."""
        from fedcomp.analytics.estimators.converting import to_onnx
        from fedcomp.analytics.estimators.fitted import Fitted
        from fedcomp.analytics.hidden.validation import HiddenValidation

        if auc_cuts and not hide_model:
            raise fc.InvalidValueError("auc_cuts is only for hide_model=True.")
        if hide_model:
            where = options.pop("where", None)
            if options or isinstance(model, (str, os.PathLike, Result)):
                raise fc.InvalidValueError(f"hide_model takes no {min(options, default='file')}.")
            hidden = HiddenValidation(Fitted(model, features), auc_cuts, sample)
            result = ValidationResult(self._hiding(hidden.run, label, where))
            result.quantised = hidden.quantised
            return result
        if isinstance(model, (str, os.PathLike)):
            name = os.path.basename(model)
            packed = attachments.read(Path(model))
            options["features"] = () if features is None else features
        elif trees := _trees_in(model):
            name, packed = _TREES, attachments.pack(trees, "The model")
            options["features"] = () if features is None else features
        else:
            name, content = _MODEL, to_onnx(Fitted(model, features), sample)
            packed = attachments.pack(content, "The model")
        document = {**self._file.document, attachments.KEY: {name: packed}}
        study = copy.copy(self)
        study._file = attrs.evolve(self._file, document=document)
        return study._built_in("validate", model=name, label=label, **options)

    def check(self) -> Result:
        """Finds where the sites' tables disagree, and drafts a schema."""
        from fedcomp.analytics.checking import check

        settings = self._settings
        if settings.sources:  # Whoever has the files may look at a few rows.
            settings = attrs.evolve(settings, limits={**settings.limits, "min_cell": 1})
        with visiting(settings) as session:
            return check(session, self._file.site_schema())

    def run(self, only: Sequence[str] | None = None) -> Result:
        """Runs the study file's analyses, and gives all their results or `only` some."""
        analyses = self._file.analyses
        if not analyses:
            raise fc.InvalidValueError("The study file has no [analyses.NAME] table to run.")
        if unknown := [name for name in only or () if name not in analyses]:
            raise fc.InvalidValueError(
                f"The study has no analysis {unknown[0]!r}. It has: {', '.join(analyses)}."
            )
        with visiting(self._settings) as session:
            published = session.run(
                session.plan(self._file, analyses), only and [*dict.fromkeys(only)]
            )
        content, plan = publishing.content_of(published.outcome), published.plan
        for name, own in published.outcome.analyses.items():
            if isinstance(own, Outcome):
                content["analyses"][name] |= _circumstances(session, published, [name])
        content |= _circumstances(session, published, [*published.outcome.analyses])
        content["record"] = {
            "date": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
            "version": fc.__version__,
            "digest": plan.digest,
            "sites": plan.sites,
            "study": self._file.document,
        }
        return Result(content | _signatures(published), plan.header.methods)


def _trees_in(model: Any) -> bytes | None:
    """The file of a result of `boost`, or of an XGBoost model that was loaded from one."""
    from fedcomp.analytics.methods.validate.xgboost_file import ATTRIBUTE

    if isinstance(model, Result):
        return model.model_json().encode()
    booster = model.get_booster() if getattr(model, "_Booster", None) is not None else model
    is_boosts = hasattr(booster, "save_raw") and booster.attr(ATTRIBUTE)
    return bytes(booster.save_raw("json")) if is_boosts else None


def _circumstances(session: Session, published: Published, names: Sequence[str]) -> dict[str, Any]:
    plan, shared = published.plan, session.names_were_shared
    analyses = [plan.analyses[name] for name in names]
    return {
        "rules": {**attrs.asdict(plan.limits), "min_rows": session.settings.min_rows},
        "who_saw_what": publishing.who_saw_what(analyses, published.ran, names_were_shared=shared),
    }


def _signatures(published: Published) -> dict[str, Any]:
    ran = published.ran
    return {"signed": {**ran.signed, "figures": ran.figures.decode()}} if ran.signed else {}


def _single(session: Session, published: Published) -> dict[str, Any]:
    outcome, method = published.single(), published.plan.analyses[SINGLE].method
    left_out = sorted([*outcome.sites_left_out, *session.left_out])
    cosmetic = [field.name for field in attrs.fields(type(method)) if option_of(field).cosmetic]
    return {
        **encoding.to_json(attrs.evolve(outcome, sites_left_out=left_out)),
        "warnings": [*map(str, outcome.notices)],
        "options": {name: getattr(method, name) for name in cosmetic},
        **_circumstances(session, published, [SINGLE]),
        **_signatures(published),
    }
