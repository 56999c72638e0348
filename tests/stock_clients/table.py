"""The table in docs/stock-clients.md, and the words that a result has in it."""

import re
from functools import cache
from typing import NamedTuple

from tests.stock_clients.stage import HEARTBEATS
from tests.support.environment import ROOT
from tests.support.models import TEXT

PAGE = ROOT / "docs/stock-clients.md"

ROWS = {
    "OpenAI, chat": "chat",
    "OpenAI, Responses": "responses",
    "OpenAI, agent sessions": "agent-session",
    "Anthropic": "anthropic",
    "Google, `generateContent`": "gemini",
    "Google, Interactions": "interactions",
    "AI SDK, `useChat`": "ai-sdk",
    "AG-UI, `HttpAgent`": "ag-ui",
    "`EventSource`": "event-source",
    "`@microsoft/fetch-event-source`": "fetch-event-source",
}
COLUMNS = {
    "Whole": "whole",
    "Failed": "failed",
    "Fails first": "fails-first",
    "Truncated": "truncated",
    "Cancelled": "cancelled",
    "Dropped": "dropped",
    "Cut": "cut",
}
CAUSES = {
    "failed": "source failed before it finished",
    "fails-first": "source failed before it finished",
    "truncated": "stopped before the answer was whole",
    "cancelled": "stream was cancelled",
    "dropped": "server dropped this connection",
}
RELAYED = ("whole", "failed", "fails-first", "truncated")


class Case(NamedTuple):
    """One request of one client. `way` is "stock", "relayed", or "resumable" with our client."""

    runtime: str
    api: str
    scenario: str
    way: str

    @property
    def key(self):
        return self.api, self.scenario, f"{self.runtime}-{self.way}"

    def job(self, servers):
        url = servers.cutting_url if self.scenario == "cut" else servers.url
        url = servers.relay_url if self.way == "relayed" else url
        return {
            "api": self.api,
            "url": "/".join([url, *self.key]),
            "resumable": self.way == "resumable",
        }


@cache
def published():
    """The page's cells, by runtime, API and scenario."""
    table = re.search(r"^\| Client \| In \|.*?\n\n", PAGE.read_text("utf-8"), re.M | re.S)[0]
    head, _, *rows = (line.strip("| ").split(" | ") for line in table.strip().splitlines())
    return {
        (runtime, ROWS[client], COLUMNS[column]): cell
        for client, runtime, *cells in rows
        for column, cell in zip(head[2:], cells, strict=True)
    }


def cases(runtime, apis):
    """Every case of these clients. `EventSource` takes no `fetch`, and resumes by itself."""
    for api in apis:
        own_way = "stock" if api == "event-source" else "resumable"
        yield Case(runtime, api, "cut", own_way)
        for scenario in ["whole", *CAUSES]:
            ways = {"stock", own_way, *(["relayed"] if scenario in RELAYED else [])}
            yield from (Case(runtime, api, scenario, way) for way in sorted(ways))


def cell(case, seen):
    """What the table says of a result, once its text and its cause are found to be right."""
    signs = [sign for sign, _ in seen["reported"]]
    assert TEXT.startswith(seen["text"]), (case, seen)
    if signs and (words := seen["reported"][0][1]) is not None:
        assert CAUSES.get(case.scenario, "no error") in words, (case, seen)
    if seen["text"] == TEXT:
        signs.append("resumes" if case.scenario in ("cut", "dropped") else "all")
    elif case.scenario in ("failed", "truncated"):
        assert seen["text"], (case, seen)
    return ", then ".join(signs) or "nothing"


def check(servers, results):
    """Assert that the results of one runtime's cases are its part of the published table."""
    runtimes = {case.runtime for case in results}
    assert {case[:3] for case in results} == {
        place for place in published() if place[0] in runtimes
    }

    wrong = {case: seen for case, seen in results.items() if cell(case, seen) != _promised(case)}
    assert not wrong, "\n".join(map(str, wrong.items()))

    for case in results:
        source = servers.upstream if case.way == "relayed" else servers.stage.source
        assert source.calls[case.key] == 1, case
        if case.scenario == "cut":
            assert len(servers.stage.bodies[case.key]) > 2, case
        elif case.scenario == "whole" and case.way != "relayed":
            _check_heartbeats(servers.stage.bodies[case.key][0])


def _promised(case):
    return "resumes" if case[2:] == ("dropped", "resumable") else published()[case[:3]]


def _check_heartbeats(chunks):
    """They came before the first event, and between two others."""
    pattern = "".join("h" if chunk in HEARTBEATS else "e" * (b"data:" in chunk) for chunk in chunks)
    assert re.match("h+e+h+e", pattern), chunks
