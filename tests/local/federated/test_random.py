"""fc.random draws anew for each client and call, whatever the compiler and executors do."""

import numpy as np
import pytest
from scipy import stats

import fedcomp as fc
from fedcomp.circuits import simulate_unencrypted
from fedcomp.local.tensor import draws, output_ranges, run_batched, trace

NUMBERS = fc.FederatedType(np.float64, fc.CLIENTS)


def drawn(function):
    return fc.numpy_computation(function)()


def all_differ(*values):
    flat = np.concatenate([np.ravel(each) for each in values])
    return len(set(flat)) == len(flat)


@fc.numpy_computation
def noise():
    return fc.random.uniform()


@fc.numpy_computation(np.float64)
def noisy(x):
    return x + fc.random.laplace(0, 10)


@pytest.fixture
def seeded(monkeypatch):
    monkeypatch.setattr(draws.os, "urandom", np.random.default_rng(0).bytes)


@pytest.mark.parametrize(
    ("name", "arguments", "reference"),
    [
        ("normal", (2, 3), stats.norm(2, 3)),
        ("laplace", (-1, 10), stats.laplace(-1, 10)),
        ("uniform", (2, 5), stats.uniform(2, 3)),
    ],
)
def test_distributions(seeded, name, arguments, reference):
    sample = drawn(lambda: getattr(fc.random, name)(*arguments, size=50_000))
    assert stats.kstest(sample, reference.cdf).pvalue > 0.01


def test_integers_have_no_bias_and_reach_their_ends(seeded):
    counts = np.bincount(drawn(lambda: fc.random.integers(-2, 3, 50_000)) + 2)
    assert len(counts) == 5 and stats.chisquare(counts).pvalue > 0.01
    # A remainder of 64 random bits would put half of these in the lowest third.
    huge = drawn(lambda: fc.random.integers(3 * 2**62, size=20_000, dtype=np.uint64))
    assert np.mean(huge < np.uint64(2**62)) == pytest.approx(1 / 3, abs=0.02)
    for high, endpoint in [(128, False), (127, True)]:
        every = drawn(lambda h=high, e=endpoint: fc.random.integers(-128, h, 9999, np.int8, e))
        assert every.dtype == np.int8 and len(set(every)) == 256
    widest = drawn(lambda: fc.random.integers(-(2**63), 2**63 - 1, 20_000, endpoint=True))
    assert stats.kstest(widest / 2**63, stats.uniform(-1, 2).cdf).pvalue > 0.01


def test_parameters_and_sizes_may_be_traced():
    @fc.numpy_computation((np.float32, [None]), np.int32)
    def draw(x, top):
        random = fc.random
        return random.normal(x, 0), random.uniform(size=x.shape), random.integers(top, size=x.size)

    exact, fractions, integers = draw([1, 2, 3], 1)
    assert exact.tolist() == [1, 2, 3] and all_differ(fractions) and integers.tolist() == [0] * 3
    assert [each.shape for each in draw([], 1)] == [(0,)] * 3
    with pytest.raises(fc.InvalidValueError, match="low < high"):
        draw([1], 0)
    assert drawn(lambda: fc.random.normal() + np.float32(1)).dtype == np.float32
    assert all_differ(drawn(lambda: fc.random.normal([0, 0], [[1], [1]])))


@pytest.mark.parametrize(
    "function",
    [
        lambda: fc.random.normal(0, -1),
        lambda: fc.random.laplace(0, np.nan),
        lambda: fc.random.uniform(1, 0),
        lambda: fc.random.integers(3, 3),
        lambda: fc.random.integers(0.5, 3),
        lambda: fc.random.integers(300, dtype=np.uint8),
        lambda: fc.random.integers([1, 300], dtype=np.uint8),
        lambda: fc.random.normal([0, 0], size=3),
    ],
)
def test_bad_parameters(function):
    with pytest.raises(fc.FedcompError, match="lambda: fc.random"):
        drawn(function)


def test_it_is_refused_where_it_would_be_drawn_once():
    with pytest.raises(fc.TracingError, match="only inside a numpy_computation"):
        fc.random.normal()
    with pytest.raises(fc.TracingError, match="only inside a numpy_computation"):
        fc.federated_computation(lambda: fc.federated_value(fc.random.normal(), fc.CLIENTS))


def test_equal_draws_are_not_merged_and_calls_are_not_folded():
    @fc.numpy_computation
    def several():
        once = fc.random.normal()
        return once - once, [fc.random.normal(), fc.random.normal(), noise(), noise(), noisy(1.0)]

    (zero, first), (_, second) = several(), several()
    assert zero == 0 and all_differ(first, second)


