import glob
import re
import sys
from pathlib import Path

from fedcomp.cli.main import main


def test_the_demo_shows_encrypted_answers_beside_pooled_ones(capsys, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "concrete", None)
    monkeypatch.setenv("FEDCOMP_HOME", str(tmp_path))
    assert main(["demo"]) == 0
    printed = capsys.readouterr()
    assert re.search(r"radius +569 +569 +14\.12729 +14\.12729", printed.out)
    assert "encrypted 173, pooled 173" in printed.out and "The server saw" in printed.out
    assert "masked 212, pooled 212" in printed.out and "3 key holders" in printed.out
    assert "loading the data" in printed.err


def test_the_demos_files_make_a_report_and_are_never_written_over(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["demo", "--write-files", "hospitals"]) == 0
    files = glob.glob("hospitals/*.csv")
    assert main(["count", *files, "--where", "radius>15", "--report", "report.html"]) == 0
    page = Path("report.html").read_text("utf-8")
    assert "<td>173</td><td>569</td>" in page and "Who saw what" in page
    assert main(["demo", "--write-files", "hospitals"]) == 1
