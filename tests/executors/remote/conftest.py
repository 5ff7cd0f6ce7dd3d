import pytest

from tests.executors.remote.threaded import Threaded


@pytest.fixture
def parties(tmp_path):
    with Threaded(tmp_path) as made:
        yield made
