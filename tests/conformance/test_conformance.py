import pytest

from tests.conformance import harness


def test_every_case_has_a_recorded_outcome():
    assert harness.CASES.keys() == harness.RECORDED.keys() == harness.EXPECTED_ENCRYPTED.keys()


@pytest.mark.parametrize("name", harness.CASES)
def test_in_the_clear(name):
    harness.check(name, harness.EXPECTED[name])


@pytest.mark.parametrize("name", harness.CASES)
def test_encrypted(name):
    with harness.encrypting_context():
        harness.check(name, harness.EXPECTED_ENCRYPTED[name])
