"""Tells the columns that name patients from those that group them, so that none is shared.

Everything here is judged on the table as the site has it. A schema comes from the analyst, so it
can add an `id`, but cannot hide the evidence.
"""

from __future__ import annotations

import functools
import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from fedcomp.core.values import Array
from fedcomp.tables.cells import are_among, factorised
from fedcomp.tables.dates import looks_like_date
from fedcomp.tables.spelling import MISSING, is_missing, tidy
from fedcomp.tables.table import Column, Table

_PERSON = (
    "patient|patienten|paciente|pat|pt|subject|subj|usubj|participant|person|study|case|record"
)
_NUMBER = "id|identifier|no|nr|num|number|nummer|code"
# Headers of a column that tells patients apart. They are matched with no spaces or accents.
_KEY_HEADER = re.compile(
    rf"id|pid|mrn|ssn|nhs({_NUMBER})?|({_PERSON}|medicalrecord|hospital(?=n)|fall)({_NUMBER})"
    rf"|id({_PERSON})|patient|subject|participant"
)
_PERSONAL_HEADER = re.compile(
    rf"(?!studyname)({_PERSON}|first|last|full|given|family|middle|maiden|sur|fore|vor|nach|[fl])?"
    r"(name|initials)"
    r"|nom|prenom|nombre|apellidos?|cognome|nome|naam|dob|dateofbirth|birth(date|day)|geburts(datum|tag)"
    r"|e?mail(address)?|(tele)?phone(number)?|(home|street)?address"
)
_PERSONAL_VALUE = re.compile(rf"\S+@\S+\.\w+|({_PERSON})[ _#-]*\d+|\d{{3}}-\d\d-\d{{4}}", re.I)
# These read like "Pt 1", but are a tumour's pathological stage and one of a few pooled studies.
_GROUP_VALUE = re.compile(r"pT[0-4]|[Ss]tudy[ _]?[1-9]")
# These number patients in some tables, and studies or hospitals in others.
_GROUP_HEADER = re.compile(rf"(study|hospital)({_NUMBER})")
_SERIAL = re.compile(r"[^\W\d]{0,4}[-_ ]?\d{3,}")
_ANSWERS = {
    *("yes", "no", "y", "n", "true", "false", "0", "1"),
    *("case", "control", "inpatient", "outpatient", "urban", "rural"),
}
_MAX_GROUPS, _SAMPLE_ROWS = 20, 5000
_COMPARED_COLUMNS = 200


def is_key_header(name: str) -> bool:
    return _KEY_HEADER.fullmatch(_plain(name)) is not None


