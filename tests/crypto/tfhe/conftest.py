import pytest

from fedcomp.crypto import tfhe
from tests.crypto.tfhe.support import Federation, threshold_count


@pytest.fixture(scope="session")
def worker():
    """The server's worker, which never sees a secret key."""
    with tfhe.Worker() as started:
        yield started


@pytest.fixture(scope="session")
def secret_worker():
    with tfhe.Worker() as started:
        yield started


@pytest.fixture(scope="session")
def counting(worker, secret_worker):
    """The count of 8-bit readings over a hidden threshold, with real keys."""
    return Federation(tfhe.lower(threshold_count(), 31), worker, secret_worker)
