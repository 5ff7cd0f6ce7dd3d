import numpy as np
import pytest

import fedcomp as fc
from fedcomp.core.sources import DataSource

AT_CLIENTS = fc.FederatedType(np.int32, fc.CLIENTS)


class Number(DataSource):
    def __init__(self, value):
        self.value = value

    def read(self, spec, view):
        return [np.array(self.value, np.int32)]


SITES = {name: {"x": Number(10**index)} for index, name in enumerate("ABCD")}


@fc.federated_computation(AT_CLIENTS, AT_CLIENTS)
def total_and_own(first, second):
    return fc.federated_sum(first), second


def test_only_the_named_sites_are_asked():
    some = fc.SiteData("x", sites=["D", "A", "B"])
    with fc.local_context(fc.fhe_pipeline(), sites=SITES), fc.record() as transcript:
        assert total_and_own(fc.SiteData("x"), some) == (1011, [1, 10, None, 1000])
    assert {message.receiver for message in transcript} == {"A", "B", "D", "server", "keyholder"}


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [("AB", "AB", "at least 3"), ("ABE", "AB", "no site named 'E'"), ("AB", "CD", "in common")],
)
def test_an_unusable_choice_is_refused(first, second, words):
    with (
        fc.local_context(fc.fhe_pipeline(), sites=SITES),
        pytest.raises(fc.CohortError, match=words),
    ):
        total_and_own(fc.SiteData("x", sites=list(first)), fc.SiteData("x", sites=list(second)))


def test_no_sites_is_not_taken_for_all():
    with pytest.raises(ValueError, match="at least one site"):
        fc.SiteData("x", sites=[])
