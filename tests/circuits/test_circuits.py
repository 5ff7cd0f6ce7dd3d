import io
import json
import zipfile
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

import fedcomp as fc
from examples import hidden_histogram, hidden_threshold
from fedcomp.circuits import Client, Server, archive, generate_keys, simulate_unencrypted
from fedcomp.circuits.blueprint import compile_under
from tests.circuits.make_fixtures import CALLS, FIXTURES
from tests.processes import output_of

EXAMPLES = pytest.mark.parametrize("example", CALLS, ids=lambda example: CALLS[example][0])
AT_CLIENTS = fc.FederatedType(np.int32, fc.CLIENTS)
SMALL = fc.Bounds(0, 15)


@fc.federated_computation(
    AT_CLIENTS,
    fc.FederatedType({"cut": np.int32, "shift": np.int32, "unit": np.float32}, fc.SERVER),
)
def share_over(values, query):
    """Has a public and a hidden field, a mean, and a clear step after the opening."""
    over = fc.numpy_computation(lambda x, shift, cut: (x + shift > cut).astype(np.float32))
    shift, cut = fc.federated_broadcast(query.shift), fc.federated_broadcast(query.cut)
    mean = fc.federated_mean(fc.federated_map(over, (values, shift, cut)))
    return {"share": fc.federated_map(fc.numpy_computation(lambda x, y: x * y), (mean, query.unit))}


POLICY = fc.Encryption(
    hide_from_clients=[("query", "cut")],
    bounds={"values": SMALL, ("query", "cut"): SMALL, ("query", "shift"): SMALL},
)


@pytest.fixture(scope="module")
def parties():
    with Server.create(share_over, POLICY, max_clients=4) as server:
        keys = generate_keys(server.client_specs)
        server.load_keys(keys.evaluation)
        with Client(server.client_specs, keys.secret) as client:
            uploads = [client.encrypt(values=x, query={"shift": 2}) for x in (1, 6, 7, 15, 9)]
            yield SimpleNamespace(server=server, client=client, keys=keys, uploads=uploads)


def test_each_party_gives_only_what_it_knows(parties):
    result = parties.server.run(parties.uploads[:4], query={"cut": 8, "shift": 2})
    assert parties.client.decrypt(result, query={"unit": 100.0}) == {"share": 50.0}
    assert share_over([1, 6, 7, 15], {"cut": 8, "shift": 2, "unit": 100.0}) == {"share": 50.0}
    with pytest.raises(fc.TypeMismatchError, match="Finishing the result needs query.unit"):
        parties.client.decrypt(result)
    with pytest.raises(fc.TypeMismatchError, match="no parameter value. It has: values, query"):
        parties.client.encrypt(value=1)
    with pytest.raises(fc.BoundsError, match="values"):
        parties.client.encrypt(values=16, query={"shift": 2})


@pytest.mark.parametrize("count", [0, 2, 5])
def test_a_cohort_outside_the_limits_is_refused(parties, count):
    with pytest.raises(fc.CohortError, match=f"from 3 to 4 clients, not {count}"):
        parties.server.run(parties.uploads[:count], query={"cut": 8, "shift": 2})


def test_a_public_value_must_be_the_same_at_the_server(parties):
    with pytest.raises(fc.CryptoError, match="other values than the server's"):
        parties.server.run(parties.uploads[:3], query={"cut": 8, "shift": 3})


def test_damaged_and_foreign_bytes_are_refused(parties):
    server, keys, query = parties.server, parties.keys, {"cut": 8, "shift": 2}
    result = server.run(parties.uploads[:3], query=query)
    uses = [
        (keys.secret, lambda data: Client(server.client_specs, data)),
        (keys.evaluation, server.load_keys),
        (parties.uploads[0], lambda data: server.run([data, *parties.uploads[1:3]], query=query)),
        (result, parties.client.decrypt),
    ]
    for whole, use in uses:
        for bad in (b"", whole[:-1], whole[:40] + bytes([whole[40] ^ 1]) + whole[41:]):
            with pytest.raises(fc.CryptoError, match="damaged"):
                use(bad)
        with pytest.raises(fc.TypeMismatchError, match="Expected bytes"):
            use("text")
    with pytest.raises(fc.CryptoError, match="another circuit"):
        Client(server.client_specs, (FIXTURES / "count_over.secret").read_bytes())
    with Client(server.client_specs, generate_keys(server.client_specs).secret) as stranger:
        with pytest.raises(fc.CryptoError, match="under another key"):
            stranger.decrypt(result)
    assert repr(keys) == "Keys()"


