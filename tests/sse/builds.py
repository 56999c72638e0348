"""The modules that an install compiles."""

import tomllib

from tests.support.environment import ROOT

_project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
_wheel = _project["tool"]["hatch"]["build"]["targets"]["wheel"]
COMPILED_MODULES = _wheel["hooks"]["custom"]["modules"]
