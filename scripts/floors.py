"""Prints the oldest version of each dependency that pyproject.toml allows, for pip."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement


def floors(project):
    extras = project["optional-dependencies"].values()
    for text in [*project["dependencies"], *(text for extra in extras for text in extra)]:
        requirement = Requirement(text)
        applies = requirement.marker is None or requirement.marker.evaluate()
        if applies and requirement.name != project["name"]:
            (floor,) = (each.version for each in requirement.specifier if each.operator == ">=")
            yield f"{requirement.name}=={floor}"


if __name__ == "__main__":
    pyproject = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())
    print(*floors(pyproject["project"]), sep="\n")
