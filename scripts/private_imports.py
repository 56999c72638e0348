"""An import-linter contract: nothing with a leading underscore is imported from outside."""

import ast
from importlib.util import find_spec
from pathlib import Path

from importlinter import Contract, ContractCheck, output


def imported_names(source):
    """The line and the dotted name of everything that a module imports."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from ((node.lineno, prefix + alias.name) for alias in node.names)


def is_trespass(importer, imported):
    """A private module belongs to the package that holds it, and a private name to its module."""
    parts = imported.split(".")
    private = [index for index, part in enumerate(parts) if part[0] == "_" and part[-2:] != "__"]
    return any(importer.split(".")[:index] != parts[:index] for index in private)


class PrivateImports(Contract):
    def check(self, graph, verbose):
        found = []
        for package in self.session_options["root_packages"]:
            root = Path(find_spec(package).origin).parent
            for path in sorted(root.rglob("*.py")):
                importer = ".".join(path.relative_to(root.parent).with_suffix("").parts)
                found += [
                    f"{importer}:{line} imports {name}"
                    for line, name in imported_names(path.read_bytes())
                    if is_trespass(importer, name)
                ]
        return ContractCheck(kept=not found, metadata={"found": found})

    def render_broken_contract(self, check):
        for line in check.metadata["found"]:
            output.print_error(line)
