import numpy as np
import pytest

import fedcomp as fc
from fedcomp import ir
from tests.programs import at_clients, at_server, count_over, over_clients, total


def test_the_identity_pass_keeps_the_hash():
    assert hash(fc.CompilerPipeline(lambda c: c).compile(count_over)) == hash(count_over)


def test_any_hashable_computation_goes_through():
    class Custom(fc.Computation):
        type_signature = None

        def __call__(self):
            return 1

        def __hash__(self):
            return 7

    custom = Custom()
    assert fc.CompilerPipeline(lambda c: c).compile(custom) is custom


def test_results_are_cached_by_structure_in_a_bounded_cache():
    seen = []
    pipeline = fc.CompilerPipeline(lambda c: seen.append(c) or c)

    def constant(value):
        return fc.federated_computation(lambda: value)

    pipeline.compile(constant(0))
    pipeline.compile(constant(0))
    assert len(seen) == 1
    for value in [*range(1, 100), 0]:
        pipeline.compile(constant(value))
    assert len(seen) == 101


def test_a_users_pass_composes_with_encryption():
    def cap_each_client(computation):
        def rule(node):
            match node:
                case ir.Call(ir.Intrinsic("federated_sum"), argument):
                    bounds = (fc.Bounds(0, 10, clip=True),)
                    capped = ir.call_intrinsic("bounded", argument, bounds=bounds)
                    return ir.call_intrinsic("federated_sum", capped)
            return node

        return computation.rewrite(rule)

    with fc.local_context(fc.CompilerPipeline(cap_each_client, fc.fhe_pipeline())):
        assert total([1, 2, 300]) == 13


def test_a_bad_pass_is_named():
    def forgets_to_return(computation):
        pass

    with pytest.raises(TypeError, match="forgets_to_return returned a NoneType"):
        fc.CompilerPipeline(forgets_to_return).compile(total)
    with pytest.raises(fc.CompileError, match="changed the type"):
        fc.CompilerPipeline(lambda c: count_over).compile(total)


@pytest.mark.parametrize(
    "make",
    [
        lambda: fc.CompilerPipeline(3),
        lambda: fc.CompilerPipeline().compile(lambda: 1),
        lambda: fc.fhe_pipeline({"min_clients": 1}),
        lambda: fc.ExecutionContext(lambda cardinalities: None),
        lambda: fc.local_context(fc.Encryption()),
        lambda: fc.set_default_context(fc.fhe_pipeline()),
        lambda: fc.Encryption(bounds={"x": (0, 1)}),
        lambda: fc.Encryption(hide_from_clients=[["a", "b"]]),
    ],
)
def test_arguments_of_the_wrong_kind_are_refused(make):
    with pytest.raises(fc.TypeMismatchError):
        make()


def test_passing_fhe_pipeline_uncalled_never_runs_in_the_clear():
    with fc.local_context(fc.fhe_pipeline), pytest.raises(TypeError, match="Encryption"):
        total([1, 2, 3])


@pytest.mark.parametrize(
    "options", [{"maps": "some"}, {"min_clients": 0}, {"allow_clear": ["federated_sum"]}]
)
def test_a_policy_with_unusable_values_is_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        fc.Encryption(**options)


def test_a_policy_is_frozen():
    bounds = {"values": fc.Bounds(0, 1)}
    policy = fc.Encryption(bounds=bounds)
    bounds.clear()
    assert {policy} == {fc.Encryption(bounds={"values": fc.Bounds(0.0, 1.0)})}
    with pytest.raises(TypeError):
        policy.bounds["other"] = fc.Bounds(0, 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hide_from_clients": ["treshold"]}, "It has: temperatures, threshold"),
        ({"bounds": {("threshold", "x"): fc.Bounds(0, 1)}}, "threshold has no such field"),
        ({"bounds": {"threshold": fc.Bounds([0, 0], 1)}}, "do not fit threshold"),
        ({"hide_from_clients": ["temperatures"]}, "clients hold themselves"),
    ],
)
def test_a_policy_that_does_not_fit_the_program_is_refused(options, message):
    with pytest.raises(fc.CompileError, match=message):
        fc.fhe_pipeline(fc.Encryption(**options)).compile(count_over)


def test_the_longest_path_gives_a_field_its_bounds():
    bounds = {("values", "b"): fc.Bounds(0, 2, clip=True), "values": fc.Bounds(0, 1, clip=True)}
    summed = over_clients(fc.federated_sum, {"a": np.int32, "b": np.int32})
    with fc.local_context(fc.fhe_pipeline(fc.Encryption(bounds=bounds))):
        assert summed([{"a": 5, "b": 5}] * 3) == {"a": 3, "b": 6}


def test_ten_thousand_chained_steps_trace_compile_and_run():
    increment = fc.numpy_computation(lambda x: x + 1, np.int32)

    @fc.federated_computation(at_clients(np.int32), at_server(np.int32))
    def chain(values, offset):
        for _ in range(5000):
            values = fc.federated_map(increment, values)
            offset = fc.federated_map(increment, offset)
        return fc.federated_sum(values), offset

    with fc.local_context(fc.fhe_pipeline()):
        assert chain([1, 2, 3], 7) == (15006, 5007)
    assert str(chain).count("\n") == 10002
