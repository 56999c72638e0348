"""`midstream serve` and `midstream console`: their options, and what they print."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any
from urllib.parse import quote

import click
from click.core import ParameterSource

from midstream.cli._values import HOST, ORIGIN, POSITIVE, SECONDS_OR_ZERO, SIZE, TOKEN, size_text
from midstream.extras import needs_extra
from midstream.server.settings import CannotServe, ServerSettings, default_store
from midstream.stores.limits import Limits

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


def _seconds(flag: str, default: float | None, help: str) -> Callable[..., Any]:
    return _option(flag, "SECONDS", help, default=default, type=POSITIVE)


def _size(flag: str, default: int, help: str) -> Callable[..., Any]:
    return _option(flag, "SIZE", help, default=size_text(default), type=SIZE)


_STORES = "sqlite:///FILE, redis://HOST or postgresql://HOST"
_host = _option("--host", "ADDRESS", "Listen on this address.", default="127.0.0.1")
_port = _option(
    "--port", "PORT", "0 picks a free one.", default=8787, type=click.IntRange(0, 65535)
)
_token = _option("--token", "TOKEN", "For the console and metrics.  [default: random]", type=TOKEN)
_allow_host = _option(
    "--allow-host",
    "NAME",
    "Also accept this Host, or any with '*'. Can be repeated.",
    "allow_hosts",
    type=HOST,
    multiple=True,
)


@click.command()
@_option("--upstream", "URL", "Forward every request to this server.")
@_option("--replay", "FILE", "Answer every request with this recorded stream.")
@_option("--sample", None, "Replay the built-in sample, and show how to resume it.", is_flag=True)
@_option("--rate", "N", "Replay N events a second, instead of all at once.", type=POSITIVE)
@_option("--store", "URL", f"memory://, {_STORES}.  [default: SQLite in your state directory]")
@_host
@_port
@_option(
    "--workers",
    "N",
    "Processes that serve.",
    default=ServerSettings.workers,
    type=click.IntRange(1),
)
@_token
@_allow_host
@_option(
    "--allow-origin",
    "ORIGIN",
    "Also serve pages from this origin, or any with '*'. Can be repeated.",
    "allow_origins",
    type=ORIGIN,
    multiple=True,
)
@_option(
    "--check-endings/--no-check-endings",
    None,
    "Fail a model's answer that stops before it is whole.",
    default=ServerSettings.check_endings,
)
@_seconds("--heartbeat", Limits.heartbeat, "Send a comment line after so long a silence.")
@_seconds("--retention", Limits.retention, "Keep a stream for so long after its end.")
@_seconds(
    "--abandon-after",
    ServerSettings.abandon_after,
    "Cancel a stream that has had no reader for so long.",
)
@_seconds(
    "--stall-timeout",
    Limits.stall_timeout,
    "Disconnect a client that accepts no bytes, or stalls in its request, for so long.",
)
@_seconds("--lease", Limits.lease, "Fail the streams of a worker that has been dead for so long.")
@_option(
    "--grace",
    "SECONDS",
    "On shutdown, give running streams so long to finish.",
    default=ServerSettings.grace,
    type=SECONDS_OR_ZERO,
)
@_option(
    "--max-readerless",
    "N",
    "Streams that a worker keeps running without a reader.",
    default=ServerSettings.max_readerless,
    type=click.IntRange(0),
)
@_size(
    "--max-body-bytes", ServerSettings.max_body_bytes, "The largest request body that is relayed."
)
@_size("--max-event-bytes", Limits.max_event_bytes, "The largest event.")
@_size(
    "--max-stream-bytes",
    Limits.max_stream_bytes,
    "Past this, a stream's oldest events are dropped.",
)
@_size("--max-memory-bytes", Limits.max_memory_bytes, "What the memory:// store holds in all.")
@_size("--max-store-bytes", Limits.max_store_bytes, "What any other store holds in all.")
@_option(
    "--log-level",
    None,
    "What is logged to standard error.",
    default=ServerSettings.log_level,
    type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
)
@_option(
    "--access-log/--no-access-log",
    None,
    "Log a line for each request.",
    default=ServerSettings.access_log,
)
@click.pass_context
def serve(context: click.Context, /, **options: Any) -> None:
    """Serve a model server's streams, or a recorded one, so that readers can resume them.

    Give one of --upstream, --replay and --sample. Each option can also come from a variable, such
    as MIDSTREAM_UPSTREAM or MIDSTREAM_ALLOW_ORIGIN.
    """
    source = _source(context, options)
    if options["workers"] > 1 and _is_in_memory(options["store"]):
        raise click.UsageError("workers cannot share memory://; use another --store")
    with _reporting_failure():
        from midstream.server.interface import SAMPLE, SAMPLE_RATE, Upstream, load_recording

        upstream, replay, _ = map(options.pop, _SOURCES)
        limits = Limits(**{field.name: options.pop(field.name) for field in fields(Limits)})
        if source == "upstream":
            activity = f"Relaying {Upstream(upstream)}"
            options["upstream"] = upstream
        else:
            path = SAMPLE if source == "sample" else Path(replay)
            options["recording"] = load_recording(path, limits.max_event_bytes)
            activity = f"Replaying {options['recording'].events} events"
        if source == "sample":
            options["rate"] = options["rate"] or SAMPLE_RATE
        options["store"] = options["store"] or default_store()
        _run(activity, _TOUR if source == "sample" else "", limits=limits, **options)


@click.command()
@_option("--store", "URL", f"{_STORES}.", required=True)
@_host
@_port
@_token
@_allow_host
def console(**options: Any) -> None:
    """Serve the console for the store of an app that uses the middleware, topics or a hub.

    Each option can also come from a variable, such as MIDSTREAM_STORE.
    """
    if _is_in_memory(options["store"]):
        raise click.UsageError("memory:// belongs to one process, so no console can look into it")
    with _reporting_failure():
        _run("Watching the store", "", **options)


def _is_in_memory(store: str | None) -> bool:
    return (store or "").lower().startswith("memory:")


@contextmanager
def _reporting_failure() -> Iterator[None]:
    try:
        with needs_extra("cli"):
            yield
    except CannotServe as error:
        click.echo(f"midstream: {error}", err=True)
        raise click.exceptions.Exit(1) from None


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


def _run(activity: str, tour: str, token: str | None, **options: Any) -> None:
    from midstream.server.interface import serve

    settings = ServerSettings(token=token or secrets.token_hex(16), **options)

    def announce(url: str) -> None:
        console = f"{url}/_midstream/?token={quote(settings.token, safe='')}"
        examples = tour.format(url=f"{url}/v1/chat/completions")
        click.echo(f"{activity} at {url}\nConsole: {console}\n{examples}", nl=False)

    serve(settings, announce)
