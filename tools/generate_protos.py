"""Generates the code of every .proto file under fedcomp/wire, or checks that it is current."""

from __future__ import annotations

import argparse
import re
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PACKAGE = Path("fedcomp", "wire")
_GENERATED = ("*_pb2.py", "*_pb2.pyi", "*_pb2_grpc.py", "*_pb2_grpc.pyi")
_SERVICE = re.compile(r"^\s*service\s+\w+", re.MULTILINE)


def _protoc(root: Path, out: Path, generators: list[str], protos: list[Path]) -> None:
    # The plugins of this interpreter's environment, which need not be on PATH.
    scripts = {file.name: file.locate() for file in metadata.files("mypy-protobuf") or ()}
    plugins = [f"protoc-gen-{name}" for name in generators if name.startswith("mypy")]
    command = [sys.executable, "-m", "grpc_tools.protoc", "--proto_path=."]
    command += [f"--plugin={plugin}={scripts[plugin]}" for plugin in plugins]
    command += [f"--{name}_out={'quiet:' * name.startswith('mypy')}{out}" for name in generators]
    if subprocess.run([*command, *map(str, protos)], cwd=root, check=False).returncode:
        raise SystemExit("protoc failed. It needs grpcio-tools and mypy-protobuf.")


def _generated_under(root: Path) -> dict[Path, bytes]:
    paths = (path for pattern in _GENERATED for path in (root / PACKAGE).rglob(pattern))
    return {path.relative_to(root): path.read_bytes() for path in paths}


def generate(root: Path) -> dict[Path, bytes]:
    """Returns what each generated file should hold."""
    protos = sorted(path.relative_to(root) for path in (root / PACKAGE).rglob("*.proto"))
    services = [path for path in protos if _SERVICE.search((root / path).read_text("utf-8"))]
    with tempfile.TemporaryDirectory() as directory:
        out = Path(directory)
        _protoc(root, out, ["python", "mypy"], protos)
        if services:
            _protoc(root, out, ["grpc_python", "mypy_grpc"], services)
        return _generated_under(out)


def main(arguments: list[str] | None = None, root: Path = ROOT) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="change nothing; fail if out of date")
    check = parser.parse_args(arguments).check
    wanted, found = generate(root), _generated_under(root)
    stale = sorted(path for path in wanted | found if wanted.get(path) != found.get(path))
    for path in stale:
        if check:
            print(f"{path} is out of date. Run: python tools/generate_protos.py")
        elif path in wanted:
            (root / path).write_bytes(wanted[path])
            print(f"wrote {path}")
        else:
            (root / path).unlink()
            print(f"removed {path}")
    return int(check and bool(stale))


if __name__ == "__main__":
    sys.exit(main())
