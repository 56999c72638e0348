"""`midstream read`: its options."""

import re
import sys

import click

_HEADER = re.compile(r"([!#$%&'*+.^_`|~0-9A-Za-z-]+):([^\x00-\x08\x0a-\x1f\x7f]*)")


def _parse_headers(
    context: click.Context, parameter: click.Parameter, headers: tuple[str, ...]
) -> list[tuple[str, str]]:
    parsed = []
    for header in headers:
        if not (match := _HEADER.fullmatch(header.strip())):
            # The value is left out, since it may be a key.
            raise click.BadParameter("a header is one line of the form 'Name: value'")
        parsed.append((match[1], match[2].strip()))
    return parsed


def _load_body(
    context: click.Context, parameter: click.Parameter, body: str | None
) -> bytes | None:
    if body is None or not body.startswith("@"):
        return None if body is None else body.encode(errors="surrogateescape")
    content: bytes = click.File("rb").convert(body[1:], parameter, context).read()
    return content


@click.command()
@click.argument("source", metavar="(FILE | URL | -)")
@click.option("--json", "as_json", is_flag=True, help="Print the final message as JSON.")
@click.option("--events", is_flag=True, help="Print each event as a line of JSON.")
@click.option(
    "-H",
    "--header",
    "headers",
    metavar="'NAME: VALUE'",
    multiple=True,
    callback=_parse_headers,
    help="Send this header. Can be repeated.",
)
@click.option(
    "-d",
    "--data",
    "body",
    metavar="BODY",
    callback=_load_body,
    help="POST this JSON body; @FILE and @- take it from a file or standard input.",
)
@click.option("-q", "--quiet", is_flag=True, help="Report nothing but errors on standard error.")
def read(
    source: str,
    as_json: bool,
    events: bool,
    headers: list[tuple[str, str]],
    body: bytes | None,
    quiet: bool,
) -> None:
    """Print the answer in a model's or an agent's stream as it arrives.

    It reads OpenAI's, Anthropic's and Google's formats, A2A, the AI SDK's UI messages and AG-UI,
    and with --events any event stream.
    A stream from a URL is resumed when it is cut.

    The exit status is 0 for a complete stream, 1 for a failed, truncated or unreadable one, and 2
    for wrong usage.
    """
    from midstream.cli._reading import read_stream
    from midstream.cli._sources import Source

    origin = Source(source, headers, body)
    if as_json and events:
        raise click.UsageError("--json and --events cannot be used together")
    if not origin.is_url and (headers or body is not None):
        raise click.UsageError("-H and -d need a URL that starts with http:// or https://")
    sys.exit(read_stream(origin, "json" if as_json else "events" if events else "text", quiet))
