import os

import pytest

from fedcomp.core.files import replacing


def test_a_failure_leaves_the_old_file_and_names_the_one_at_fault(tmp_path):
    (path := tmp_path / "out").write_bytes(b"old")
    with pytest.raises(FileNotFoundError, match="absent"), replacing(path) as file:
        file.write((tmp_path / "absent").read_bytes())
    with pytest.raises(FileNotFoundError, match="nowhere/out'"):
        with replacing(tmp_path / "nowhere" / "out"):
            pass
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"old"]


def test_a_private_file_is_private_from_its_first_byte(tmp_path):
    with replacing(tmp_path / "keys", 0o600) as file:
        assert os.fstat(file.fileno()).st_mode & 0o077 == 0
    assert (tmp_path / "keys").stat().st_mode & 0o777 == 0o600