@fc.federated_computation(NUMBERS, fc.FederatedType(np.float64, fc.SERVER))
def everywhere(values, shared):
    at_clients = [
        fc.federated_map(noisy, values),
        fc.federated_map(noisy, values),
        fc.federated_map(noisy, fc.federated_broadcast(shared)),
        fc.federated_map(noisy, fc.federated_value(np.float64(0), fc.CLIENTS)),
        fc.federated_eval(noise, fc.CLIENTS),
        fc.federated_eval(noise, fc.CLIENTS),
    ]
    at_server = fc.federated_eval(noise, fc.SERVER)
    sent = fc.federated_map(fc.numpy_computation(lambda x: x), fc.federated_broadcast(at_server))
    return at_clients, fc.federated_sum(at_clients[4]), at_server, sent


@pytest.mark.parametrize(("clients", "encrypted"), [(3, False), (40, False), (3, True)])
def test_each_client_and_call_draws_once(clients, encrypted, tmp_path):
    fc.save(everywhere, tmp_path / "saved")
    computation = fc.load(tmp_path / "saved")
    with fc.local_context(fc.fhe_pipeline() if encrypted else None):
        first, second = (computation([0.0] * clients, 0.0) for _ in range(2))
    at_clients, total, at_server, sent = first
    assert all_differ(at_clients, at_server, second[0], second[2])
    assert total == pytest.approx(sum(at_clients[4]), abs=1e-12)
    assert sent == [at_server] * clients


def test_each_element_of_a_sequence_and_row_of_a_batch_draws():
    each = fc.federated_computation(
        lambda x: fc.sequence_map(noisy, x), fc.SequenceType(np.float64)
    )
    assert all_differ(each([0.0] * 5))
    program, _ = trace(lambda x: x[0] + fc.random.normal(), [fc.TensorType(np.float64)], "f")
    assert all_differ(run_batched(program, [np.zeros(5)], [True]))


@pytest.mark.parametrize("byte", [b"\0", b"\xff"])
def test_ranges_hold_the_most_extreme_draws(monkeypatch, byte):
    def function(_):
        random = fc.random
        return random.normal(), random.laplace(), random.uniform(), random.integers(-3, 5)

    program, _ = trace(function, [], "f")
    ranges = output_ranges(program, [])
    assert (ranges[3].low, ranges[3].high) == (-3, 4)
    rest = iter([byte, b"\0", byte, b"\0", byte, byte])
    monkeypatch.setattr(draws.os, "urandom", lambda count: next(rest) * count)
    for known, value in zip(ranges, program.run([]), strict=True):
        assert -37 < known.low <= value <= known.high < 37 and known.low < known.high


def test_a_circuit_does_not_draw():
    total = fc.federated_computation(
        lambda x: fc.federated_sum(fc.federated_map(noisy, x)), NUMBERS
    )
    with pytest.raises(fc.CompileError, match="(?s)fc.random.laplace.*federated_eval"):
        fc.fhe_pipeline(fc.Encryption(maps="all")).compile(total)


def test_the_halves_of_a_circuit_do_not_repeat_a_draw():
    small = fc.Bounds(0, 9)
    types = fc.FederatedType(np.int32, fc.CLIENTS), fc.FederatedType(np.int32, fc.SERVER)
    jitter = fc.numpy_computation(lambda x: x + fc.random.integers(2, dtype=np.int32), np.int32)
    exceeds = fc.numpy_computation(lambda x, cut: (x > cut).astype(np.int32))

    def count(values, cut):
        drawn = fc.federated_map(jitter, cut)
        flags = fc.federated_map(exceeds, (values, fc.federated_broadcast(drawn)))
        return fc.federated_sum(flags), drawn

    once = fc.federated_computation(lambda values, cut: count(values, cut)[0], *types)
    policy = fc.Encryption(hide_from_clients=["cut"], bounds={"values": small, "cut": small})
    assert simulate_unencrypted(once, policy, [1, 9, 9], 5) == 2
    with pytest.raises(fc.CompileError, match="may be random, and would run more than once"):
        simulate_unencrypted(fc.federated_computation(count, *types), policy, [1, 9, 9], 5)


def test_a_discrete_gaussian_takes_each_clients_own_scale():
    draw = fc.numpy_computation(lambda scale: fc.random.discrete_gaussian(scale, 2000))
    zero, first, second = fc.federated_computation(lambda x: fc.federated_map(draw, x), NUMBERS)(
        [0, 1e6, 1e6]
    )
    assert not zero.any() and not np.any(first % 1) and np.mean(first == second) < 0.01
    assert first.std() == pytest.approx(1e6, rel=0.1)
    with pytest.raises(fc.InvalidValueError, match="scale"):
        draw(-1.0)
    with pytest.raises(TypeError, match="one number"):
        draw(np.ones(2))
