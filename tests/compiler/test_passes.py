"""Each pass, by the program that it prints."""

import re

import numpy as np
import pytest

import fedcomp as fc
from fedcomp import ir
from tests.programs import (
    HIDDEN_THRESHOLD,
    IN_DEGREES,
    at_clients,
    at_server,
    count_over,
    exceeds,
    over_clients,
    total,
    weighted_mean,
)

DOUBLE = fc.numpy_computation(lambda x: x * 2)


def lines(computation):
    return [line.strip().rpartition(" : ")[0] for line in str(computation).split("\n")[1:-1]]


def crossing(computation, **policy):
    """The steps other than clear maps: an intrinsic's name, with any scheme or recipient."""
    compiled = fc.fhe_pipeline(fc.Encryption(**policy)).compile(computation)
    found = (re.match(r"%\d+ = (\w+)(?:.*(?:scheme|to)=(\w+))?", line) for line in lines(compiled))
    return [" ".join(filter(None, m.groups())) for m in found if m[1] != "federated_map"]


def test_simplify_inlines_and_reduces_a_mean_to_sums():
    @fc.federated_computation(at_clients(np.float32))
    def outer(x):
        fc.federated_max(x)
        return weighted_mean(x, x)

    assert lines(ir.simplify(outer)) == [
        "%0 = federated_map(weigh, <x, x>)",
        "%1 = federated_sum(%0[0], %0[1])",
        "%2 = federated_map(divide, <%1[0], %1[1]>)",
    ]
    assert ir.simplify(ir.simplify(outer)) == ir.simplify(outer)


def test_a_field_that_nothing_uses_is_not_summed():
    first = over_clients(lambda v: fc.federated_sum(v).a, {"a": np.int32, "b": np.int32})
    assert lines(ir.simplify(first)) == ["%0 = federated_sum(values.a)"]


def test_bound_carries_intervals_through_maps():
    doubled = over_clients(lambda v: fc.federated_sum(fc.federated_map(DOUBLE, v)), np.float32)
    policy = fc.Encryption(bounds={"values": fc.Bounds(-1, 3, step=0.25)})
    assert lines(ir.Bound(policy)(doubled)) == [
        "%0 = federated_map(bounded[Bounds(-1, 3, step=0.25)], values)",
        "%1 = federated_map(<lambda>, %0)",
        "%2 = federated_sum[ranges=(-2.0..6.0 by 0.5)](%1)",
    ]


def test_place_marks_what_reads_a_hidden_value():
    assert lines(ir.Place(HIDDEN_THRESHOLD)(count_over)) == [
        "%0 = federated_broadcast(%args.threshold)",
        "%1 = federated_map[roles=(client, hidden), under=k0](exceeds, <%args.temperatures, %0>)",
        "%2 = federated_sum[dtypes=(int32), under=k0](%1)",
    ]


def test_encryption_shows_in_the_printed_program():
    assert str(fc.fhe_pipeline().compile(total)) == (
        "(values: {int32}@CLIENTS -> let\n"
        "  %0 = encrypt[key=k0, ranges=(any int32), roles=(client), scheme=bfv](values)"
        " : {bfv:k0(int32)}@CLIENTS\n"
        "  %1 = homomorphic_sum(%0) : bfv:k0(int32)@SERVER\n"
        "  %2 = decrypt[min_clients=3, to=SERVER](%1) : int32@SERVER\n"
        "in %2)"
    )


BFV_SUM = ["encrypt bfv", "homomorphic_sum", "decrypt SERVER"]
TFHE_SUM = ["encrypt tfhe", "homomorphic_map", "homomorphic_sum", "decrypt SERVER"]
SEPARABLE_SUM = ["encrypt separable", *TFHE_SUM[1:]]


def test_a_map_over_public_values_stays_at_the_client_unless_all_are_encrypted():
    assert crossing(count_over) == ["federated_broadcast", *BFV_SUM]
    assert crossing(count_over, maps="all", bounds=IN_DEGREES) == ["federated_broadcast", *TFHE_SUM]


def test_a_hidden_value_and_what_derives_from_it_are_never_broadcast():
    @fc.federated_computation(at_clients(np.float32), at_server(np.float32))
    def doubled(temperatures, threshold):
        return count_over(temperatures, fc.federated_map(DOUBLE, threshold))

    assert crossing(doubled, hide_from_clients=["threshold"], bounds=IN_DEGREES) == SEPARABLE_SUM