class Identifiers:
    def __init__(self, table: Table, declared: Column | None) -> None:
        self._table, self._declared = table, declared
        self._compared = table.columns[:_COMPARED_COLUMNS]
        self._codes = functools.cache(self._codes_of)

    @functools.cached_property
    def _keys(self) -> list[Column]:
        named = [c for c in self._table.columns if is_key_header(c.name)]
        # With one or two values, "study_id" names the study and "patient" is yes or no.
        found = [column for column in named[:5] if self._codes(column).max(initial=0) > 1]
        return [*filter(None, [self._declared]), *(c for c in found if not self._holds_groups(c))]

    @functools.cached_property
    def _dates(self) -> list[Column]:
        texts = [column for column in self._compared if column.numbers is None]
        return [column for column in texts if any(map(looks_like_date, _texts(column)))]

    def _holds_groups(self, column: Column) -> bool:
        """Whether a "study_id" has a few values, whose rows are nothing like a person's visits."""
        if not _GROUP_HEADER.fullmatch(_plain(column.name)):
            return False
        sizes = np.bincount(self._codes(column) + 1)[1:]
        is_few = 0 < len(sizes) <= _MAX_GROUPS and sizes.mean() >= 5
        return bool(is_few) and not any(self._traits(column, self._compared))

    def repeating(self) -> tuple[Column, int] | None:
        """A column that tells patients apart and has one twice, with its number of patients."""
        for key in self._keys:
            codes = self._codes(key)
            if (patients := codes.max(initial=-1) + 1) < np.count_nonzero(codes >= 0):
                return key, int(patients)
        return None

    def patients(self, codes: Array, levels: int) -> Array:
        """Counts the patients of each level, or the rows if no column tells patients apart."""
        counts = np.array([np.count_nonzero(codes == level) for level in range(levels)], np.int64)
        for key in self._keys:
            # With one row for each patient, there is nothing to count.
            if 0 <= (ids := self._codes(key)).max(initial=-1) < len(ids) - 1:
                pairs = np.unique(((ids + 1).astype(np.int64) * levels + codes)[codes >= 0])
                counts = np.minimum(counts, np.bincount(pairs % levels, minlength=levels))
        return counts

    def includes(self, column: Column) -> bool:
        """For a column with few distinct values, as any other is held back anyway."""
        if column in self._keys:
            return True
        texts = _texts(column)
        header = _plain(column.name)
        is_personal = _PERSONAL_HEADER.fullmatch(header) or _KEY_HEADER.fullmatch(header)
        if is_personal and not (self._holds_answers(column) or self._holds_groups(column)):
            return True
        if any(map(looks_like_date, texts)):
            return True
        if any(_PERSONAL_VALUE.fullmatch(t) and not _GROUP_VALUE.fullmatch(t) for t in texts):
            return True
        return len(texts) > 1 and self._is_one_a_patient(column, texts)

    def _holds_answers(self, column: Column) -> bool:
        is_few = self._codes(column).max(initial=0) < 4
        return bool(is_few) and {text.casefold() for text in _texts(column)} <= _ANSWERS

    def _codes_of(self, column: Column) -> Array:
        """Numbers the distinct values from 0, with -1 for a missing cell."""
        if len(column.cells.texts) == len(self._table) > _SAMPLE_ROWS:
            return column.cells.codes  # They are ids, and spelling millions of them is costly.
        levels = column.cells.levels(None)
        is_present, codes = ~are_among(levels, MISSING), np.full(len(levels), -1, np.int32)
        codes[is_present] = factorised(levels.filter(is_present))[0]
        return np.asarray(codes[column.cells.codes])

    def _traits(
        self, column: Column, others: Sequence[Column]
    ) -> tuple[list[Column], list[Column], bool]:
        """The columns that are constant within each value: with as many values, and with fewer.

        The last item says whether some column numbers each value's visits.
        """
        codes = self._codes(column)
        rows = _first_present(codes)
        codes, levels = codes[rows].astype(np.int64), len(np.unique(codes[rows]))
        matching: list[Column] = []
        coarser: list[Column] = []
        has_visits = False
        for other in others:
            values = other.cells.codes[rows] if other.numbers is None else other.numbers[rows]
            distinct, theirs = np.unique(values, return_inverse=True)
            if other is column or len(distinct) < 2:
                continue
            pairs = len(np.unique(codes * len(distinct) + theirs))
            if pairs == levels:
                (matching if len(distinct) == levels else coarser).append(other)
            has_visits |= pairs == len(rows) and 2 * len(distinct) <= len(rows)
        return matching, coarser, has_visits

    def _is_one_a_patient(self, column: Column, texts: set[str]) -> bool:
        """Whether each value's rows are one person's visits, and agree on their traits."""
        codes = self._codes(column)
        codes = codes[_first_present(codes)]
        if (levels := len(np.unique(codes))) == len(codes):
            return False  # Every row has its own value, and no value of one row is shared.
        is_namelike = all(_is_name(text) or _SERIAL.fullmatch(text) for text in texts)
        may_be_people = levels > (2 if is_namelike else 3)
        others = self._compared if may_be_people else [*self._keys, *self._dates]
        matching, coarser, has_visits = self._traits(column, others)
        traits = matching + coarser
        if any(other in self._keys for other in matching) or set(traits) & set(self._dates):
            return True
        # A column of small numbers beside a category is more likely its code than an age.
        has_measure = any(o.numbers is not None and np.nanmax(o.numbers) > 20 for o in matching)
        if is_namelike and levels > 2:
            return has_visits or has_measure
        return levels > 3 and has_visits and has_measure and bool(coarser)


def _first_present(codes: Array) -> Array:
    rows = np.flatnonzero(codes[: 20 * _SAMPLE_ROWS] >= 0)
    return (rows if len(rows) >= _SAMPLE_ROWS else np.flatnonzero(codes >= 0))[:_SAMPLE_ROWS]


def _plain(name: str) -> str:
    return re.sub(r"[^a-z]", "", unicodedata.normalize("NFKD", name).casefold())


def _texts(column: Column) -> set[str]:
    texts = map(tidy, column.cells.spread(500))
    return {text for text in texts if not is_missing(text)}


def _is_name(text: str) -> bool:
    """As "Anna Meier", "MEIER, Anna" and "A. van Dijk" are."""
    words = re.split(r"[ ,.]+", text.rstrip("."))
    is_wordy = all(re.fullmatch(r"[^\W\d_]+(['’-][^\W\d_]+)*", word) for word in words)
    return is_wordy and 1 < len(words) < 5 and words[0][0].isupper() and words[-1][0].isupper()
