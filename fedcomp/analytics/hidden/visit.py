"""A public study of the rows, and then one federated call on them with a value that stays here."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

import fedcomp as fc
from fedcomp.analytics import encoding
from fedcomp.analytics.engine.planning import SINGLE
from fedcomp.analytics.engine.session import Published, Session
from fedcomp.analytics.methods import registry
from fedcomp.analytics.methods.interface import Method
from fedcomp.analytics.notices import Notice
from fedcomp.analytics.study.file import StudyFile
from fedcomp.expressions.nodes import Node
from fedcomp.tables.view import View

_ROWS_STEP = 100


@attrs.frozen(eq=False)
class Concealed:
    """`seen` has what each party learned beyond the public study."""

    published: Published
    seen: Mapping[str, Sequence[str]]

    def told(self, content: Mapping[str, Any]) -> dict[str, Any]:
        """Completes the `who_saw_what` of a result."""
        saw = dict(content["who_saw_what"])
        saw["server"] = saw["server"][1:]  # Here it does see totals behind the results.
        saw |= {party: [*saw[party], *lines] for party, lines in self.seen.items()}
        return {**content, "who_saw_what": saw}


def rows_type(columns: int) -> fc.FederatedType:
    return fc.FederatedType(fc.TensorType(np.float64, [None, columns]), fc.CLIENTS)


class Visit:
    """Making one runs the `survey`, which is also what holds the analyst to the sites' limits."""

    def __init__(self, session: Session, file: StudyFile, survey: Method[Any]) -> None:
        if file.header is not None:
            raise fc.InvalidValueError(
                "A study with a [study] table states all that it asks, so it hides no threshold "
                "or model."
            )
        self._session = session
        self.plan = session.plan(file, {SINGLE: registry.to_table(survey)})
        self.planned = self.plan.analyses[SINGLE]
        self._published = session.run(self.plan)
        self.outcome, self._ran = self._published.single(), self._published.ran
        self.rows = self.outcome.sample.rows
        # The sites see a limit on the rows, so it is rounded.
        self.most_rows = -(-self.rows // _ROWS_STEP) * _ROWS_STEP

    def call(self, computation: Any, terms: Sequence[Node], *arguments: Any, **policy: Any) -> Any:
        """The computation's first argument is each site's matrix of the `terms`."""
        settings = self._session.settings
        settings.progress("computing with what stays at the server")
        view = View(self.plan.schema, (*self.plan.criteria, self.planned.where), tuple(terms))
        data = fc.SiteData(settings.data, view=view.to_json(), sites=self.outcome.sites)
        if settings.sums:
            policy["sums"] = settings.sums
        encryption = fc.Encryption(min_clients=len(self.outcome.sites), **policy)
        with self._session.context(fc.fhe_pipeline(encryption)), fc.record() as transcript:
            result = computation(data, *arguments)
        uploads, ran = [message for message in transcript if message.is_upload], self._ran
        self._ran = attrs.evolve(
            ran,
            calls=ran.calls + 1,
            uploads=ran.uploads + len(uploads),
            upload_bytes=ran.upload_bytes + sum(message.nbytes for message in uploads),
            uploads_in_the_clear=ran.uploads_in_the_clear + sum(not m.encrypted for m in uploads),
        )
        return result

    def require_same_rows(self, rows: int) -> None:
        if rows != self.rows:
            raise fc.CohortError("A site's data changed during the analysis. Run it again.")

    def is_thin(self, rows: int) -> bool:
        """Whether so many rows could be those of too few patients."""
        return self.plan.limits.is_thin(int(self.patients_in(rows)))

    def patients_in(self, rows: Any) -> Any:
        """The fewest that so many rows can have."""
        return -(-rows // self.outcome.body.most_rows)

    def finish(
        self, seen: Mapping[str, Sequence[str]], notices: Sequence[Notice], **changes: Any
    ) -> Concealed:
        """Puts the analysis in the survey's place. The sites have not signed it."""
        own = attrs.evolve(self.outcome, notices=[*self.outcome.notices, *notices], **changes)
        study = attrs.evolve(self._published.outcome, analyses={SINGLE: encoding.derived(own)})
        ran = attrs.evolve(self._ran, signed=None)
        return Concealed(attrs.evolve(self._published, outcome=study, ran=ran), seen)
