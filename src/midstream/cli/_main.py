"""The group of commands. Each imports what it needs in its body, so that `--help` is quick."""

import click

from midstream.cli._read import read
from midstream.cli._serve import serve


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="midstream", message="midstream %(version)s")
def cli() -> None:
    """Read, serve and resume the event streams of language models and agents."""


cli.add_command(read)
cli.add_command(serve)
