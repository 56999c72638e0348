"""What a test may need from outside the project: absent, it skips, or fails in CI."""

import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
SHARED = ROOT.parent / "shared"


def unavailable(reason):
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def program(name):
    """The path of an installed program."""
    search_path = os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin"])
    return shutil.which(name, path=search_path) or unavailable(f"{name} is not installed")


def shared(relative):
    """The path of a file or folder in ../shared."""
    path = SHARED / relative
    return path if path.exists() else unavailable(f"../shared/{relative} is absent")


def shared_names(pattern):
    """Names to parametrize a test with, for `shared` to open.

    With no match the pattern itself is the one name, so the test skips or fails with a reason.
    """
    return sorted(path.relative_to(SHARED).as_posix() for path in SHARED.glob(pattern)) or [pattern]
