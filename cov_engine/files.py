"""Writing files whole or not at all, and the project's own versioned JSON."""

import contextlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

PathLike = str | os.PathLike[str]

PARTIAL = ".cov-engine-partial-"


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """A temporary path beside `path`, for a file or a folder, which takes its place if the block succeeds."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{PARTIAL}{uuid.uuid4().hex}{path.suffix}")
    partial.touch()
    usual = partial.stat().st_mode
    partial.unlink()
    try:
        yield partial
        for file in [partial] if partial.is_file() else filter(Path.is_file, partial.rglob("*")):
            if file.stat().st_mode != usual:  # safetensors makes its files unreadable to others, such as a service.
                file.chmod(usual)
        partial.replace(path)
    except Exception as error:  # Each library reports a full disk in a way of its own, and none names the file.
        if shutil.disk_usage(path.parent).free < 1 << 16:
            raise OSError(f"cannot write {path}: the disk is full") from error
        raise
    finally:
        if partial.is_dir():
            shutil.rmtree(partial)
        partial.unlink(missing_ok=True)


def remove_partials(folder: Path) -> None:
    """What a killed process was writing. Only for a folder that no one else is writing to."""
    for partial in folder.glob(f"{PARTIAL}*"):
        partial.unlink()


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object")
    return content


def read_versioned(path: Path, version: int = 1) -> dict[str, Any]:
    content = read_json(path)
    found = content.pop("version", None)
    if found != version:
        raise ValueError(f"{path} has format version {found!r}, and this release of cov-engine reads version {version}")
    return content


def write_versioned(path: Path, content: Mapping[str, Any], version: int = 1) -> None:
    with replacing(path) as partial:
        partial.write_text(json.dumps({"version": version, **content}, indent=2) + "\n", encoding="utf-8")
