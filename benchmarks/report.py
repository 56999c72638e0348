"""Write the chosen rows of `make bench` into docs/performance.md and its chart.

Run it on the machine that made them, since it names the processor and the programs.
"""

import argparse
import json
import platform
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from benchmarks.__main__ import HERE, figure
from benchmarks.chart import chart, times
from tests.support.node import PACKAGES

DOCS = HERE.parent / "docs"
BROWSER_PEER = PACKAGES / "eventsource-parser/package.json"
ALSO_LISTED = ["msgspec", "starlette", "uvicorn", "uvloop"]

# The page's sections. Each row has its label, its suite, and a pattern for the start of
# "WORK: CASE; UNIT; PEER". A label takes sizes from the pattern's groups, so it is true at any
# scale. Of several matches, the last counts: suites go from small to large.
CHOSEN = {
    "Parsing": [
        ("Decoding SSE, mean of usual streams", "decoding", "decode: geometric mean"),
        ("Decoding SSE in 7-byte chunks", "decoding", "decode: 7-byte chunks"),
        ("Encoding SSE", "encoding", "encode: text, event, id"),
        ("Reading OpenAI's chat stream", "reading", "llm.read: chat, text, one frame"),
        ("Reading Anthropic's stream", "reading", "llm.read: anthropic, text, one frame"),
        ("Reading short recorded chat answers", "reading", "llm.read: chat, recordings of under"),
        ("Reading an A2A task", "agents", "A2A read: tokens"),
        ("The browser client", "browser", "resume: an event a chunk.*stream$"),
        ("The browser client", "browser", "resume: an event a chunk.*callback$"),
    ],
    "Serving": [
        (r"`Hub`, \1", "serving", "hub.reply: (a burst.*?);"),
        (r"`Hub`, \1", "serving", "hub.reply: (.* at 50/s);"),
        (r"`Hub` on SQLite, \1", "serving", "hub.reply: (.*), SQLite;"),
        (r"`Hub`, \1", "serving", "hub.reply: (one stream.*?);.*sse-starlette"),
        (r"A topic on SQLite, \1", "topics", "topic: (catching.*), SQLite;.*rakaia"),
        (r"`serve`, \1", "relay", "midstream serve: (.* at 50/s);.*LiteLLM"),
        (r"`serve`, \1", "relay", "midstream serve: (.* at 50/s);.*nginx"),
        (r"`serve`, \1", "relay", "midstream serve: (one stream.*?);.*nchan"),
        ("`serve`, first token", "starting", "midstream serve: 1 at once; ms"),
    ],
    "Costs": [
        (r"`Resumable` around `StreamingResponse`, \1", "serving", "Resumable: Str.*, (.*50/s);"),
        ("`Resumable` on a JSON route", "serving", "Resumable: a JSON route"),
        ("`Resumable` on SQLite, first token", "starting", "Resumable, SQLite: 1 at once; ms"),
        ("The same with a key", "starting", "Resumable, SQLite: 1 at once, with a key; ms"),
        ("`hub.start` checking a burst's ending", "serving", "ending check: hub.start"),
        ("`ResumableAgent` on SQLite, short tasks", "agents", "ResumableAgent: SQLite, 10 chunks"),
        ("`Client` under OpenAI's SDK", "client", "client: openai, sync, an event a chunk"),
        ("`SyncHub` on SQLite, one thread", "sync", "SyncHub writes: writer, SQLite, 1 at once"),
        (r"PostgreSQL, \1", "stores", "PostgreSQL: (committed.*?);"),
        (r"PostgreSQL, p99 to another process at \1", "stores", "PostgreSQL: (.*), p99, another"),
    ],
}
# The suite whose chosen rows are repeated from each further results file.
REPEATED = "decoding"


def find(results: dict, label: str, suite: str, pattern: str) -> tuple[str, dict | None]:
    """The label with its sizes, and the row unless it is spoiled or was not run."""
    for row in reversed(results[suite]["rows"] if suite in results else []):
        if found := re.match(pattern, "{work}: {case}; {unit}; {peer}".format(**row)):
            return found.expand(label), row
    return re.sub(r"(, | at )\\1", "", label), None


def choose(choices: list[tuple], results: dict, others: list[dict]) -> Iterator[tuple]:
    for label, suite, pattern in choices:
        yield find(results, label, suite, pattern)
        for other in others if suite == REPEATED else ():
            yield find(other, f"The same, {build_of(other)}", suite, pattern)