def test_cleanup_ends_the_process_and_a_later_use_starts_another(parties):
    query = {"cut": 8, "shift": 2, "unit": 3.0}
    parties.server.run(parties.uploads[:3], query=query)
    before = len(psutil.Process().children())
    parties.server.cleanup()
    assert len(psutil.Process().children()) == before - 1
    result = parties.server.run(parties.uploads[:3], query=query)
    assert parties.client.decrypt(result, query=query) == {"share": 1.0}


def test_a_saved_circuit_runs_in_a_new_process(tmp_path):
    policy = hidden_threshold.policy
    with Server.create(hidden_threshold.count_over, policy, max_clients=3) as server:
        keys = generate_keys(server.client_specs)
        server.load_keys(keys.evaluation)
        server.save(tmp_path / "server.zip")
    code = """if True:
        from pathlib import Path
        import fedcomp as fc
        uploads = [path.read_bytes() for path in Path().glob("*.upload")]
        Path("result").write_bytes(fc.circuits.Server.load("server.zip").run(uploads, threshold=70))
    """
    with Client(server.client_specs, keys.secret) as client:
        for reading in (68.0, 71.5, 75.0):
            (tmp_path / f"{reading}.upload").write_bytes(client.encrypt(temperatures=reading))
        output_of("-c", code, cwd=tmp_path)
        assert client.decrypt((tmp_path / "result").read_bytes()) == 2
    with zipfile.ZipFile(tmp_path / "server.zip") as saved:
        assert saved.namelist() == ["circuit.json", "computation.fc", "evaluation.keys"]


def test_with_no_sum_each_client_gets_its_own_result():
    @fc.federated_computation(AT_CLIENTS)
    def doubled(values):
        return fc.federated_map(fc.numpy_computation(lambda x: 2 * x + 1), values)

    policy = fc.Encryption(maps="all", bounds={"values": SMALL})
    assert simulate_unencrypted(doubled, policy, [0, 7, 15]) == [1, 15, 31]
    with Server.create(doubled, policy, max_clients=3) as server:
        keys = generate_keys(server.client_specs)
        server.load_keys(keys.evaluation)
        with Client(server.client_specs, keys.secret) as client:
            results = server.run([client.encrypt(values=x) for x in (15, 0)])
            assert [client.decrypt(result) for result in results] == [31, 1]


@EXAMPLES
def test_the_simulation_gives_the_examples_results(example):
    name, own, hidden, expected = CALLS[example]
    with fc.record() as transcript:
        result = simulate_unencrypted(getattr(example, name), example.policy, **own, **hidden)
    assert np.array_equal(result, expected)
    assert list(transcript) == []


@EXAMPLES
def test_keys_and_results_of_version_1_fit_todays_circuit(example):
    name, _, _, expected = CALLS[example]
    specs, secret, result = (
        (FIXTURES / f"{name}.{part}").read_bytes() for part in ("zip", "secret", "result")
    )
    with Client(specs, secret) as client:
        assert np.array_equal(client.decrypt(result), expected)


def test_a_server_of_version_1_runs_with_its_keys():
    with Server.load(FIXTURES / "histogram.zip") as server:
        with Client(server.client_specs, (FIXTURES / "histogram.secret").read_bytes()) as client:
            uploads = [client.encrypt(ages=age) for age in (0, 17, 18, 126)]
            result = server.run(uploads, edges=[0, 18, 65, 127])
            assert client.decrypt(result).tolist() == [2, 1, 1]


def rewritten(changes, compression=zipfile.ZIP_STORED):
    file = io.BytesIO()
    with zipfile.ZipFile(FIXTURES / "histogram.zip") as old:
        members = {name: old.read(name) for name in old.namelist()} | changes
    with zipfile.ZipFile(file, "w", compression) as new:
        for name, content in members.items():
            if content is not None:
                new.writestr(name, content)
    return file.getvalue()


