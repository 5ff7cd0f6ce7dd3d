"""What each party of a separable map is shown, when the server follows the protocol or does not."""

import attrs
import numpy as np
import pytest

import fedcomp as fc
from fedcomp.core.errors import CryptoError, FormatError
from fedcomp.crypto.bfv import products
from fedcomp.crypto.bfv.messages import ENVELOPE, Kind
from fedcomp.crypto.masks import vectors
from fedcomp.executors.interface import Layer
from fedcomp.plans.payloads import Opaque, PerParty
from fedcomp.protocols import masked_sum
from fedcomp.protocols.separable_map import PROTOCOL, WEIGHTS
from fedcomp.wire import decode_plan, encode_plan
from tests.executors.spies import Spies, Tampering, bytes_in, clear_values_in
from tests.hidden_maps import COMMON
from tests.programs import HIDDEN_THRESHOLD, count_over

READINGS = [68.0, 71.5, 75.0, 71.5]
HISTOGRAMS = np.eye(256, dtype=np.uint32)[[int(2 * reading) for reading in READINGS]]
PIPELINE = fc.fhe_pipeline(HIDDEN_THRESHOLD)
[SPEC] = fc.ir.lower(PIPELINE(count_over)).specs
LAYOUT = SPEC.layout(len(READINGS))


def count(threshold=70.0, wrap=None, keyholders=2):
    with fc.local_context(PIPELINE, wrap=wrap, keyholders=keyholders):
        return count_over(READINGS, threshold)


def test_no_site_or_key_holder_is_sent_anything_that_shows_the_hidden_value():
    runs = [Spies(), Spies(), Spies()]
    assert [*map(count, (0.0, 127.5, 127.5), runs)] == [4, 0, 0]
    for party in runs[0].received.keys() - {"server"}:
        assert len({spies.plans[party].digest for spies in runs}) == 1
        assert len({len(bytes_in(spies.received[party])) for spies in runs}) == 1
        assert not any(clear_values_in(spies.received[party]) for spies in runs)
    # Tables of all ones and all zeros look as unlike as two encryptions of the same one.
    ones, zeros, again = (
        np.frombuffer(next(x for x in spies.sent["server"] if is_weights(x)).parts[0], np.uint8)
        for spies in runs
    )
    assert np.mean(ones == zeros) == pytest.approx(np.mean(zeros == again), abs=0.002)
    assert np.mean(ones == zeros) < 0.01


def is_weights(payload):
    return getattr(payload, "kind", None) == WEIGHTS.name


def with_body(change):
    """Rewrites the question under a valid header and checksum, as a server could."""

    def rewritten(payload):
        body = change(bytes(ENVELOPE.unwrap(Kind.QUESTION, payload.parts[0]).body))
        header = products._header(LAYOUT.lanes[0], body[: products._KEY_BYTES])
        return WEIGHTS.pack(ENVELOPE.wrap(Kind.QUESTION, header, [body]))

    return rewritten


@pytest.mark.parametrize(
    "change",
    [
        lambda body: bytes(products._KEY_BYTES) + body[products._KEY_BYTES :],
        lambda body: body[: products._KEY_BYTES] + body[:331_776],
    ],
    ids=["a key of zeros", "a ciphertext that is all noise"],
)
def test_whatever_a_question_extracts_unmasks_only_the_cohorts_total(change, monkeypatch):
    """The worst that a malformed question can do is to reveal all that its answer was made from."""
    multiplied, answer, spies = [], products.answer, Spies()

    def noting(lane, question, values):
        multiplied.append(values[0].ravel().copy())
        return answer(lane, question, values)

    monkeypatch.setattr(products, "answer", noting)
    tamper = Tampering("server", WEIGHTS.name, with_body(change))
    with pytest.raises(CryptoError):
        count(wrap=lambda name, target: spies(name, tamper(name, target)), keyholders=1)
    [masks] = multiplied
    uploads = [
        LAYOUT.shape.read(vectors.Kind.MASKED, spies.sent[f"client{i}"][0].parts[0])[1][0][:256]
        for i in range(len(READINGS))
    ]
    np.testing.assert_array_equal(sum(uploads) - masks, HISTOGRAMS.sum(0))
    for some in (uploads[0], uploads[0] - masks, sum(uploads[1:]) - masks):
        assert np.mean(some > 2**16) > 0.99


def test_a_key_holder_answers_once_and_for_the_whole_cohort():
    class AskingAgain(Layer):
        async def execute(self, request):
            reply = await self.target.execute(request)
            if request.round == 1:
                again = await self.target.execute(request)
                assert bytes_in(again.values.values()) == bytes_in(reply.values.values()) != b""
            return reply

    assert count(wrap=lambda name, x: AskingAgain(x) if name == "keyholder2" else x) == 3

    def one_site(payload):
        return PerParty({k: Opaque(v.kind, v.parts[:1]) for k, v in payload.by_name.items()})

    class Narrowing(Layer):
        async def execute(self, request):
            reply = await self.target.execute(request)
            values = {k: one_site(v) if type(v) is PerParty else v for k, v in reply.values.items()}
            return attrs.evolve(reply, values=values)

    with pytest.raises(CryptoError, match="not one from each"):
        count(wrap=lambda name, target: Narrowing(target) if name == "server" else target)


def test_no_plan_has_a_key_holder_release_these_masks():
    view = fc.ir.lower(PIPELINE(count_over)).views[fc.protocols.Role.KEYHOLDER]
    phases = list(view.rounds[1].phases)
    *receiving, weigh, send = phases[-1]
    release = attrs.evolve(weigh, command=masked_sum.release_masks, args=weigh.args[:2])
    phases[-1] = (*receiving, release, send)
    rounds = (view.rounds[0], attrs.evolve(view.rounds[1], phases=tuple(phases)), *view.rounds[2:])
    with pytest.raises(FormatError, match="release_masks"):
        decode_plan(encode_plan(attrs.evolve(view, rounds=rounds)))


@pytest.mark.parametrize("part", [0, 1], ids=["product", "spare words"])
def test_a_damaged_reply_is_an_error_and_never_a_number(part):
    def flipped(payload):
        parts = list(payload.parts)
        parts[part] = parts[part][:-1] + bytes([parts[part][-1] ^ 1])
        return Opaque(payload.kind, tuple(parts))

    with pytest.raises(CryptoError, match="damaged|do not cancel"):
        count(wrap=Tampering("keyholder2", "encrypted products", flipped))


@pytest.mark.parametrize("name", COMMON)
def test_a_plan_comes_back_the_same(name):
    plan = fc.ir.lower(fc.fhe_pipeline(COMMON[name].policy())(COMMON[name].computation()))
    for each in (plan, *plan.views.values()):
        assert decode_plan(encode_plan(each)).digest == each.digest


def variants(parts):
    """Each with one item left out, or replaced."""
    for index, item in enumerate(parts):
        nested = variants(item) if isinstance(item, tuple) else ()
        for other in (*nested, None, -7, 2**40, fc.TensorType(np.int64, [2**40]), ()):
            yield (*parts[:index], other, *parts[index + 1 :])
        yield (*parts[:index], *parts[index + 1 :])


def test_a_malformed_spec_is_refused_or_stays_within_the_limits():
    case, refused = COMMON["histogram"], 0
    [spec] = fc.ir.lower(fc.fhe_pipeline(case.policy())(case.computation())).specs
    for parts in variants(PROTOCOL.encode_spec(spec)):
        try:
            decoded = PROTOCOL.decode_spec(parts)
        except fc.FedcompError:
            refused += 1
        else:
            assert decoded.layout(4).shape.message_bytes < 2**20
    assert refused > 100
