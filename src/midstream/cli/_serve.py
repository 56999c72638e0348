"""`midstream serve`: its options, and what it prints."""

import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import quote

import click
from click.core import ParameterSource

from midstream.cli._values import HOST, ORIGIN, POSITIVE, SECONDS_OR_ZERO, SIZE, TOKEN
from midstream.extras import needs_extra
from midstream.server._settings import CannotServe, Settings, default_store

_SOURCES = ("upstream", "replay", "sample")

# An event of the sample is three lines, so `head` stops between two events.
_TOUR = """
Read the sample stream:
  curl -N {url}
Break off after ten events:
  part=$(curl -sN {url} | head -n 30); printf '%s\\n' "$part"
Resume after the last of them:
  curl -N {url} -H "Last-Event-ID: $(printf '%s\\n' "$part" | sed -n 's/^id: //p' | tail -n 1)"
"""


def _option(
    flag: str, metavar: str | None, help: str, *names: str, **more: Any
) -> Callable[..., Any]:
    variable = "MIDSTREAM_" + flag.partition("/")[0].removeprefix("--").replace("-", "_").upper()
    return click.option(
        flag, *names, metavar=metavar, help=help, envvar=variable, show_default=True, **more
    )


def _seconds(flag: str, default: int, help: str) -> Callable[..., Any]:
    return _option(flag, "SECONDS", help, default=default, type=POSITIVE)


def _size(flag: str, default: str, help: str) -> Callable[..., Any]:
    return _option(flag, "SIZE", help, default=default, type=SIZE)


@click.command(short_help="Relay a model server, or replay a recording, resumably.")
@_option("--upstream", "URL", "Forward every request to this server.")
@_option("--replay", "FILE", "Answer every request with this recorded stream.")
@_option("--sample", None, "Replay the built-in sample, and show how to resume it.", is_flag=True)
@_option("--rate", "N", "Replay N events a second, instead of all at once.", type=POSITIVE)
@_option(
    "--store",
    "URL",
    "memory://, sqlite:///FILE or redis://HOST.  [default: SQLite in your state directory]",
)
@_option("--host", "ADDRESS", "Listen on this address.", default="127.0.0.1")
@_option("--port", "PORT", "0 picks a free one.", default=8787, type=click.IntRange(0, 65535))
@_option("--workers", "N", "Processes that serve.", default=1, type=click.IntRange(1))
@_option("--token", "TOKEN", "For the console and metrics.  [default: random]", type=TOKEN)
@_option(
    "--allow-host",
    "NAME",
    "Also accept this Host, or any with '*'. Can be repeated.",
    "allow_hosts",
    type=HOST,
    multiple=True,
)
@_option(
    "--allow-origin",
    "ORIGIN",
    "Also serve pages from this origin, or any with '*'. Can be repeated.",
    "allow_origins",
    type=ORIGIN,
    multiple=True,
)
@_seconds("--heartbeat", 15, "Send a comment line after so long a silence.")
@_seconds("--retention", 3600, "Keep a stream for so long after its end.")
@_seconds("--abandon-after", 600, "Cancel a stream that has had no reader for so long.")
@_seconds("--stall-timeout", 60, "Disconnect a reader that accepts no bytes for so long.")
@_seconds("--lease", 10, "Fail the streams of a worker that has been dead for so long.")
@_option(
    "--grace",
    "SECONDS",
    "On shutdown, give running streams so long to finish.",
    default=20,
    type=SECONDS_OR_ZERO,
)
@_option(
    "--max-readerless",
    "N",
    "Streams that a worker keeps running without a reader.",
    default=10_000,
    type=click.IntRange(0),
)
@_size("--max-body-bytes", "64MiB", "The largest request body that is relayed.")
@_size("--max-event-bytes", "64MiB", "The largest event.")
@_size("--max-stream-bytes", "256MiB", "Past this, a stream's oldest events are dropped.")
@_size("--max-memory-bytes", "1GiB", "What the memory:// store holds in all.")
@_option(
    "--log-level",
    None,
    "What is logged to standard error.",
    default="info",
    type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
)
@_option("--access-log/--no-access-log", None, "Log a line for each request.", default=True)
@click.pass_context
def serve(context: click.Context, /, **options: Any) -> None:
    """Serve a model server's streams, or a recorded one, so that readers can resume them.

    Give one of --upstream, --replay and --sample. Each option can also come from a variable, such
    as MIDSTREAM_UPSTREAM or MIDSTREAM_ALLOW_ORIGIN.
    """
    source = _source(context, options)
    if options["workers"] > 1 and (options["store"] or "").lower().startswith("memory:"):
        raise click.UsageError("workers cannot share memory://; use a SQLite or Redis --store")
    try:
        with needs_extra("cli"):
            _run(source, options)
    except CannotServe as error:
        click.echo(f"midstream: {error}", err=True)
        context.exit(1)


def _source(context: click.Context, options: dict[str, Any]) -> str:
    """Which of `_SOURCES` to serve. One on the command line overrides the variables."""

    def typed(name: str) -> bool:
        return context.get_parameter_source(name) is ParameterSource.COMMANDLINE

    given = [name for name in _SOURCES if options[name]]
    chosen = [name for name in given if typed(name)] or given
    if len(chosen) != 1:
        raise click.UsageError("give one of --upstream URL, --replay FILE and --sample")
    if chosen == ["upstream"] and typed("rate"):
        raise click.UsageError("--rate goes with --replay, not with --upstream")
    return chosen[0]


def _run(source: str, options: dict[str, Any]) -> None:
    from midstream.server._replay import SAMPLE, SAMPLE_RATE, load_recording
    from midstream.server._run import serve
    from midstream.server._upstream import Upstream

    upstream, replay, _ = map(options.pop, _SOURCES)
    recording: tuple[bytes, ...] = ()
    if source == "upstream":
        activity = f"Relaying {Upstream(upstream)}"
    else:
        upstream = None
        path = SAMPLE if source == "sample" else Path(replay)
        recording = load_recording(path, options["max_event_bytes"])
        activity = f"Replaying {len(recording)} events"
    if source == "sample":
        options["rate"] = options["rate"] or SAMPLE_RATE
    options["store"] = options["store"] or default_store()
    options["token"] = options["token"] or secrets.token_hex(16)
    settings = Settings(upstream=upstream, recording=recording, **options)

    def announce(url: str) -> None:
        tour = _TOUR.format(url=f"{url}/v1/chat/completions") if source == "sample" else ""
        console = f"{url}/_midstream/?token={quote(settings.token, safe='')}"
        click.echo(f"{activity} at {url}\nConsole: {console}\n{tour}", nl=False)

    serve(settings, announce)
