"""A study's queries may hold any collection, and sites must agree on their digests."""

from fedcomp.core.structural import digest_of


def test_a_collection_has_the_digest_of_its_items():
    assert digest_of([1, "a"]) == digest_of({"x": 1, "y": "a"}.values()) == digest_of((1, "a"))
    assert digest_of([1, "a"]) != digest_of(["a", 1])
    assert digest_of({"x": 1}) != digest_of({"x": 2})
    assert [*{0, 8}] != [*{8, 0}]
    assert digest_of({0, 8}) == digest_of({8, 0}) != digest_of({0, 9})
