"""The commonest words in clients' notes, exactly, and then with noise on what is published."""

import numpy as np

import fedcomp as fc

WORDS_EACH = 4
_COMMON = ["fever", "cough", "nausea", "rash", "fatigue", "vertigo"]
_random = np.random.default_rng(0)
# Each client has one batch: some common words, and one that no other client has.
NOTES = [
    [[f"name{client}", *_random.choice(_COMMON, 3, p=[0.45, 0.3, 0.1, 0.05, 0.05, 0.05])]]
    for client in range(60)
]

find_words = fc.analytics.heavy_hitters.iblt.build_iblt_computation(
    capacity=100, string_max_bytes=12, max_words_per_user=WORDS_EACH, multi_contribution=False
)


@fc.numpy_computation((np.int64, [None]), np.float64)
def with_noise(counts, scale):
    return counts + fc.random.discrete_gaussian(scale, counts.shape)


def safe_to_publish(counts, scale=3.0):
    """A client adds 1 to at most WORDS_EACH counts. A word of its own has a count of 1, and so is
    shown only if its noise is six scales. The server itself has seen every word."""
    noisy = zip(counts, with_noise(list(counts.values()), scale), strict=True)
    kept = {word: int(count) for word, count in noisy if count >= 1 + 6 * scale}
    return dict(sorted(kept.items()))  # The first order was that of the exact counts.


def run():
    found = find_words(NOTES)
    if found.num_not_decoded:
        raise RuntimeError("The sketch is too small. Raise its capacity.")
    words = [word.decode() for word in found.heavy_hitters]
    return dict(zip(words, found.heavy_hitters_counts.tolist(), strict=True))


if __name__ == "__main__":
    with fc.local_context(fc.fhe_pipeline()):
        counts = run()
    print("The commonest:", list(counts.items())[:3])
    print("With noise:", safe_to_publish(counts))
