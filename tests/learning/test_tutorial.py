import re
import runpy

import pytest

import fedcomp as fc
from tests.processes import ROOT


def test_the_tutorial_runs_and_prints_its_table(tmp_path, monkeypatch, capsys):
    for module in ("keras", "sklearn", "matplotlib", "dp_accounting"):
        pytest.importorskip(module)
    page = (ROOT / "docs/learning.md").read_text("utf-8")
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "tutorial.py"
    script.write_text("\n".join(re.findall(r"```python\n(.*?)```", page, re.S)), "utf-8")
    runpy.run_path(str(script))
    [table] = re.findall(r"```text\n(.*?)```", page, re.S)
    assert table in capsys.readouterr().out
    assert (tmp_path / "runs/linear/metrics.png").exists()


def test_the_references_examples_run(tmp_path):
    page = (ROOT / "docs/learning-reference.md").read_text("utf-8")
    script = tmp_path / "algorithms.py"
    script.write_text("\n".join(re.findall(r"```python\n(.*?)```", page, re.S)), "utf-8")
    assert runpy.run_path(str(script))["state"].round == 10


def test_the_reference_has_every_public_name():
    page = (ROOT / "docs/learning-reference.md").read_text("utf-8")
    assert [name for name in fc.learning.__all__ if not re.search(rf"`@?{name}\b", page)] == []
