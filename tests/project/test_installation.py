import importlib.metadata
import shlex
import sys
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from fedcomp.cli.main import main
from fedcomp.core.extras import install_command
from fedcomp.crypto.tfhe.runtime import environment
from tests.processes import ROOT, run_python

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
PINS = [line for line in (ROOT / "requirements.txt").read_text().split() if "==" in line]


def test_the_pins_meet_every_requirement_but_concretes_pytorch():
    versions = {canonicalize_name(name): pin for name, pin in (each.split("==") for each in PINS)}
    wanted = {name: importlib.metadata.requires(name) or [] for name in versions}
    extras = PROJECT["optional-dependencies"].values()
    optional = [text for extra in extras for text in extra]
    pinned = [text for text in optional if canonicalize_name(Requirement(text).name) in versions]
    wanted["fedcomp"] = [*PROJECT["dependencies"], *pinned]
    unmet = []
    for owner, texts in wanted.items():
        for needed in map(Requirement, texts):
            name = canonicalize_name(needed.name)
            if name == "torch" or (needed.marker and not needed.marker.evaluate()):
                continue
            if name not in versions or versions[name] not in needed.specifier:
                unmet.append(f"{owner} needs {needed}")
    assert unmet == []
    assert set(environment.PACKAGES) <= set(PINS)


@pytest.mark.parametrize(
    ("system", "machine", "has_wheel"),
    [
        ("linux", "x86_64", True),
        ("linux", "aarch64", False),
        ("darwin", "arm64", True),
        ("darwin", "x86_64", False),
    ],
)
def test_seal_is_required_only_where_it_has_a_wheel(system, machine, has_wheel):
    [seal] = [Requirement(text) for text in PROJECT["dependencies"] if text.startswith("seal")]
    assert seal.marker.evaluate({"sys_platform": system, "platform_machine": machine}) == has_wheel


def test_without_seal_masks_work_and_bfv_points_to_them():
    done = run_python(
        "-c",
        """
import sys
sys.modules["seal"] = None
import numpy as np
import fedcomp as fc

total = fc.federated_computation(fc.FederatedType(np.int32, fc.CLIENTS))(
    lambda values: fc.federated_sum(values)
)
with fc.local_context(fc.fhe_pipeline(fc.Encryption(sums="masks"))):
    print(total([1, 2, 3]))
with fc.local_context(fc.fhe_pipeline()):
    total([1, 2, 3])
""",
    )
    assert done.stdout == "6\n"
    assert "MissingExtraError: " in done.stderr and 'sums="masks"' in done.stderr


def test_an_extras_command_names_its_packages_and_never_fedcomp():
    for extra in ("office", "demo"):
        words = shlex.split(install_command(extra))
        expected = [t for t in PROJECT["optional-dependencies"][extra] if "fedcomp" not in t]
        assert words[:2] == ["pip", "install"]
        assert list(map(Requirement, words[2:])) == list(map(Requirement, expected))


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDCOMP_HOME", str(tmp_path))
    return tmp_path


def test_setup_refuses_a_python_that_concrete_cannot_use(home, capsys):
    newer = home / "python3.13"
    newer.write_text("#!/bin/sh\necho 3.13\n")
    newer.chmod(0o700)
    assert main(["setup", "tfhe", "--python", str(newer)]) == 1
    assert "needs Python 3.12 or 3.11" in capsys.readouterr().err
    assert not environment.folder().exists()


def test_setup_leaves_alone_a_folder_that_it_did_not_make(home, capsys):
    environment.folder().mkdir()
    (environment.folder() / "notes.txt").write_text("mine")
    assert main(["setup", "tfhe", "--python", sys.executable]) == 1
    assert "fedcomp did not make it" in capsys.readouterr().err
    assert (environment.folder() / "notes.txt").read_text() == "mine"


def test_a_failed_setup_says_why_and_leaves_nothing(home, capsys):
    lacking = home / "python3.12"
    lacking.write_text(
        '#!/bin/sh\n[ "$2" = -c ] && exec echo 3.12\necho "ensurepip is not available"; exit 1\n'
    )
    lacking.chmod(0o700)
    assert main(["setup", "tfhe", "--python", str(lacking)]) == 1
    assert "ensurepip is not available" in capsys.readouterr().err
    assert not environment.folder().exists()
