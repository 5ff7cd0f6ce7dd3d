"""Prints pip constraints that hold each dependency to the lowest version in pyproject.toml."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
for listed in (project["dependencies"], *project["optional-dependencies"].values()):
    for requirement in listed:
        if found := re.match(r"([\w.-]+)>=([\d.]+)", requirement):
            print(f"{found[1]}=={found[2]}")
