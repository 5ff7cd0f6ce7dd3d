"""What an analysis returns."""

from __future__ import annotations

import copy
import functools
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import fedcomp as fc
from fedcomp.analytics.encoding import to_json
from fedcomp.analytics.engine.publishing import RESULTS_VERSION, STUDY
from fedcomp.analytics.engine.results import Outcome, StudyOutcome
from fedcomp.analytics.paper.layout import REHEARSAL, Layout
from fedcomp.analytics.paper.wording import Wording
from fedcomp.analytics.report import Document, Table, as_csv, as_html, as_text
from fedcomp.analytics.report.folder import model_file, save
from fedcomp.analytics.report.page import as_fragment
from fedcomp.core.files import replacing
from fedcomp.tables.schema import read_document

if TYPE_CHECKING:
    import pandas as pd


class Result(Mapping[str, Any]):
    """A mapping of plain values, the same as the command's JSON. Print it for its tables.

    All else is restored from that JSON, so saved results behave as a run's do. `outside` has the
    methods from outside fedcomp that it may hold, as "module:Class".
    """

    def __init__(self, content: Mapping[str, Any], outside: Sequence[str] = ()) -> None:
        self.content: dict[str, Any] = to_json(content)
        self._outside = outside
        self._wording: Wording | None = None

    @classmethod
    def load(cls, path: str | os.PathLike[str], outside: Sequence[str] = ()) -> Self:
        """Reads a results.json, or the folder that has one. It imports nothing that they name."""
        file = Path(path, "results.json") if Path(path).is_dir() else Path(path)
        try:
            content = json.loads(file.read_bytes())
            if content.get("format", RESULTS_VERSION) > RESULTS_VERSION:
                raise fc.FormatError(f"{file} is from a later fedcomp. Upgrade to read it.")
            header = content.get("record", {}).get("study", {}).get("study", {})
            if lacking := [name for name in header.get("methods", []) if name not in outside]:
                raise fc.InvalidValueError(
                    f"{file} needs the method {lacking[0]}, which is not fedcomp's own. If you "
                    "trust it, name the study file with --schema (in Python, pass `outside`)."
                )
            result = cls(content, outside)
            result._layout.page()
        except fc.FedcompError:
            raise
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise fc.FormatError(f"{file} does not hold fedcomp's results: {reason}.") from None
        return result

    def __getitem__(self, key: str) -> Any:
        return self.content[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self.content)

    def __len__(self) -> int:
        return len(self.content)

    @functools.cached_property
    def _layout(self) -> Layout:
        return Layout(self.content, self._outside, self._wording)

    def __getstate__(self) -> dict[str, Any]:
        # A layout holds functions, and is quickly made again.
        return {name: value for name, value in vars(self).items() if name != "_layout"}

    @property
    def outcome(self) -> Outcome | StudyOutcome:
        return self._layout.outcome

    @property
    def documents(self) -> dict[str, Document]:
        """Each analysis's tables and figures, by its name."""
        return self._layout.documents

    def relabelled(self, schema: Any) -> Self:
        """The same figures, with the titles, labels and formatting of another study file."""
        other = copy.copy(self)
        other._wording = Wording.of(read_document(schema)[0])
        return other

    def to_json(self) -> str:
        return json.dumps(self.content, indent=2, allow_nan=False)

    def to_text(self, warnings: bool = True) -> str:
        return as_text(self._layout.for_analyst(warnings))

    def to_html(self) -> str:
        return as_html(self._layout.page())

    def to_csv(self) -> str:
        """The tables, then their notes. No cell can start a formula in a spreadsheet."""
        return as_csv(self._layout.for_analyst())

    def to_frame(self, analysis: str | None = None) -> pd.DataFrame:
        """An analysis's main figures, unrounded. In a study of several, name the `analysis`."""
        import pandas as pd

        if analysis is None and len(self.documents) == 1:
            [analysis] = self.documents
        if analysis not in self.documents:
            raise fc.InvalidValueError(
                f"Name an analysis that has a result: {', '.join(self.documents)}."
            )
        document = self.documents[analysis]
        frame = pd.DataFrame(document.data) if document.data else _frame(document.tables[0])
        return frame.assign(rehearsal=True) if self.get("rehearsal") else frame

    def to_frames(self) -> dict[str, pd.DataFrame]:
        """Every table as the report prints it, by its caption."""
        return {table.caption: _frame(table) for table in self._layout.page().tables}

    def _models(self) -> dict[str, str]:
        from fedcomp.analytics.methods.validate import xgboost_file
        from fedcomp.analytics.methods.validate.tree_model import Ensemble

        outcome, mark = self.outcome, REHEARSAL if self.get("rehearsal") else ""
        named = outcome.analyses if isinstance(outcome, StudyOutcome) else {"boost": outcome}
        models = {
            n: getattr(e.body, "model", None) for n, e in named.items() if isinstance(e, Outcome)
        }
        return {
            n: xgboost_file.write(m, mark) for n, m in models.items() if isinstance(m, Ensemble)
        }

    def model_json(self, analysis: str | None = None) -> str:
        """What `boost` trained, in XGBoost's format. Of several models, name the `analysis`."""
        if not (models := self._models()):
            raise fc.InvalidValueError("This result has no model that `boost` trained.")
        if analysis is None and len(models) == 1:
            [analysis] = models
        if analysis not in models:
            raise fc.InvalidValueError(f"Name an analysis that has a model: {', '.join(models)}.")
        return models[analysis]

    def save_model(self, path: str | os.PathLike[str], analysis: str | None = None) -> None:
        """Writes `model_json`, for XGBoost's `load_model` or for `validate`."""
        if Path(path).suffix != ".json":
            raise fc.InvalidValueError("XGBoost reads JSON only from a name that ends in .json.")
        content = self.model_json(analysis).encode()
        with replacing(Path(path)) as file:
            file.write(content)

    def save(self, folder: str | os.PathLike[str]) -> list[Path]:
        """Writes the report, tables, figures and record of `Study.run()`, and lists the files."""
        if self.get("analysis") != STUDY:
            raise fc.InvalidValueError("save() is for a study's run(). Use to_html() or to_csv().")
        texts = {"report.html": self.to_html(), "results.json": f"{self.to_json()}\n"}
        for name, text in self._models().items():
            texts[model_file(name, texts)] = text
        return save(self._layout.paper, texts, self["record"], Path(folder))

    def __repr__(self) -> str:
        return self.to_text()

    def _repr_html_(self) -> str | None:
        """For a notebook. A subclass with a text of its own is shown as that."""
        is_own = type(self).to_text is not Result.to_text
        return None if is_own else as_fragment(self._layout.for_analyst())


def _frame(table: Table) -> pd.DataFrame:
    import pandas as pd

    return pd.DataFrame([*map(table.cells_of, table.rows)], columns=list(table.header))
