"""scikit-learn's 8 x 8 digits, shared out unevenly between three sites.

Run `python -m examples.learning.digits FOLDER` to write one .npz file for each site.
"""

import sys
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits

SITES = ("A", "B", "C")


def load():
    """Returns each site's data by name, and a test set. A site has mostly every third digit."""
    images, labels = load_digits(return_X_y=True)
    x, y = (images / 16).astype(np.float32).reshape(-1, 8, 8, 1), labels.astype(np.int32)
    random = np.random.default_rng(0)
    owners = np.where(random.random(len(y)) < 0.5, y % 3, random.integers(3, size=len(y)))
    owners[::5] = -1
    test, *sites = ({"x": x[owners == owner], "y": y[owners == owner]} for owner in range(-1, 3))
    return dict(zip(SITES, sites, strict=True)), test


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    for site, data in load()[0].items():
        np.savez(folder / f"{site}.npz", **data)
