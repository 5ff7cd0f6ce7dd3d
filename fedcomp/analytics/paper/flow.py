"""Who was included: the flow chart, and the same counts as a table."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from fedcomp.analytics.engine.results import Outcome, Sample, Step
from fedcomp.analytics.report import HIDDEN, Context, Figure, Row, Table, count
from fedcomp.analytics.report.charts import LINE
from fedcomp.analytics.report.pictures import GREY, wrapped
from fedcomp.core.formatting import counted

# A step in the results of release 0.2.0, which is no criterion.
_SMALL_SITES = "At sites with at least their min_rows"
_NOTE = (
    "Criteria are applied in order, and exclude a {0} that lacks the values to judge them. "
    "Every analysis starts from the {0}s that meet them all."
)
# In inches.
_WIDTH, _BOX, _PADDING, _LETTER = 6.4, 2.9, 0.09, 0.068


def _counted(number: int | None, noun: str) -> str:
    return f"{HIDDEN} {noun}s" if number is None else counted(number, noun)


def size(found: Step | Sample) -> str:
    """Says patients only where an `id` has shown that each has one row."""
    if found.patients is None:
        return _counted(found.rows, "record")
    patients = counted(found.patients, "patient")
    if found.patients == found.rows:
        return patients
    return f"{_counted(found.rows, 'record')} of {patients}"


@attrs.frozen
class Flow:
    """`analyses` are by title. Each counts for itself the rows that small sites withhold."""

    all_steps: Sequence[Step]
    analyses: Mapping[str, Outcome]
    context: Context

    @property
    def steps(self) -> list[Step]:
        return [step for step in self.all_steps if step.step != _SMALL_SITES]

    @property
    def _noun(self) -> str:
        return "patient" if all(step.patients == step.rows for step in self.steps) else "record"

    def losses(self, outcome: Outcome) -> str:
        reasons = self._left_out(outcome).items()
        return ", ".join(f"{count(rows)} {reason}" for reason, rows in reasons if rows != 0)

    def _left_out(self, outcome: Outcome) -> dict[str, int | None]:
        """What an analysis left out, beyond the rows that the study's criteria exclude."""
        sample, first, last = outcome.sample, self.steps[0].rows, self.steps[-1].rows
        if sample.rows == last:
            return {}
        outside: int | None = 0
        if outcome.where and outcome.analysis != "count":
            outside = None
            if sample.rows_excluded is not None and first is not None and last is not None:
                outside = sample.rows_excluded - (first - last)
        return {
            "outside this subgroup": outside,
            "with missing values": sample.rows_dropped,
            "at sites with too few records": sample.rows_withheld,
        }

    def _names(self) -> list[str]:
        criteria = [step.criteria or [step.step] for step in self.steps[1:]]
        names = ["; ".join(map(self.context.label, each)) for each in criteria]
        return ["Assessed for eligibility", *names]

    def table(self) -> Table:
        steps, rows = self.steps, []
        counts: list[Step | Sample] = [*steps, *(each.sample for each in self.analyses.values())]
        has_repeats = any(each.patients not in (None, each.rows) for each in counts)

        def row(label: str, excluded: str, found: Step | Sample) -> Row:
            patients = [count(found.patients)] if has_repeats else []
            return Row(label, [excluded, count(found.rows), *patients], found is not steps[0])

        for name, step in zip(self._names(), steps, strict=True):
            rows.append(row(name, "" if step is steps[0] else count(step.excluded), step))
        rows.append(Row("Analysed"))
        for title, outcome in self.analyses.items():
            parts = self._left_out(outcome).values()
            lost = None if None in parts else sum(filter(None, parts))
            rows.append(row(title, count(lost), outcome.sample))
        noun = "record" if has_repeats else self._noun
        header = ["Step", f"{noun.title()}s excluded", f"{noun.title()}s remaining"]
        header += ["Patients remaining"] if has_repeats else []
        title = "Inclusion in the study and in each analysis"
        return Table(title, header, rows, legend=_NOTE.format(noun))

    def chart(self) -> Figure:
        steps, names, noun = self.steps, self._names(), self._noun
        main, sides = [_Box(0, 0, _BOX, names[0], [size(steps[0])])], []
        for name, step in zip(names[1:], steps[1:], strict=True):
            heading = f"Excluded: {_counted(step.excluded, noun)}"
            unmet = f"Not all met: {name}" if step.criteria else f"Not met: {name}"
            sides.append(_Box(_WIDTH - _BOX, main[-1].bottom, _BOX, heading, [unmet]))
            main.append(_Box(0, sides[-1].bottom, _BOX, name, [size(step)]))
        ends = []
        for title, outcome in self.analyses.items():
            lost = self.losses(outcome)
            ends.append(
                f"{title}: {size(outcome.sample)}" + (f" (left out: {lost})" if lost else "")
            )
        if ends:
            main.append(_Box(0, main[-1].bottom + 0.3, _WIDTH, "Analysed", ends))
        is_hidden = any(HIDDEN in box.text + box.title for box in [*main, *sides])
        notes = [_NOTE.format(noun), *([f"{HIDDEN} Suppressed."] if is_hidden else [])]
        draw = functools.partial(_draw, main, sides)
        return Figure("Flow chart", draw, notes, (_WIDTH, main[-1].bottom))


class _Box:
    def __init__(self, left: float, top: float, width: float, title: str, texts: list[str]) -> None:
        letters = (width - 2 * _PADDING) / _LETTER
        self.left, self.top, self.width = left, top, width
        self.title = wrapped(title, int(letters * 0.88))
        self.text = "\n".join(wrapped(text, int(letters)) for text in texts)
        self.text_top = top + _PADDING + LINE * (1 + self.title.count("\n"))
        self.bottom = self.text_top + LINE * (1 + self.text.count("\n")) + _PADDING


def _draw(main: list[_Box], sides: list[_Box], axes: Any) -> None:
    from matplotlib.patches import Rectangle

    def arrow(start: tuple[float, float], end: tuple[float, float]) -> None:
        look = {"arrowstyle": "-|>", "color": GREY, "shrinkA": 0, "shrinkB": 0, "linewidth": 0.8}
        axes.annotate("", end, start, arrowprops=look)

    axes.set(xlim=(0, _WIDTH), ylim=(main[-1].bottom, 0))
    axes.set_axis_off()
    for box in [*main, *sides]:
        frame: dict[str, Any] = {"fill": False, "color": GREY, "linewidth": 0.8, "clip_on": False}
        axes.add_patch(Rectangle((box.left, box.top), box.width, box.bottom - box.top, **frame))
        axes.text(box.left + _PADDING, box.top + _PADDING, box.title, va="top", weight="bold")
        axes.text(box.left + _PADDING, box.text_top, box.text, va="top")
    for upper, lower in itertools.pairwise(main):
        arrow((_BOX / 2, upper.bottom), (_BOX / 2, lower.top))
    for box in sides:
        middle = (box.top + box.bottom) / 2
        arrow((_BOX / 2, middle), (box.left, middle))