def test_outputs_that_read_nothing_hidden_take_the_cheap_sum():
    both = fc.numpy_computation(lambda x, limit: (exceeds(x, limit), x))

    @fc.federated_computation(at_clients(np.float32), at_server(np.float32))
    def summary(temperatures, threshold):
        limit = fc.federated_broadcast(threshold)
        return fc.federated_sum(fc.federated_map(both, (temperatures, limit)))

    steps = crossing(summary, hide_from_clients=["threshold"], bounds=IN_DEGREES)
    assert steps == BFV_SUM + SEPARABLE_SUM


@pytest.mark.parametrize(
    "after",
    [lambda s: fc.federated_map(DOUBLE, s), lambda s: fc.bounded(s, fc.Bounds(0, 4, clip=True))],
)
def test_hide_sums_opens_only_what_follows_the_sum(after):
    program = over_clients(lambda v: after(fc.federated_sum(v)), np.int32)
    bounds = {"values": fc.Bounds(0, 3)}
    assert crossing(program, bounds=bounds) == BFV_SUM
    assert crossing(program, bounds=bounds, hide_sums=True) == [
        *TFHE_SUM[:-1],
        "homomorphic_map",
        "decrypt SERVER",
    ]


def test_hide_sums_sends_a_broadcast_sum_past_the_server():
    echo = over_clients(lambda v: fc.federated_broadcast(fc.federated_sum(v)), np.int32)
    assert crossing(echo, hide_sums=True) == [*BFV_SUM[:-1], "decrypt CLIENTS"]


def test_what_cannot_be_encrypted_names_the_line_and_the_fix():
    opaque = fc.python_computation(lambda x, t: int(x > t), np.float32, np.float32, result=np.int32)

    @fc.federated_computation(at_clients(np.float32), at_server(np.float32))
    def count(temperatures, threshold):
        flags = fc.federated_map(opaque, (temperatures, fc.federated_broadcast(threshold)))
        return fc.federated_sum(flags)

    with pytest.raises(fc.CompileError, match="(?s)flags = .*hidden.*numpy_computation"):
        fc.fhe_pipeline(HIDDEN_THRESHOLD).compile(count)
    with pytest.raises(fc.CompileError, match="(?s)[Bb]ounds.*values"):
        crossing(
            over_clients(lambda v: fc.federated_map(DOUBLE, fc.federated_sum(v)), np.float32),
            hide_sums=True,
        )


def test_a_large_exact_sum_warns_of_what_bounds_would_save(recwarn):
    large = over_clients(fc.federated_sum, (np.float32, [100_000]))
    crossing(large, bounds={"values": fc.Bounds(-1, 1, step=2**-21)})
    crossing(over_clients(fc.federated_sum, (np.float64, [10])))
    assert not recwarn
    with pytest.warns(fc.CostWarning, match="exact sum of values.*would cut that to about 1.6 MB"):
        crossing(large)


def test_lower_makes_one_exchange_of_sums_that_do_not_wait_for_each_other():
    subtract = fc.numpy_computation(lambda a, b: a - b)

    @fc.federated_computation(at_clients(np.float32))
    def spread(x):
        centred = fc.federated_map(subtract, (x, fc.federated_broadcast(fc.federated_mean(x))))
        return fc.federated_sum(centred), fc.federated_sum(x)

    plan = str(ir.lower(fc.fhe_pipeline().compile(spread)))
    assert re.findall(r"round (\d), client", plan) == ["1", "2"]
    assert plan.count("encrypt_sum") == 3


def test_hide_sums_sends_a_broadcast_map_over_a_sum_past_the_server():
    def echo(values):
        return fc.federated_broadcast(fc.bounded(fc.federated_sum(values), fc.Bounds(0, 99)))

    steps = crossing(
        over_clients(echo, np.int32), hide_sums=True, bounds={"values": fc.Bounds(0, 3)}
    )
    assert steps[-1] == "decrypt CLIENTS" and "decrypt SERVER" not in steps


def test_hide_sums_leaves_a_count_of_the_clients_open():
    def doubled_count(_):
        return fc.federated_map(DOUBLE, fc.federated_sum(fc.federated_value(1, fc.CLIENTS)))

    assert crossing(over_clients(doubled_count, np.int32), hide_sums=True)[-3:] == BFV_SUM


def test_a_hidden_value_is_not_summed_by_itself():
    @fc.federated_computation(at_clients(np.float32), at_server(np.float32))
    def launder(temperatures, threshold):
        limit = fc.federated_broadcast(threshold)
        return fc.federated_sum((fc.federated_map(exceeds, (temperatures, limit)), limit))

    with pytest.raises(fc.CompileError, match="reads nothing of any client's"):
        fc.fhe_pipeline(HIDDEN_THRESHOLD).compile(launder)