def test_a_bad_archive_is_refused(tmp_path):
    whole, path = (FIXTURES / "histogram.zip").read_bytes(), tmp_path / "server.zip"
    concretes = {"circuit.json": None, "computation.fc": None, "sharedlib.so": b"\x7fELF"}
    for data, error, reason in [
        (b"", fc.FormatError, "damaged"),
        (whole[: len(whole) // 2], fc.FormatError, "damaged"),
        (whole.replace(b"edges", b"ledge"), fc.FormatError, "damaged"),
        (rewritten(concretes), fc.FormatError, "not a fedcomp circuit"),
        (rewritten({}, zipfile.ZIP_DEFLATED), fc.FormatError, "compressed"),
        (rewritten({"circuit.json": json.dumps({"version": 2})}), fc.FormatError, "newer format"),
        (rewritten({"computation.fc": b"x" * 40}), fc.FormatError, "fedcomp"),
        (
            rewritten({"circuit.json": json.dumps({"version": 1, "max_clients": 99})}),
            fc.CryptoError,
            "another circuit",
        ),
    ]:
        path.write_bytes(data)
        with pytest.raises(error, match=reason):
            Server.load(path)


@fc.python_computation(np.int32, result=np.int32)
def opaque(value):
    return value


def test_what_is_not_one_circuit_is_refused():
    histogram, policy = hidden_histogram.histogram, hidden_histogram.policy
    types = histogram.type_signature.parameter

    @fc.federated_computation(*types)
    def with_a_total(ages, edges):
        return histogram(ages, edges), fc.federated_sum(ages)

    @fc.federated_computation(*types)
    def with_python(ages, edges):
        return histogram(fc.bounded(fc.federated_map(opaque, ages), fc.Bounds(0, 127)), edges)

    for computation, chosen, reason in [
        (histogram, fc.Encryption(), "has no circuit"),
        (with_a_total, policy, "has 2 encrypted aggregates"),
        (with_python, policy, "python_computation cannot be part"),
    ]:
        with pytest.raises(fc.CompileError, match=reason):
            Server.create(computation, chosen, max_clients=3)
    foreign = SimpleNamespace(compiled=compile_under(policy, with_python), max_clients=3)
    with pytest.raises(fc.CompileError, match="python_computation cannot be part"):
        generate_keys(archive.to_specs(foreign))


AT_SERVER = fc.FederatedType(np.int32, fc.SERVER)
HIDDEN_CUT = fc.Encryption(hide_from_clients=["cut"], bounds={"values": SMALL, "cut": SMALL})
add = fc.numpy_computation(lambda a, b: a + b)


def count_over(values, cut):
    over = fc.numpy_computation(lambda x, cut: (x > cut).astype(np.int32))
    return fc.federated_sum(fc.federated_map(over, (values, fc.federated_broadcast(cut))))


def test_a_simulation_gives_each_clients_part_of_a_result():
    @fc.federated_computation(AT_CLIENTS, AT_SERVER)
    def both(values, cut):
        count = count_over(values, cut)
        return {"n": count, "own": fc.federated_map(add, (values, fc.federated_broadcast(count)))}

    assert simulate_unencrypted(both, HIDDEN_CUT, [1, 6, 9], 5) == {"n": 2, "own": [3, 8, 11]}


def test_a_hidden_value_is_never_asked_of_whoever_opens():
    @fc.federated_computation(AT_CLIENTS, AT_SERVER)
    def shifted(values, cut):
        return fc.federated_map(add, (count_over(values, cut), cut))

    with pytest.raises(fc.CompileError, match="cut is hidden.*hide_sums=True"):
        Server.create(shifted, HIDDEN_CUT, max_clients=3)


def test_a_random_step_may_run_only_once():
    import tensorflow as tf

    jitter = fc.tf_computation(lambda x: x + tf.random.uniform([], 0, 2, tf.int32), np.int32)

    def jittered(cut):
        return fc.bounded(fc.federated_map(jitter, cut), SMALL)

    @fc.federated_computation(AT_CLIENTS, AT_SERVER)
    def once(values, cut):
        return count_over(values, jittered(cut))

    @fc.federated_computation(AT_CLIENTS, AT_SERVER)
    def twice(values, cut):
        drawn = jittered(cut)
        return count_over(values, drawn), drawn

    assert simulate_unencrypted(once, HIDDEN_CUT, [1, 9, 9], 5) == 2
    with pytest.raises(fc.CompileError, match="may be random, and would run more than once"):
        simulate_unencrypted(twice, HIDDEN_CUT, [1, 9, 9], 5)


def test_a_parameter_with_no_name_goes_by_its_number():
    unnamed = fc.federated_computation(lambda *args: count_over(*args), AT_CLIENTS, AT_SERVER)
    policy = fc.Encryption(hide_from_clients=[(1,)], bounds={(0,): SMALL, (1,): SMALL})
    with Server.create(unnamed, policy, max_clients=3) as server:
        keys = generate_keys(server.client_specs)
        server.load_keys(keys.evaluation)
        with Client(server.client_specs, keys.secret) as client:
            uploads = [client.encrypt(**{"0": value}) for value in (1, 6, 9)]
            assert client.decrypt(server.run(uploads, **{"1": 5})) == 2
