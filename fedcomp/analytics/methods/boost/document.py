"""A boosted model's tables and figures."""

from __future__ import annotations

from typing import Any

import attrs

from fedcomp.analytics.methods.boost.results import Boosted
from fedcomp.analytics.methods.validate import document as validation
from fedcomp.analytics.report import Context, Document, Figure, Table, count, percent
from fedcomp.analytics.report.document import Block
from fedcomp.analytics.report.pictures import BLUE, GREY
from fedcomp.core.formatting import counted


def _loss(result: Boosted) -> str:
    return "Log loss" if result.classes else "Root mean squared error"


def _summary(result: Boosted, outcome: str) -> Table:
    settings = result.settings
    each = " for each class" if len(result.classes or ()) > 2 else ""
    rows = [
        [f"Trees{each}", count(settings.trees)],
        ["Greatest depth", count(settings.depth)],
        ["Learning rate", f"{settings.rate:g}"],
        ["Least patients in a leaf", count(settings.min_leaf)],
        ["Rows held out", count(result.held_out_rows)],
    ]
    for name, losses in ("training", result.training_loss), ("held out", result.held_out_loss):
        if losses:
            rows.append([f"{_loss(result)}, {name}", f"{losses[settings.trees - 1]:,g}"])
    return Table(f"Boosted trees: {outcome}", ["", "Value"], rows)


def _curve(result: Boosted, outcome: str) -> Figure:
    def draw(axes: Any) -> None:
        curves = ("Training", result.training_loss, GREY), ("Held out", result.held_out_loss, BLUE)
        for name, losses, colour in curves:
            if losses:
                kept = {"marker": "o", "markersize": 4, "markevery": [result.settings.trees - 1]}
                axes.plot(range(1, len(losses) + 1), losses, color=colour, label=name, **kept)
        axes.set(xlabel="Trees", ylabel=_loss(result))
        axes.legend(frameon=False)

    return Figure(f"Learning curve: {outcome}", draw, ["A dot marks the model."], (3.5, 2.5))


def document(result: Boosted, context: Context) -> Document:
    outcome = context.label(result.label)
    blocks: list[Block] = [_summary(result, outcome)]
    if result.held_out:
        measures, *others = validation.document(result.held_out, context).blocks
        assert isinstance(measures, Table)
        blocks += [attrs.evolve(measures, title=f"On the held-out patients: {outcome}"), *others]
    ranked = sorted((result.importance or {}).items(), key=lambda pair: -pair[1])
    if ranked:
        rows = [[context.label(name), percent(100 * share)] for name, share in ranked]
        notes = ["A feature's share of the gain of all splits. It is no measure of a cause."]
        blocks.append(Table(f"Importance: {outcome}", ["Feature", "Gain (%)"], rows, notes))
    if result.training_loss:
        blocks.append(_curve(result, outcome))
    return Document(blocks, data=[{"feature": name, "importance": share} for name, share in ranked])


def methods_sentence(result: Boosted, context: Context) -> str:
    settings, features = result.settings, counted(len(result.features), "feature")
    text = (
        f"We predicted {context.label(result.label)} from {features}"
        f" by {counted(settings.trees, 'round')} of gradient-boosted trees (depth {settings.depth},"
        f" learning rate {settings.rate:g}, L2 penalty {settings.l2:g}, at least "
        f"{counted(settings.min_leaf, 'patient')} in a leaf), grown from histograms summed over "
        "the sites. Each split learned where to send missing values."
    )
    if settings.holdout:
        text += f" We held out a random {100 * settings.holdout:g}% of each site's patients,"
        text += " stratified by the outcome,"
        text += " to choose the number of rounds and" if settings.patience else ""
        text += " to assess the model."
    return text
