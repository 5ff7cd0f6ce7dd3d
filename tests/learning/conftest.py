import pytest

import fedcomp as fc


@pytest.fixture
def repeatable():
    with fc.learning.repeatable():
        yield
