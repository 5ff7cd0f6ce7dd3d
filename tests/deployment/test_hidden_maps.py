"""Separable maps and encrypted selections over real TLS, with three key holders."""

import numpy as np
import pytest

import fedcomp as fc
from fedcomp.core.sources import DataSource
from fedcomp.deployment.parties.site import Site
from tests.deployment.threaded import Threaded
from tests.hidden_maps import COMMON, HiddenMap
from tests.programs import selecting, sum_of_selected

ROWS = dict(zip("ABCD", (40, 0, 13, 5), strict=True))
LARGE = HiddenMap(
    lambda x, t: np.sum(x > t),
    {"x": (np.int32, [None], fc.Bounds(0, 2**20))},
    {"t": (np.int32, [], fc.Bounds(0, 2**20))},
)
KEYS = HiddenMap(None, {"keys": (np.int32, [None], fc.Bounds(0, 3))}, {})
CASES = {**COMMON, "large": LARGE, "keys": KEYS}


class Rows(DataSource):
    def __init__(self, case, site):
        self.leaves = [*case.data([*ROWS.values()])[0][[*ROWS].index(site)].values()]

    def read(self, spec, view):
        return self.leaves


def site_with_rows(kit, policy, _, say):
    return Site(kit, policy, {name: Rows(case, kit.name) for name, case in CASES.items()}, say)


@pytest.fixture(scope="module")
def parties(tmp_path_factory):
    with Threaded(tmp_path_factory.mktemp("maps"), keyholders=3) as made:
        made.set_policy(*ROWS, encrypted_maps=True)
        made.join(*ROWS, kind=site_with_rows)
        made.join()
        yield made


@pytest.mark.parametrize("name", [*COMMON, pytest.param("large", marks=pytest.mark.slow)])
def test_a_hidden_map_equals_numpy(parties, name):
    case, before = CASES[name], len(parties.audit("keyholder3", "opened"))
    clients, hidden = case.data([*ROWS.values()])
    with parties.context(fc.fhe_pipeline(case.policy())):
        found = case.computation()(fc.SiteData(name), hidden)
    np.testing.assert_array_equal(found, case.expected(clients, hidden))
    [entry] = parties.audit("keyholder3", "opened")[before:]
    assert (entry["scheme"], [*entry["sites"]]) == ("BFV inner products", [*ROWS])


def test_sites_select_under_encryption(parties):
    keys = np.concatenate([own["keys"] for own in KEYS.data([*ROWS.values()])[0]])
    table = np.array([1, 100, 10_000])
    with parties.context(fc.fhe_pipeline()):
        assert sum_of_selected(fc.SiteData("keys"), 2, table) == table[keys].sum()


def test_sites_can_keep_what_they_select_with_no_sum(parties):
    select = selecting(fc.TensorType(np.int64, [3]), lambda table, key: table[key])
    with parties.context(fc.fhe_pipeline()), fc.collect_dropouts() as lost:
        assert isinstance(select(fc.SiteData("keys"), 2, [1, 100, 10_000]), fc.SiteData)
    assert not lost


def test_a_site_takes_part_only_if_it_allows_encrypted_maps(parties):
    case = COMMON["codes"]
    parties.stop("D")
    parties.set_policy("D", encrypted_maps=False)
    parties.join("D", kind=site_with_rows)
    clients, hidden = case.data([*ROWS.values()])
    with parties.context(fc.fhe_pipeline(case.policy())), fc.collect_dropouts() as lost:
        found = case.computation()(fc.SiteData("codes"), hidden)
    assert found == case.expected(clients[:3], hidden)
    assert [*lost] == ["D"]
    assert "encrypted_maps is false" in parties.log("D")