def build_of(results: dict) -> str:
    builds = {f"{each['build']} on Python {each['python']}" for each in results.values()}
    if len(builds) != 1:
        sys.exit(f"A results file must be of one build, not of: {', '.join(sorted(builds))}")
    return builds.pop()


def table(header: list[str], lines: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *lines]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def cells(row: dict | None) -> list[str]:
    if row is None:
        return ["Not measured", "", "", ""]
    ours = f"{figure(row['ours'])} {row['unit']}"
    if row["ratio"] is None:
        return [ours, "", "", ""]
    ratio = times(row["ratio"])
    return [ours, row["peer"], figure(row["theirs"]), f"**{ratio}**" if row["ratio"] < 1 else ratio]


def processor() -> str:
    with suppress(OSError):
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return platform.processor()


def program_version(name: str, *command: str) -> list[str]:
    """`name` with the version that the command prints, if there is such a program."""
    with suppress(OSError, subprocess.CalledProcessError):
        output = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
        return [f"{name} {version}" for version in re.findall(r"\d+(?:\.\d+)+", output)[:1]]
    return []


def setting(results: dict) -> str:
    """The hardware, and the versions of the peers and of what midstream stands on."""
    result = next(iter(results.values()))
    peers = re.findall(r"^\w[\w-]*", (HERE / "requirements.txt").read_text(), re.MULTILINE)
    installed = {name.lower().replace("_", "-"): each for name, each in result["packages"].items()}

    def versions(names: list[str]) -> str:
        return ", ".join(f"{name} {installed[name]}" for name in names if name in installed)

    programs = [
        *program_version("Redis", "redis-server", "--version"),
        *program_version("PostgreSQL", "pg_config", "--version"),
        *program_version("Node", "node", "--version"),
        *program_version("eventsource-parser", "grep", '"version"', str(BROWSER_PEER)),
        *program_version("nginx", "/usr/sbin/nginx", "-v"),
        *program_version("nchan", "dpkg-query", "--show", "libnginx-mod-nchan"),
    ]
    lines = [
        f"midstream {installed['midstream']}, **{build_of(results)}**",
        f"{result['cpus']} cores, {processor()}, {result['platform']}",
        versions(sorted({*peers, *ALSO_LISTED} - {"pytest", "httpx"})),
        ", ".join(programs),
    ]
    if unusual := [name for name, each in results.items() if each["quick"] or each["scale"] != 1]:
        lines.append(f"Not at the usual size, and so only a rough guide: {', '.join(unusual)}")
    return "\n".join(f"- {line}" for line in lines if line)


def fill(page: str, name: str, content: str) -> str:
    """Replace what stands between a pair of marker comments."""
    opening, closing = f"<!-- {name} -->", f"<!-- /{name} -->"
    before, _, rest = page.partition(opening)
    _, found, after = rest.partition(closing)
    if not found:
        raise SystemExit(f"performance.md has no place for {name}: add {opening} and {closing}")
    return f"{before}{opening}\n{content}\n{closing}{after}"


def write(path: Path, results: dict, others: list[dict]) -> list[str]:
    """Fill in the page and draw its chart. Returns the labels of the rows that have no figure."""
    page = fill(path.read_text(encoding="utf-8"), "setting", setting(results))
    bars, missing = {}, []
    for section, choices in CHOSEN.items():
        rows = list(choose(choices, results, others))
        lines = [[label, *cells(row)] for label, row in rows]
        page = fill(page, section, table(["Work", "midstream", "Beside", "Theirs", "Ratio"], lines))
        missing += [label for label, row in rows if row is None]
        bars[section] = [
            (label.replace("`", ""), row["peer"], row["ratio"])
            for label, row in rows
            if row is not None and row["ratio"] is not None
        ]
    path.write_text(page, encoding="utf-8")
    path.with_suffix(".svg").write_text(chart(bars), encoding="utf-8")
    return missing


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.report", description=__doc__)
    parser.add_argument("results", type=Path, help="the file that --json wrote")
    parser.add_argument("others", type=Path, nargs="*", help=f"{REPEATED} on other builds")
    arguments = parser.parse_args()
    results, *others = (
        json.loads(path.read_text(encoding="utf-8"))
        for path in (arguments.results, *arguments.others)
    )
    if missing := write(DOCS / "performance.md", results, others):
        sys.exit(f"Written, but without figures for: {'; '.join(missing)}")


if __name__ == "__main__":
    main()
