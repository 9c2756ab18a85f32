import argparse
import re
import tempfile
from pathlib import Path

import pytest

from ddpm_fast.cli import outputs
from ddpm_fast.cli.options import UsageError


@pytest.mark.parametrize("target", ["absent/result.json", "link.json"], ids=["dangling", "loop"])
def test_unresolvable_symlink_is_rejected(tmp_path, target):
    (tmp_path / "link.json").symlink_to(target)
    with pytest.raises(argparse.ArgumentTypeError, match=f"a link to {target}"):
        outputs.parse_output_path(str(tmp_path / "link.json"))


def test_write_follows_symlink_and_preserves_mode(tmp_path):
    file, link = tmp_path / ("x" * 255), tmp_path / "link.json"
    link.symlink_to(file)
    outputs.write_file(outputs.parse_output_path(str(link)), b"first")
    file.chmod(0o600)
    outputs.write_file(outputs.parse_output_path(str(link)), b"second")
    assert file.read_bytes() == b"second" and file.stat().st_mode & 0o777 == 0o600
    assert link.is_symlink() and set(tmp_path.iterdir()) == {file, link}


def test_file_descriptor_output_appends(tmp_path):
    with (tmp_path / "log").open("ab", buffering=0) as log:
        log.write(b"earlier, ")
        outputs.write_file(outputs.parse_output_path(f"/dev/fd/{log.fileno()}"), b"later")
    assert (tmp_path / "log").read_bytes() == b"earlier, later"


def test_failed_write_saves_temporary_file(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises(UsageError, match=r"can't write .*gone") as error:
        outputs.write_file(tmp_path / "gone/result.json", b"hours of work")
    assert Path(re.search("The result is in (.*)", str(error.value))[1]).read_bytes() == b"hours of work"
