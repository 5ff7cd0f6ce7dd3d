"""Runs the commands of docs/study.md as they are printed, in an empty folder."""

import json
import re
import shlex
import shutil
import sys

import pandas as pd
import pytest
from statsmodels.duration.hazard_regression import PHReg

from tests.deployment.harness import free_address
from tests.deployment.shell import run_shell
from tests.processes import ROOT

TUTORIAL = (ROOT / "docs" / "study.md").read_text("utf-8")
EXAMPLE = ROOT / "examples" / "study"


def follow(page, folder):
    """Checks each printed block against the output of the commands before it."""
    shutil.copy(EXAMPLE / "write_files.py", folder)
    script, shown = ["set -e", f'python() {{ {shlex.quote(sys.executable)} "$@"; }}'], []
    for kind, block in re.findall(r"^```(\w+)\n(.*?)^```", page, re.S | re.M):
        if kind == "toml":
            assert block == (EXAMPLE / "study.toml").read_text("utf-8")
            (folder / "study.toml").write_text(block, "utf-8")
        elif kind == "sh":
            script += ["echo @@@", block.replace("127.0.0.1:8443", free_address())]
            shown.append("")
        else:
            shown[-1] = block
    printed = run_shell("\n".join(script), folder).split("@@@\n")[1:]
    for expected, found in zip(shown, printed, strict=True):
        for part in expected.split("...\n"):
            assert part in found, found


def assert_pooled(folder, out, *terms):
    rows = pd.concat(pd.read_csv(path).assign(site=path.stem) for path in folder.glob("sites/*"))
    rows = rows[rows.age >= 2]
    design = pd.concat(map(rows.eval, ["treat == 'rIFN-g'", "age / 10", *terms]), axis=1)
    days, infected, sites = (rows[name].to_numpy() for name in ("days", "infected", "site"))
    pooled = PHReg(days, design.to_numpy(float), infected, strata=sites, ties="efron").fit()
    found = json.loads((folder / out / "results.json").read_text("utf-8"))["analyses"]["cox"]
    for key, wanted in (("coef", pooled.params), ("se", pooled.bse)):
        assert [term[key] for term in found["terms"].values()] == pytest.approx(wanted, abs=1e-6)


def test_from_an_empty_folder_to_a_local_run(tmp_path):
    follow(TUTORIAL.split("\n## 4.")[0], tmp_path)
    assert_pooled(tmp_path, "local", "inherit == 'autosomal'")
    assert "Patients excluded" in (tmp_path / "local/tables.tex").read_text("utf-8")
    assert "Weight (kg)" in (tmp_path / "rehearsal/dictionary.html").read_text("utf-8")


@pytest.mark.slow
def test_through_approval_to_a_verified_report_and_an_amendment(tmp_path):
    follow(TUTORIAL, tmp_path)
    assert_pooled(tmp_path, "results", "inherit == 'autosomal'")
    assert_pooled(tmp_path, "amended", "sex == 'female'", "inherit == 'autosomal'")
    assert "0.31 (0.16 to 0.62)" in (tmp_path / "paper/figure-3.svg").read_text("utf-8")
    assert "Trial arm" in (tmp_path / "paper/tables.tex").read_text("utf-8")
    assert "Trial arm" not in (tmp_path / "results/tables.tex").read_text("utf-8")


def test_the_readme_runs_the_tutorials_commands():
    readme = (ROOT / "README.md").read_text("utf-8")
    commands = re.findall(r"^\w.* examples/study/(?:(?! --out)[^#\n])*", readme, re.M)
    assert len(commands) == 2
    assert all(line.strip().replace("examples/study/", "") in TUTORIAL for line in commands)
