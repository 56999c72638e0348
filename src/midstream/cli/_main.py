"""The group of commands. Each imports what it needs in its body, so that `--help` is quick."""

import click

from midstream.cli._read import read
from midstream.cli._serve import serve


def _print_version(context: click.Context, _: click.Parameter, asked: bool) -> None:
    if not asked or context.resilient_parsing:
        return
    from importlib.metadata import version

    from midstream.sse import framing

    build = "interpreted" if framing.__file__.endswith(".py") else "compiled"
    click.echo(f"midstream {version('midstream')} ({build})")
    context.exit()


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.option(
    "--version",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_print_version,
    help="Show the version, and whether the parsers are compiled.",
)
def cli() -> None:
    """Read, serve and resume the event streams of language models and agents."""


cli.add_command(read)
cli.add_command(serve)
