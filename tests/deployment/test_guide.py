"""Runs the commands of docs/deployment.md as they are printed."""

import re
import shlex
import sys

import attrs
import pytest

from fedcomp.deployment.trust import policy
from fedcomp.deployment.trust.roster import Roster
from tests.deployment.harness import ROOT, free_address
from tests.deployment.shell import run_shell

pytestmark = pytest.mark.slow

GUIDE = (ROOT / "docs" / "deployment.md").read_text("utf-8")


def run_section(title, folder):
    section = GUIDE.split(f"\n## {title}\n")[1].split("\n## ")[0]
    script = ["set -e"]
    for kind, code in re.findall(r"```(sh|python)\n(.*?)```", section, re.DOTALL):
        python = f"{shlex.quote(sys.executable)} -c {shlex.quote(code)}"
        script.append(code if kind == "sh" else python)
    agreed = "$(fedcomp roster show roster.json | sed -n 's/^Fingerprint: //p')"
    text = "\n".join(script).replace("127.0.0.1:8443", free_address())
    for index, name in enumerate("abc"):
        rows = [f"{40 + 3 * row + index},{120 + row}" for row in range(10)]
        (folder / f"{name}.csv").write_text("\n".join(["age,pressure", *rows]))
    return run_shell(text.replace("$AGREED_FINGERPRINT", agreed), folder)


def test_the_trial(tmp_path):
    printed = run_section("A trial", tmp_path)
    assert "has seen every party's private key" in printed
    assert re.search(r"age.*\b54\.5", printed, re.DOTALL)  # The ages are 40 to 69.
    assert "Over 60: 9" in printed
    assert "The policy accepts it." in printed
    assert "chain unbroken" in printed
    assert printed.count("Stopped.") == 4


def test_a_real_deployment(tmp_path):
    printed = run_section("A real deployment", tmp_path)
    assert "Data: patients is a.csv" in printed
    assert "require_approval = true" in printed
    assert "after age &gt;= 45: 8 rows" in (tmp_path / "review.html").read_text("utf-8")
    assert "Approved the study 'Blood pressure from the age of 45'" in printed
    roster = Roster.load(tmp_path / "roster.json")
    assert (roster.sites, roster.keyholders) == (("Bern", "Graz"), ("Ethics", "University"))


@pytest.mark.parametrize("kind", [policy.SitePolicy, policy.KeyHolderPolicy, policy.ServerPolicy])
def test_every_setting_is_documented_with_its_default(kind):
    for line in policy.format_policy(kind(), comments=False).splitlines():
        name, _, default = line.removeprefix("# ").replace(" is not set", " = ").partition(" = ")
        assert name in attrs.fields_dict(kind)
        assert re.search(rf"\| `{name}` \| `?{re.escape(default)}", GUIDE), line
