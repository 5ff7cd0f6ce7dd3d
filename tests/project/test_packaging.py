import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import attrs

from tests.processes import ROOT, output_of


def test_the_wheel_runs_outside_the_checkout(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(
        ROOT / "fedcomp", source / "fedcomp", ignore=shutil.ignore_patterns("__pycache__")
    )
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    output_of("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, source)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
        packaged = {name for name in wheel.namelist() if name.startswith("fedcomp/")}
    files = (path for path in (source / "fedcomp").rglob("*") if path.is_file())
    assert packaged == {path.relative_to(source).as_posix() for path in files}

    for site in range(3):
        rows = "".join(f"{10 * site + row}\n" for row in range(10))
        (tmp_path / f"{site}.csv").write_text(f"age\n{rows}")
    # -S keeps the editable install of the checkout off the path.
    output = subprocess.check_output(
        [sys.executable, "-S", "-m", "fedcomp", "stats", "--json", "0.csv", "1.csv", "2.csv"],
        cwd=tmp_path,
        env={"PYTHONPATH": f"{tmp_path / 'site'}:{Path(attrs.__file__).parents[1]}"},
    )
    age = json.loads(output)["columns"]["age"]
    assert (age["count"], age["mean"]) == (30, 14.5)
