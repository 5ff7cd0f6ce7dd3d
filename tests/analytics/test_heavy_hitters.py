"""Heavy hitters against counting the pooled strings."""

import collections

import numpy as np
import pytest

import fedcomp as fc
from fedcomp.analytics.heavy_hitters.sketch import Sketch
from tests.processes import output_of
from tests.programs import encrypted

build = fc.analytics.heavy_hitters.iblt.build_iblt_computation
WORDS = [[["b", "a"], ["a", "a", "c"]], [["a"], ["d", "b"]], [["b"] * 5], []]


def counts_in(output):
    return dict(zip(output.heavy_hitters, output.heavy_hitters_counts, strict=True))


@pytest.mark.parametrize("context", [fc.local_context, encrypted])
def test_every_string_comes_back_with_its_counts(context):
    random = np.random.default_rng(0)
    odd = [b"", b"\0", b"a\0", b"a", b"\1", b"\xff" * 12, "naïve 語".encode()]
    vocabulary = odd + [random.bytes(random.integers(2, 13)) for _ in range(290)]
    clients = [[vocabulary[i % 297] for i in random.zipf(1.2, 400) - 1] for _ in range(6)]
    with context(), fc.record() as transcript:
        output = build(capacity=300, string_max_bytes=12)([[each] for each in clients])
    pooled = collections.Counter(string for each in clients for string in each)
    assert counts_in(output) == pooled and set(odd) < set(pooled)
    assert output.heavy_hitters_counts.tolist() == sorted(pooled.values(), reverse=True)
    holders = [sum(string in each for each in clients) for string in output.heavy_hitters]
    assert output.heavy_hitters_unique_counts.tolist() == holders
    assert (output.clients, output.num_not_decoded) == (6, 0)
    uploads = {each.encrypted for each in transcript if each.sender.startswith("client")}
    assert uploads == {context is encrypted}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, {b"b": 7, b"a": 4, b"c": 1, b"d": 1}),
        ({"multi_contribution": False}, {b"b": 3, b"a": 2, b"c": 1, b"d": 1}),
        ({"max_words_per_user": 2}, {b"b": 3, b"a": 2, b"d": 1}),
        ({"max_words_per_user": 1, "multi_contribution": False}, {b"a": 2, b"b": 1}),
        ({"k_anonymity": 3}, {b"b": 7}),
        ({"k_anonymity": 4}, {}),
        ({"max_heavy_hitters": 3, "repetitions": 8, "seed": 5}, {b"b": 7, b"a": 4, b"c": 1}),
    ],
)
def test_settings(settings, expected):
    assert counts_in(build(capacity=4, **settings)(WORDS)) == expected


def test_a_long_string_is_cut_between_characters_and_then_counts_once():
    output = build(string_max_bytes=4, multi_contribution=False)(
        [[["ab語", "ab", "abcde", "a語x"]]]
    )
    assert counts_in(output) == {b"ab": 1, b"abcd": 1, "a語".encode(): 1}


def test_a_sketch_that_is_too_full_says_how_much_is_missing_and_invents_nothing():
    strings = [str(number).encode() for number in range(130)]
    output = build(capacity=10)([[strings], [strings]])
    assert set(output.heavy_hitters) < set(strings) and set(output.heavy_hitters_counts) == {2}
    assert output.num_not_decoded == 2 * (130 - len(output.heavy_hitters))


@pytest.mark.parametrize(("capacity", "repetitions"), [(2, 3), (30, 3), (500, 3), (500, 8)])
def test_a_sketch_holds_its_capacity(capacity, repetitions):
    counts = {str(number).encode(): 1 for number in range(capacity)}
    sketches = [Sketch(capacity, 3, repetitions, seed) for seed in range(1500 // max(capacity, 15))]
    read = [len(sketch.decode(sketch.encode(counts))[0]) for sketch in sketches]
    assert read.count(capacity) >= 0.99 * len(sketches)


def test_the_sum_does_not_show_which_strings_share_a_client():
    sketch, strings = Sketch(30, 4, 3, 0), [str(number).encode() for number in range(200)]
    together = sketch.encode(dict.fromkeys(strings, 1))
    np.testing.assert_array_equal(together, sum(sketch.encode({each: 1}) for each in strings))


def test_a_count_past_the_bitwidth_is_an_error():
    with pytest.raises(fc.BoundsError):
        build(secure_sum_bitwidth=2)(WORDS)


@pytest.mark.slow
def test_a_saved_one_runs_in_another_process(tmp_path):
    fc.save(build(), tmp_path / "saved")
    code = "import fedcomp as fc; print(fc.load('saved')([[['x', 'x']]])[1:4])"
    assert "b'x'" in output_of("-c", code, cwd=tmp_path)


@pytest.mark.parametrize(
    "settings",
    [
        {"capacity": 0},
        {"capacity": 10**9},
        {"capacity": None},
        {"repetitions": 2},
        {"seed": -1},
        {"string_max_bytes": 2.5},
        {"max_words_per_user": 0},
        {"multi_contribution": "no"},
    ],
)
def test_a_bad_setting_is_named(settings):
    with pytest.raises((TypeError, ValueError), match=next(iter(settings))):
        build(**settings)
