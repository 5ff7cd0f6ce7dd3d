import re
import shutil
import tomllib

from tests.processes import ROOT
from tools import generate_protos


def test_generated_code_matches_and_the_check_can_fail(tmp_path, capsys):
    shutil.copytree(ROOT / generate_protos.PACKAGE, tmp_path / generate_protos.PACKAGE)
    proto = tmp_path / generate_protos.PACKAGE / "schema" / "document.proto"
    proto.write_text(proto.read_text() + "message Added {}\n")
    assert generate_protos.main(["--check"], tmp_path) == 1
    stale = re.findall(r"(\w+\.pyi?) is out of date", capsys.readouterr().out)
    assert stale == ["document_pb2.py", "document_pb2.pyi"]


def test_the_protobuf_floor_is_what_the_generated_code_demands():
    generated = (ROOT / generate_protos.PACKAGE / "schema" / "document_pb2.py").read_text()
    version = re.search(r"Protobuf Python Version: ([\d.]+)", generated)[1]
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert f"protobuf>={version}" in project["dependencies"]
