"""The group of commands. Each is imported when it is run, so that `--help` is quick."""

from importlib import import_module

import click

# Each command's module and summary.
_COMMANDS = {
    "console": ("_serve", "Show the streams in a store, in a browser."),
    "read": ("_read", "Print the answer in a stream from a file or a URL."),
    "serve": ("_serve", "Relay a model server, or replay a recording, resumably."),
}


class _Commands(click.Group):
    """Lists its commands without importing them, and `read` never loads the hub."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in _COMMANDS.items()])

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        module, _ = _COMMANDS[cmd_name]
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
