"""Output files. Paths are validated before the work starts, and a failed write saves to a temporary file."""

from __future__ import annotations

import argparse
import errno
import json
import os
import shutil
import stat
import tempfile
import uuid
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from ddpm_fast.cli.options import UsageError


def parse_output_path(text: str) -> Path:
    """An argparse type: a path that `write_file` can write."""
    path = Path(os.path.expanduser(text))
    try:
        with suppress(FileNotFoundError):
            if text.endswith(os.sep) or stat.S_ISDIR(path.stat().st_mode):
                raise OSError(errno.EISDIR, "it is a directory")
            if not os.access(path, os.W_OK):
                raise OSError(errno.EACCES, "it is read-only")
        if not _is_stream(path):
            tempfile.TemporaryFile(dir=path.resolve().parent).close()
    except OSError as error:
        target = f", a link to {os.readlink(path)}" if os.path.islink(path) else ""
        raise argparse.ArgumentTypeError(f"can't write {text!r}{target}: {error.strerror}") from error
    return path


def make_directory(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        raise UsageError(f"can't write into {path}: {error.strerror}") from error


def check_distinct_paths(outputs: Mapping[str, Path | None], inputs: Iterable[Path]) -> None:
    """Raise if an output, keyed by its option name, is the same file as an input or another output."""
    descriptions = {_get_file_identity(path): f"the input {path}" for path in inputs}
    for option, path in outputs.items():
        if path is not None and not _is_stream(path):
            if other := descriptions.get(_get_file_identity(path)):
                raise UsageError(f"{option} {path} would overwrite {other}")
            descriptions[_get_file_identity(path)] = f"the result of {option}"


def write_file(path: Path, content: bytes) -> None:
    """Write atomically. On failure, the error names a temporary file that holds the content."""
    try:
        if _is_stream(path):
            with path.open("ab") as stream:
                stream.write(content)
        else:
            _replace_file(path.resolve(), content)
    except OSError as error:
        raise UsageError(
            f"can't write {path}: {error.strerror}. {save_to_temporary_file(content, path.suffix)}"
        ) from error


def write_json(path: Path, result: object) -> None:
    write_file(path, json.dumps(result, indent=2).encode() + b"\n")


def save_to_temporary_file(content: bytes, suffix: str) -> str:
    """Save `content` in the temporary directory, and return a message with its path."""
    try:
        with tempfile.NamedTemporaryFile(prefix="ddpm-fast-", suffix=suffix, delete=False) as temporary_file:
            temporary_file.write(content)
    except OSError as error:
        return f"Saving a copy in the temporary directory also failed: {error.strerror}"
    return f"The result is in {temporary_file.name}"


def _replace_file(path: Path, content: bytes) -> None:
    temporary_path = path.with_name(f".ddpm-fast-{uuid.uuid4().hex}")
    try:
        temporary_path.write_bytes(content)
        if path.exists():
            shutil.copymode(path, temporary_path)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def _is_stream(path: Path) -> bool:
    """Whether `path` is a pipe, a device, or a file descriptor, which the shell may have redirected to a log."""
    descriptor = str(path) in ("/dev/stdout", "/dev/stderr") or str(path.parent) in ("/dev/fd", "/proc/self/fd")
    return path.exists() and (descriptor or not path.is_file())


def _get_file_identity(path: Path) -> tuple[int, int] | str:
    try:
        status = path.stat()
    except OSError:
        return os.path.realpath(path)
    return status.st_dev, status.st_ino
