"""Searches all that the server gets and computes, in the tutorial's study, for what sites saw."""

import json
import re

import attrs
import numpy as np
import pytest

from fedcomp.analytics.engine import summing
from tests.approval.holding import leaves_of, recording
from tests.approval.support import SITES, TUTORIAL, Hospitals

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def hospitals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("held")
    (folder / "off").touch()
    with Hospitals(folder, "tests.deployment.cheating_parties") as made:
        made.start_parties(CONTROLS=str(folder))
        made.grant(TUTORIAL)
        yield made


@attrs.frozen
class Secrets:
    """`words` are totals too large to turn up by chance, and `numbers` those inside the queries."""

    figures: bytes
    totals: list
    words: np.ndarray
    numbers: np.ndarray

    def found_in(self, held):
        """A masked word is stored with each site's lower bound taken off."""
        stored = self.words + len(SITES) * summing.LARGEST_WORD
        wanted = np.concatenate([self.words, stored, self.numbers.view(np.int64)])
        count = 0
        for shift in range(8):
            found = np.frombuffer(held, np.int64, (len(held) - shift) // 8, shift)
            count += np.isin(found, wanted).sum()
        texts = {str(each).encode() for each in [*self.words.tolist(), *self.numbers.tolist()]}
        count += len(texts & {*re.findall(rb"-?[0-9][0-9.]{8,}", held)})
        # Up to its third word that is not zero. This finds a total that has only small counts.
        ends = [(total, np.flatnonzero(total)[2:3] + 1) for total in self.totals]
        return count + sum(total[: end[0]].tobytes() in held for total, end in ends if len(end))


@pytest.fixture(scope="module")
def secrets(hospitals):
    figures, totals, batches = hospitals.local_sums(TUTORIAL)
    numbers = [np.ravel(leaf) for leaf in leaves_of(batches, {})]
    numbers = [each for each in numbers if each.dtype == np.float64]
    published = {float(text) for text in re.findall(rb"-?[0-9]+\.[0-9]+(?:e-?[0-9]+)?", figures)}
    words, numbers = np.unique(np.concatenate(totals)), np.unique(np.concatenate(numbers))
    is_long = np.array([len(repr(x)) > 12 and x not in published for x in numbers.tolist()])
    is_telling = (np.abs(words) > 2**32) & (words % 2**16 != 0)
    return Secrets(figures, totals, words[is_telling], numbers[is_long])


def run_and_record(hospitals, sums, monkeypatch):
    with recording(monkeypatch) as held:
        ran = hospitals.run(TUTORIAL, sums)
    return ran, b"".join(dict.fromkeys(held))


@pytest.mark.parametrize("sums", ["bfv", "masks"])
def test_no_total_cut_point_or_coefficient_reaches_the_server_or_a_log(
    hospitals, secrets, monkeypatch, sums
):
    ran, held = run_and_record(hospitals, sums, monkeypatch)
    assert ran.figures == secrets.figures
    assert ran.calls >= len(secrets.totals)  # Real sites also compare their histories.
    assert (ran.uploads, ran.uploads_in_the_clear) == (len(SITES) * ran.calls, 0)
    assert ran.figures in held
    assert len(held) > ran.upload_bytes
    assert min(len(secrets.words), len(secrets.numbers)) > 20
    assert secrets.found_in(held) == 0
    files = [path for path in hospitals.folder.rglob("*") if path.is_file()]
    kept = [path.read_bytes() for path in files if path.parent.name != "data"]
    assert secrets.found_in(b"".join(kept)) == 0


def test_the_search_finds_them_when_there_are_no_masks(hospitals, secrets, monkeypatch):
    (hospitals.folder / "off").write_text("masks")
    try:
        _, held = run_and_record(hospitals, "masks", monkeypatch)
    finally:
        (hospitals.folder / "off").write_text("")
    assert secrets.found_in(held) >= len(secrets.words)
    assert secrets.found_in(b"." + secrets.numbers.tobytes()) == len(secrets.numbers)
    assert secrets.found_in(json.dumps(secrets.numbers.tolist()).encode()) > 0
