"""Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017; MIT licence), from Debian's package."""

from __future__ import annotations

import argparse
import gzip
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.pages import command_line


def options_and_splits(description: str, rounds: int) -> tuple[argparse.Namespace, Any, Any]:
    """Reads the command line, and then the training set and the test set."""
    parser = command_line(description)
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--rounds", type=int, default=rounds)
    options = parser.parse_args()
    if not options.data.is_dir():
        parser.error(f"{options.data} is missing. Install Debian's dataset-fashion-mnist.")
    return options, _read_split(options.data, "train"), _read_split(options.data, "t10k")


def _read_split(folder: Path, split: str) -> tuple[Any, Any]:
    def read(name: str, header_bytes: int) -> Any:
        data = gzip.decompress((folder / f"{split}-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(data, np.uint8, offset=header_bytes)

    return read("images-idx3", 16).reshape(-1, 28, 28, 1), read("labels-idx1", 8)
