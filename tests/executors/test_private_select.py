"""`federated_select` under encryption."""

import attrs
import numpy as np
import pytest

import fedcomp as fc
from fedcomp.core.errors import CryptoError
from fedcomp.plans.checker import check_plan
from fedcomp.plans.payloads import Opaque
from fedcomp.plans.plan import Ref, Round
from fedcomp.plans.roles import Phase, Role
from fedcomp.protocols import select_rows
from fedcomp.wire import decode_plan, encode_plan
from tests.executors.spies import Spies, Tampering, bytes_in, clear_values_in
from tests.programs import encrypted, selecting, sum_of_selected

TABLE = np.random.default_rng(0).normal(size=(5000, 3)).astype(np.float32)
select = selecting(fc.TensorType(np.float32, [None, 3]), lambda table, key: table[key])


def test_each_client_gets_its_rows_bit_for_bit():
    table = TABLE.copy()
    table[7] = np.nan, -0.0, np.inf
    keys = [[0, 4999, 7, 7], [], [1234]]
    with encrypted():
        found = select(keys, 4999, table)
    assert [np.array(rows).tobytes() for rows in found] == [table[own].tobytes() for own in keys]


def test_the_server_sees_nothing_of_the_keys_but_their_number():
    runs = [Spies(), Spies()]
    for spies, keys in zip(runs, ([0, 0], [9, 3]), strict=True):
        with fc.local_context(fc.fhe_pipeline(), wrap=spies):
            select([keys], 9, TABLE[:10])
    assert [clear_values_in(spies.sent["client0"]) for spies in runs] == [[], []]
    assert len({len(bytes_in(spies.sent["client0"])) for spies in runs}) == 1
    assert not runs[0].plans["client0"].programs
    assert TABLE[0].tobytes() not in bytes_in(runs[0].received["client0"])


def test_rows_can_be_text_and_structs_of_any_size():
    def pick(table, key):
        return {"name": table["names"][key], "first": table["numbers"][:key], "odd": key % 2 == 1}

    member = {"names": fc.TensorType(str, [3]), "numbers": fc.TensorType(np.int64, [3])}
    computation = selecting(member, pick)
    arguments = [[2, 0], [1]], 2, {"names": ["", "Zoë\0", "x" * 99], "numbers": [-1, 2**62, 3]}
    with encrypted():
        found = computation(*arguments)
    np.testing.assert_equal(found, computation(*arguments))
    assert found[0][0]["first"].tolist() == [-1, 2**62]


def test_a_max_key_past_the_table_matters_only_to_a_client_that_asks_for_it():
    with encrypted():
        np.testing.assert_array_equal(select([[2]], 3, TABLE[:3]), [TABLE[2:3]])
        with pytest.raises(fc.InvalidValueError, match="fails for one of the keys"):
            select([[3]], 3, TABLE[:3])
        for keys, largest in [([4], 3), ([-1], 3), ([0], -1)]:
            with pytest.raises(fc.BoundsError, match="negative or above max_key"):
                select([keys], largest, TABLE[:3])
        assert select([[]], -1, TABLE[:3]) == [[]]


@pytest.mark.parametrize(("keys", "largest"), [([0], 2**31 - 1), ([0] * 5000, 4999)])
def test_what_is_too_large_is_refused_with_the_way_out(keys, largest):
    with encrypted(), pytest.raises(fc.InvalidValueError, match="allow_clear"):
        select([keys], largest, TABLE)


@pytest.mark.parametrize("sums", ["bfv", "masks"])
def test_selected_rows_can_be_summed(sums):
    with fc.local_context(fc.fhe_pipeline(fc.Encryption(sums=sums)), keyholders=2):
        assert sum_of_selected([[0, 1], [2], [2, 2]], 2, [1, 20, 300]) == 921


def test_a_damaged_question_is_an_error():
    cut = Tampering("client0", "encrypted keys", lambda x: Opaque(x.kind, (b"", x.parts[1])))
    with fc.local_context(fc.fhe_pipeline(), wrap=cut), pytest.raises(CryptoError, match="damaged"):
        select([[0]], 2, TABLE[:3])


@pytest.mark.parametrize("spec", [fc.TensorType(str, [None]), fc.TensorType(np.int8, [None, 2])])
def test_a_row_of_garbage_is_an_error(spec):
    for filler in (1, 2**31 + 1, 2**32 - 255):
        with pytest.raises(fc.FedcompError):
            select_rows.read_row([spec], np.full(6, filler))


def test_no_plan_has_a_client_send_its_key():
    view = fc.ir.lower(fc.fhe_pipeline()(select)).views[Role.CLIENT]
    phases = list(view.rounds[1].phases)
    *before, send = phases[Phase.CLIENTS]
    [key] = next(x.results for x in before if x.command.name == "make_client_key")
    for kind in ("client's key", "encrypted keys"):
        phases[Phase.CLIENTS] = (*before, attrs.evolve(send, target=kind, args=(Ref(key),)))
        rounds = (view.rounds[0], Round(tuple(phases)), *view.rounds[2:])
        with pytest.raises(fc.FormatError, match="No client's key is sent|sends no encrypted keys"):
            check_plan(attrs.evolve(view, rounds=rounds), Role.CLIENT)


def test_its_plan_and_its_explanation():
    plan = fc.ir.lower(fc.fhe_pipeline()(sum_of_selected))
    for each in (plan, *plan.views.values()):
        assert decode_plan(encode_plan(each)).digest == each.digest
    text = " ".join(fc.explain(sum_of_selected).text.split())
    assert "the server learns the length of keys, but no key" in text
    assert "IN THE CLEAR" not in text
    shown = fc.explain(sum_of_selected, fc.Encryption(allow_clear="federated_select"))
    assert "IN THE CLEAR" in shown
