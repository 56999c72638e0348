"""The group of commands. Each imports what it needs in its body, so that `--help` is quick."""

from importlib import import_module

import click

_MODULES = {"console": "_serve", "read": "_read", "serve": "_serve"}


class _Commands(click.Group):
    """Imports a command when it is asked for, so that `read` does not load the hub."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if (module := _MODULES.get(cmd_name)) is None:
            return None
        command: click.Command = getattr(import_module(f"midstream.cli.{module}"), cmd_name)
        return command


def _print_version(context: click.Context, _: click.Parameter, asked: bool) -> None:
    if not asked or context.resilient_parsing:
        return
    from importlib.metadata import version

    from midstream.sse import framing

    build = "interpreted" if framing.__file__.endswith(".py") else "compiled"
    click.echo(f"midstream {version('midstream')} ({build})")
    context.exit()


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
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
