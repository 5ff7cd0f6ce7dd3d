"""`validate`: how well a fitted model does on the sites' patients. Each site runs the model."""

from __future__ import annotations

from typing import Any, ClassVar

import attrs

from fedcomp.analytics.methods import options
from fedcomp.analytics.methods.interface import Bound, Declaration, Method
from fedcomp.analytics.methods.regress.scores import SiteFigures
from fedcomp.analytics.methods.validate import (
    classifier,
    columns,
    document,
    regressor,
    scoring,
    singling,
)
from fedcomp.analytics.methods.validate.columns import ModelColumns
from fedcomp.analytics.methods.validate.onnx_model import read_model
from fedcomp.analytics.methods.validate.results import Validated
from fedcomp.analytics.methods.validate.scoring import Feature, Scored
from fedcomp.analytics.methods.validate.xgboost_file import read_trees
from fedcomp.analytics.queries.counts import Counts
from fedcomp.analytics.queries.steps import Query, Steps, together
from fedcomp.analytics.rules.figures import about
from fedcomp.analytics.study.attachments import content_of
from fedcomp.analytics.study.scope import Scope
from fedcomp.core.errors import InvalidValueError


@attrs.frozen(kw_only=True)
class Validate(Method[Validated]):
    kind: ClassVar[str] = "validate"
    result_type: ClassVar[type] = Validated
    methods_sentence = staticmethod(document.methods_sentence)
    document = staticmethod(document.document)

    model: str = options.text("in ONNX, or from `boost`", "FILE", required=True, parsed=True)
    label: str = options.expression(
        "the outcome: a column, or a condition", "COLUMN", required=True
    )
    features: tuple[str, ...] = options.names(
        "the model's columns, in its order (default: the names in its file)", parsed=True
    )
    by_site: bool = options.switch("also give each site's own figures, and how much they differ")

    def _bind(self, scope: Scope) -> tuple[ModelColumns, Scored]:
        read = read_trees if self.model.lower().endswith(".json") else read_model
        model = read(content_of(scope.file.document, self.model), self.model)
        names, are_text = self.features or model.about.features, model.are_text
        if not names or len(names) != len(are_text):
            raise InvalidValueError(
                f"The model takes {len(are_text)} features, and {len(names or ())} are listed."
            )
        texts = [name for name, is_text in zip(names, are_text, strict=True) if is_text]
        found = columns.bind(scope, self.label, names, texts, model.about.classes or ())
        features = []
        for place, each in enumerate(found.features):
            if are_text[place]:
                known = model.about.categories.get(str(place), [])
                features.append(Feature(each.node, tuple(columns.texts_of(each, known))))
            else:
                features.append(Feature(columns.as_number(each).node))
        return found, Scored(model, tuple(features))

    def declare(self, scope: Scope) -> Declaration:
        found, scored = self._bind(scope)
        gaps, classes = scored.model.about.may_lack, len(found.classes)
        queries: list[type[Query[Any]]] = [Counts, *scoring.QUERIES, *singling.QUERIES]
        queries += classifier.QUERIES if classes else regressor.QUERIES
        if classes == 2:
            queries += classifier.OF_TWO_CLASSES
        if self.by_site:
            if classes > 2:
                raise InvalidValueError("by_site takes a regressor, or a model of two classes.")
            queries.append(SiteFigures if classes else regressor.OwnErrors)
        digest = scored.model.digest
        return Declaration(
            words=f"runs the analyst's model (SHA-256 {digest}) on each row, and says how well it "
            "predicts. A model can be made to single out patients, and no review can see that",
            queries=queries,
            needs=[
                found.label,
                *(f for place, f in enumerate(found.features) if place not in gaps),
            ],
            may_lack=[each for place, each in enumerate(found.features) if place in gaps],
            meaning=[digest, scored.features],
            # The features are summed only through the model, whose leverage is checked apart.
            only_counts=bool(classes),
            shows_sites=self.by_site,
            risk="runs the analyst's model, which this review cannot look into. A model can be "
            "made to give away one patient's values.",
            holds=found.holds,
        )

    def run(self, bound: Bound) -> Steps[Validated]:
        found, scored = self._bind(bound.scope)
        sizes, (scored, keeps_classes) = yield from together(
            [found.check(bound), singling.made_safe(bound, scored, len(found.classes))]
        )
        if sizes:
            steps = classifier.assess(bound, scored, found.are_class, sizes, self.by_site)
        else:
            steps = regressor.assess(bound, scored, found.label.node, self.by_site)
        figures = yield from steps
        if not keeps_classes:  # The model's own matrix has a thin column, and this is not it.
            figures["confusion"] = [[None] * len(sizes) for _ in sizes]
        return Validated(
            model=scored.model.about.name,
            model_digest=scored.model.digest,
            label=found.label.name,
            features=[each.name for each in found.features],
            classes=about([*found.classes] or None, bound.size),
            **figures,
        )
