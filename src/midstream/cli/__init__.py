"""The `midstream` command."""

import sys

from midstream.errors import MissingExtra
from midstream.extras import needs_extra

__all__ = ["main"]


def main() -> None:
    """Run the command line and exit with its status."""
    try:
        with needs_extra("cli"):
            from midstream.cli._main import cli
        cli(prog_name="midstream")
    except MissingExtra as error:
        sys.exit(f"midstream: {error}")
