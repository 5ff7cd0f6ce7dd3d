import pytest

from tests.processes import ROOT, output_of

pytestmark = pytest.mark.slow

FIRST_LINES = {
    "alarm": ["At least 3 over: True", "At least 4 over: False"],
    "custom_aggregator": ["The line: y = 2.00 x + 1.00"],
    "heavy_hitters": ["The commonest codes: [40404, 7, 1234]"],
    "hidden_histogram": ["Counts: [1 3 2]"],
    "hidden_threshold": ["Readings over the threshold: 2"],
    "k_means": ["The centres: [[0, 0], [6, 1], [2, 7]]"],
    "paillier": ["The mean: 10.0"],
    "principal_components": ["The first component explains 88% of the variance"],
    "regulator": ["Banks flagged: 2"],
    "vote": ["The winner: blue"],
}


@pytest.mark.parametrize(
    "name", sorted(path.stem for path in (ROOT / "examples").glob("[a-z]*.py"))
)
def test_an_example_gives_its_answer(name, tmp_path):
    lines = output_of(ROOT / "examples" / f"{name}.py", cwd=tmp_path).split("\n")
    assert lines[: len(FIRST_LINES[name])] == FIRST_LINES[name]
