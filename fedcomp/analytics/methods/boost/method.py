"""`boost`: gradient-boosted trees, which the sites grow together from summed histograms."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import attrs
import numpy as np

from fedcomp.analytics.methods import options
from fedcomp.analytics.methods.boost import bins, document
from fedcomp.analytics.methods.boost.growing import Grower
from fedcomp.analytics.methods.boost.histograms import Histogram, Losses, Problem, Progress
from fedcomp.analytics.methods.boost.holdout import Holdout, OnHeldOut, on_held_out
from fedcomp.analytics.methods.boost.outcomes import Target, target_of
from fedcomp.analytics.methods.boost.results import Boosted, Settings
from fedcomp.analytics.methods.interface import Bound, Declaration, Method
from fedcomp.analytics.methods.validate import classifier, regressor, scoring
from fedcomp.analytics.methods.validate.columns import as_number
from fedcomp.analytics.methods.validate.results import Validated
from fedcomp.analytics.methods.validate.tree_model import NAME, Ensemble, Tree, TreeModel
from fedcomp.analytics.notices import METHOD, RULE, WithheldError
from fedcomp.analytics.queries.counts import Count, Counts
from fedcomp.analytics.queries.moments import Moments
from fedcomp.analytics.queries.search import significant
from fedcomp.analytics.queries.steps import Query, Steps, ask, ask_all, together
from fedcomp.analytics.rules.figures import about
from fedcomp.analytics.study.scope import Scope
from fedcomp.analytics.study.variables import Variable
from fedcomp.core.errors import InvalidValueError
from fedcomp.core.formatting import counted
from fedcomp.core.structural import digest_of
from fedcomp.expressions.nodes import Name, call
from fedcomp.expressions.sources import EVERYONE, columns_in

# So that the results fit in one message.
_MOST_LEAVES = 2**16
_LOSS_DIGITS = 4


@attrs.frozen(kw_only=True)
class Boost(Method[Boosted]):
    kind: ClassVar[str] = "boost"
    result_type: ClassVar[type] = Boosted
    methods_sentence = staticmethod(document.methods_sentence)
    document = staticmethod(document.document)

    label: str = options.expression(
        "the outcome: a column, or a condition", "COLUMN", required=True
    )
    features: tuple[str, ...] = options.names("the columns to predict it from", parsed=True)
    trees: int = options.number("how many trees", "N", 100, within=(1, 10_000), whole=True)
    depth: int = options.number("the most splits on a path", "N", 3, within=(1, 10), whole=True)
    rate: float = options.number("the learning rate", "R", 0.1, within=(0.0001, 1))
    l2: float = options.number("the penalty on leaves' squares", "L", 1.0, within=(0, 1e9))
    min_leaf: int = options.number(
        "the least patients in a leaf, if over min_cell", "N", 1, within=(1, 1e9), whole=True
    )
    bins: int = options.number("the most bins of a number", "N", 256, within=(2, 1024), whole=True)
    holdout: float = options.number(
        "the share of patients kept to assess the model", "SHARE", 0.1, within=(0, 0.5)
    )
    patience: int | None = options.number(
        "stop once so many trees have not lowered the held-out loss",
        "N",
        within=(1, 10_000),
        whole=True,
    )

    def declare(self, scope: Scope) -> Declaration:
        if not self.features:
            raise InvalidValueError("The analysis needs `features`.")
        if self.patience and not self.holdout:
            raise InvalidValueError("`patience` needs held-out patients, and `holdout` is 0.")
        phrase = scope.read(self.label, "label")
        scope.expect([phrase.node, *map(Name, self.features)])
        label, features = scope.bind(phrase), [_feature(scope, name) for name in self.features]
        for place, feature in enumerate(features):
            if feature in features[:place]:
                raise InvalidValueError(f"{feature.name} is listed twice in `features`.")
            if columns_in(label.node) == columns_in(feature.node):
                raise InvalidValueError(f"{feature.name} gives the label, so it is no feature.")
        queries: list[type[Query[Any]]] = [Counts, Moments, bins.PatientsUnder, Histogram, Losses]
        queries.append(bins.SitesWith)
        if self.holdout:
            queries += [OnHeldOut, *scoring.QUERIES, *classifier.QUERIES]
            queries += classifier.OF_TWO_CLASSES if len(label.levels or ()) <= 2 else []
            queries += [] if label.levels or label.is_condition else regressor.QUERIES
        return Declaration(
            words="trains boosted trees, and gives the analyst the whole model. Each leaf rests on "
            "at least min_cell patients, and each cut is a round number. But a model remembers its "
            "data: a leaf tells the outcomes of its few patients, and many leaves together can "
            "show whether someone whose values are known took part, and what their outcome was",
            queries=queries,
            needs=[label],
            may_lack=features,
            meaning=[feature.name for feature in features],
            risk="publishes a trained model, which the rules on counts do not cover. It can give "
            "away the outcome of a patient whose other values are known.",
        )

    def run(self, bound: Bound) -> Steps[Boosted]:
        [label], variables = bound.declaration.needs, bound.declaration.may_lack
        limits, among = bound.limits, bound.patients
        holdout = Holdout(self._share(bound), label.node)
        features = yield from together(_if_widespread(bound, each) for each in variables)
        named = {each.name: found for each, found in zip(variables, features, strict=True)}
        target, *binned = yield from together(
            [
                target_of(bound, label),
                *(bins.find_bins(among, holdout, f, limits, self.bins) for f in features),
            ]
        )
        counting = Counts(holdout.of(among), [EVERYONE, *target.are_class])
        held, *held_by_class = [Count(0, 0, counting.among)] * len(counting.conditions)
        if holdout.share:
            [[held, *held_by_class]] = yield from ask(OnHeldOut(among, holdout, counting))
        pairs = zip(target.sizes, held_by_class, strict=True)
        limits.require_outcomes(*(size.patients - part.patients for size, part in pairs))
        problem = Problem(
            holdout=holdout,
            features=features,
            cuts=[np.array(cuts) for cuts, _ in binned],
            targets=target.nodes,
            start=target.start,
            unit=target.unit,
        )
        trained = bound.size.patients - held.patients
        grower = self._grower(bound, problem, [sizes for _, sizes in binned], trained)
        rounds, losses = yield from self._train(grower)
        model = Ensemble(
            features=[*named],
            categories={name: [*each.levels] for name, each in named.items() if each.levels},
            classes=target.classes,
            base=target.base,
            trees=[tree for trees in rounds for tree in trees],
        )
        if not any(tree.branches for tree in model.trees):
            bound.note(METHOD, "No tree could split, so every prediction is the same.")
        if self.patience:
            text = "The held-out patients also chose the number of trees, which flatters the model."
            bound.note(METHOD, text)
        training, held_out = (
            [significant(target.loss(each[side] / rows), _LOSS_DIGITS) for each in losses if rows]
            for side, rows in enumerate([bound.size - held, held])
        )
        settings = Settings(
            trees=len(rounds),
            depth=self.depth,
            rate=self.rate,
            l2=self.l2,
            min_leaf=grower.least_leaf,
            bins=self.bins,
            holdout=holdout.share,
            patience=self.patience,
        )
        assessing = _assess(attrs.evolve(bound, size=held), model, target, held_by_class)
        return Boosted(
            label=label.name,
            features=model.features,
            classes=about(target.classes, bound.size),
            settings=about(settings, bound.size),
            held_out_rows=held if holdout.share else about(0, bound.size),
            held_out=(yield from on_held_out(among, holdout, assessing)) if held else None,
            training_loss=about(training, bound.size, *target.sizes),
            held_out_loss=about(held_out, held, *held_by_class) if held else None,
            model=about(model, bound.size, *target.sizes),
        )

    def _share(self, bound: Bound) -> float:
        if not 0 < self.holdout * bound.size.patients < bound.limits.bin_size:
            return self.holdout
        text, advice = "Too few patients would be held out", "Raise `holdout`."
        if self.patience:
            raise InvalidValueError(f"{text} to tell when to stop. {advice}")
        bound.note(RULE, f"{text} to assess the model, so it is trained on all.", advice)
        return 0.0

    def _grower(
        self, bound: Bound, problem: Problem, sizes: Sequence[Sequence[int]], patients: int
    ) -> Grower:
        limits, counts = bound.limits, np.zeros(problem.shape, np.int64)
        least = max(self.min_leaf, limits.min_cell)
        if patients < 2 * max(least, limits.bin_size):
            raise WithheldError("There are too few patients for a tree to split. Use more.")
        leaves = min(2**self.depth, patients // least) * len(problem.targets)
        if self.trees * leaves > _MOST_LEAVES:
            raise InvalidValueError(
                f"The model could have over {_MOST_LEAVES:,} leaves. Lower `trees` or `depth`."
            )
        for line, known in zip(counts, sizes, strict=True):
            line[: len(known)], line[-1] = known, patients - sum(known)
        are_categories = np.array([bool(feature.levels) for feature in problem.features])
        cells = np.indices(problem.shape)[1]
        return Grower(
            among=bound.patients,
            problem=problem,
            cells=bins.joined(cells, counts, are_categories, limits.bin_size),
            have_gaps=counts[:, -1] > 0,
            depth=self.depth,
            rate=self.rate,
            l2=self.l2,
            least_leaf=least,
            least_cell=limits.bin_size,
        )

    def _train(self, grower: Grower) -> Steps[tuple[list[list[Tree]], list[list[float]]]]:
        """A round's loss comes in the same sum as the next round's roots."""
        progress, among = Progress(grower.problem, ()), grower.among
        rounds, losses, best = list[list[Tree]](), list[list[float]](), 0
        while True:
            outputs = range(len(grower.problem.targets) if len(rounds) < self.trees else 0)
            queries: list[Query[Any]] = [Losses(among, progress)]
            queries += [Histogram(among, progress, output, (), grower.cells) for output in outputs]
            loss, *roots = yield from ask_all(queries)
            losses.append(loss)
            if not (self.patience and best) or loss[1] < losses[best][1]:
                best = len(rounds)
            if not roots or len(rounds) - best == self.patience:
                return rounds[:best], losses[1:]
            grown = yield from together(grower.grow(progress, *pair) for pair in enumerate(roots))
            rounds.append([tree for tree, _ in grown])
            progress = Progress(grower.problem, (*progress.rounds, [leaves for _, leaves in grown]))


def _feature(scope: Scope, name: str) -> Variable:
    """To XGBoost, true and false are numbers."""
    found = scope.column(name)
    is_flag = found.levels and {level.lower() for level in found.levels} <= {"false", "true"}
    return as_number(found) if is_flag else found


def _if_widespread(bound: Bound, variable: Variable) -> Steps[bins.Feature]:
    """If only two sites had it, each could take its own sums from the totals."""
    feature, least = bins.Feature.of(variable), bound.limits.min_clients
    if not 0 < (yield from ask(bins.SitesWith(bound.patients, feature))) < least:
        return feature
    text = f"{variable.name} is not used: fewer than {counted(least, 'site')} have values for it."
    bound.note(RULE, text, column=variable.name)
    return attrs.evolve(feature, node=call("only_if", feature.node, 0))


def _assess(
    bound: Bound, model: Ensemble, target: Target, sizes: Sequence[Count]
) -> Steps[Validated | None]:
    """`bound` has the size of the held-out patients, and `sizes` are those of their classes."""
    limits, [label], variables = bound.limits, bound.declaration.needs, bound.declaration.may_lack
    features = tuple(scoring.Feature(each.node, each.levels or ()) for each in variables)
    scored = scoring.Scored(TreeModel(digest_of(repr(model)).hex(), model), features)
    try:
        if not all(map(limits.is_enough, [bound.size, *(sizes if len(sizes) == 2 else ())])):
            raise WithheldError(f"An outcome has {limits.few} among them.")
        if sizes:
            figures = yield from classifier.assess(bound, scored, target.are_class, sizes, False)
        else:
            figures = yield from regressor.assess(bound, scored, label.node, False)
    except WithheldError as error:
        text = f"The model is not assessed on the held-out patients. {error.message}"
        bound.note(RULE, text, "Raise `holdout`.")
        return None
    classes = about(target.classes, bound.size)
    validated = Validated(
        model=NAME, label=label.name, features=model.features, classes=classes, **figures
    )
    return about(validated, bound.size)
