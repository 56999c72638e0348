"""Compiles the modules that pyproject.toml lists with mypyc, when a wheel is built.

Compiling only adds speed, so whatever goes wrong, the result is a wheel of plain Python. The work
is done by another process on a copy of the source. That keeps a crash of the compiler out of the
installer, and compiled files out of the checkout, where they would hide later edits. For the same
reason an editable install is never compiled.
"""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SETUP = """
from mypyc.build import mypycify
from setuptools import setup

extensions = mypycify(
    ["--config-file=", "--follow-imports=silent", "--ignore-missing-imports", *{paths!r}],
    group_name="midstream",
    opt_level={opt_level!r},
    debug_level="0",
)
for extension in extensions:
    # mypyc makes warnings errors, and each new compiler has new warnings.
    extension.extra_compile_args = [arg for arg in extension.extra_compile_args if arg != "-Werror"]
setup(packages=[], ext_modules=extensions, script_args=["build_ext", "--inplace"])
"""


def should_compile() -> bool:
    if os.environ.get("MIDSTREAM_COMPILE") == "0" or sys.implementation.name != "cpython":
        return False
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return False
    # Python names no compiler on Windows, where setuptools has to search for one.
    compiler = shlex.split(os.environ.get("CC") or sysconfig.get_config_var("CC") or "")
    return not compiler or shutil.which(compiler[0]) is not None


def compile_in_place(directory: Path, modules: list[str]) -> None:
    """Raises `CalledProcessError` unless the modules compile, and then load."""
    setup = SETUP.format(
        paths=[module.replace(".", "/") + ".py" for module in modules],
        # Level 3 takes longer and gains little: the time goes to Python's own functions.
        opt_level=os.environ.get("MYPYC_OPT_LEVEL", "2"),
    )
    load = f"import sys; sys.path.insert(0, ''); import {', '.join(modules)}"
    for program in (setup, load):
        subprocess.run([sys.executable, "-c", program], cwd=directory, check=True)
    shutil.rmtree(directory / "build")


class CompileHook(BuildHookInterface):
    scratch: Path | None = None

    def dependencies(self) -> list[str]:
        return self.config["compiler-requires"] if should_compile() else []

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable" or not should_compile():
            return
        try:
            self.scratch = Path(tempfile.mkdtemp())
            shutil.copytree(Path(self.root, "src", "midstream"), self.scratch / "midstream")
            compile_in_place(self.scratch, self.config["modules"])
        except (OSError, subprocess.CalledProcessError):
            self.app.display_warning("midstream could not be compiled, so it will be interpreted")
            return
        for library in self.scratch.rglob("*" + EXTENSION_SUFFIXES[-1]):
            build_data["force_include"][str(library)] = library.relative_to(self.scratch).as_posix()
        build_data.update(pure_python=False, infer_tag=True)

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        if self.scratch:
            shutil.rmtree(self.scratch, ignore_errors=True)
