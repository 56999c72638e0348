"""Write the results of `make bench` into docs/performance.md and its chart.

Run it on the machine that made them: `python -m benchmarks.report RESULTS`.
"""

import argparse
import json
import platform
import re
import subprocess
from contextlib import suppress
from pathlib import Path

from benchmarks.__main__ import HERE, figure, suite_names
from benchmarks.chart import chart

DOCS = HERE.parent / "docs"
ALSO_LISTED = ["msgspec", "httpx2", "starlette", "uvicorn", "uvloop", "aiohttp", "redis"]


def table(header: list[str], lines: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *lines]
    return "\n".join(
        "| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines
    )


def goal(row: dict) -> str:
    if row["goal"] is None:
        return ""
    if row["ratio"] is not None:
        text = f"{row['goal']:g}x"
    else:
        text = f"{'at most' if row['lower_is_better'] else 'at least'} {figure(row['goal'])}"
    return f"**{text}, missed**" if row["missed"] else text


def results_table(rows: list[dict]) -> str:
    lines = []
    for row in rows:
        peer = ["", "", ""]
        if row["ratio"] is not None:
            peer = [row["peer"], figure(row["theirs"]), f"{row['ratio']:.2f}x"]
        ours = f"{figure(row['ours'])} {row['unit']}"
        lines.append([row["work"], row["case"], ours, *peer, goal(row)])
    return table(["Work", "Case", "midstream", "Beside", "Theirs", "Ratio", "Goal"], lines)


def processor() -> str:
    with suppress(OSError):
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return platform.processor()


def program_version(name: str, *command: str) -> list[str]:
    """`name` with the version that the command prints, if there is such a program."""
    with suppress(OSError, subprocess.CalledProcessError):
        output = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
        return [f"{name} {version}" for version in re.findall(r"\d+\.\d+\.\d+", output)[:1]]
    return []


def setting(result: dict) -> str:
    """The hardware, and the versions of the peers and of what midstream stands on."""
    peers = re.findall(r"^\w[\w-]*", (HERE / "requirements.txt").read_text(), re.MULTILINE)
    installed = {name.lower().replace("_", "-"): each for name, each in result["packages"].items()}

    def versions(names: list[str]) -> str:
        return ", ".join(f"{name} {installed[name]}" for name in names if name in installed)

    programs = [
        *program_version("Redis", "redis-server", "--version"),
        *program_version("nginx", "/usr/sbin/nginx", "-v"),
        *program_version("nchan", "dpkg-query", "--show", "libnginx-mod-nchan"),
    ]
    return table(
        ["Part", "Version"],
        [
            ["Machine", f"{result['cpus']} cores, {processor()}, {result['platform']}"],
            ["Python", result["python"]],
            ["midstream", f"{installed['midstream']}, with {versions(ALSO_LISTED)}"],
            ["Peers", versions(sorted(set(peers) - {"pytest"}))],
            ["Programs", ", ".join(programs)],
        ],
    )


def fill(page: str, name: str, content: str) -> str:
    """Replace what stands between a pair of marker comments."""
    opening, closing = f"<!-- {name} -->", f"<!-- /{name} -->"
    before, _, rest = page.partition(opening)
    _, found, after = rest.partition(closing)
    if not found:
        raise SystemExit(f"performance.md has no place for {name}: add {opening} and {closing}")
    return f"{before}{opening}\n{content}\n{closing}{after}"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.report", description=__doc__)
    parser.add_argument("results", type=Path, help="the file that --json wrote")
    parser.add_argument("--docs", type=Path, default=DOCS, help="where performance.md is")
    arguments = parser.parse_args()
    results = json.loads(arguments.results.read_text(encoding="utf-8"))
    path = arguments.docs / "performance.md"
    page = fill(path.read_text(encoding="utf-8"), "setting", setting(next(iter(results.values()))))
    for suite in suite_names():
        if (result := results.get(suite)) is None:
            page = fill(page, suite, f"Not measured in this run: `make bench ARGS={suite}`.")
            continue
        content = results_table(result["rows"])
        if result["quick"]:
            content += "\n\nFrom a `--quick` run, on smaller inputs."
        if result["scale"] != 1:
            content += f"\n\nAt `--scale {result['scale']:g}`."
        page = fill(page, suite, content)
    path.write_text(page, encoding="utf-8")

    in_page_order = sorted(results, key=lambda suite: page.find(f"<!-- {suite} -->"))
    drawing = chart([results[suite]["rows"] for suite in in_page_order])
    path.with_suffix(".svg").write_text(drawing, encoding="utf-8")


if __name__ == "__main__":
    main()
