"""Heavy hitters and aggregators at real sites."""

import numpy as np
import pytest

import fedcomp as fc
from fedcomp import aggregators
from tests.deployment.harness import Deployment

pytestmark = pytest.mark.slow

WORDS = {"A": ["flu", "flu", "gout"], "B": ["flu", "Ménière"], "C": ["Ménière"]}
VALUES = dict(zip(WORDS, np.random.default_rng(0).normal(size=(3, 100)), strict=True))


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    folder, data = tmp_path_factory.mktemp("libraries"), {}
    for site, words in WORDS.items():
        data[site] = {"words": folder / f"{site}.csv", "values": folder / f"{site}.npy"}
        data[site]["words"].write_text("\n".join(["diagnosis", *words]), "utf-8")
        np.save(data[site]["values"], VALUES[site])
    with Deployment(folder) as deployment:
        listed = ["fedcomp.analytics.heavy_hitters.iblt:sketch_strings"]
        deployment.set_policy(*WORDS, python_functions=listed, min_rows=1)
        deployment.start_all(data)
        with deployment.context(fc.fhe_pipeline(), progress=lambda line: None):
            yield


def test_heavy_hitters_of_a_column(sites):
    find = fc.analytics.heavy_hitters.iblt.build_iblt_computation(capacity=10)
    found = find(fc.SiteData("words"))
    assert [word.decode() for word in found.heavy_hitters] == ["flu", "Ménière", "gout"]
    assert found.heavy_hitters_counts.tolist() == [3, 2, 1]


@pytest.mark.parametrize(
    "inner",
    [
        aggregators.EncodedSumFactory.quantize_above_threshold(12, threshold=0),
        aggregators.DifferentiallyPrivateFactory.gaussian_fixed(1e-4, 1, clip=20),
    ],
)
def test_a_rotated_sum(sites, inner):
    process = aggregators.HadamardTransformFactory(inner).create((np.float64, [100]))
    result = process.next(process.initialize(), fc.SiteData("values")).result
    assert 1e-4 < np.abs(result - sum(VALUES.values())).max() < 0.03
