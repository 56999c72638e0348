"""The SDKs before real servers do what the table in docs/stock-clients.md says."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx2

from midstream.client import Client
from tests.stock_clients import python_sdks
from tests.stock_clients.table import cases, check
from tests.support.node import run_script


def test_the_python_sdks(servers):
    todo = list(cases("Python", python_sdks.READERS))

    def read(case):
        job = case.job(servers)
        # Google's SDK closes the client that it is given. Certificates are slow to load.
        with (Client if job["resumable"] else httpx2.Client)(verify=False, timeout=60) as http:
            return python_sdks.read(job["api"], job["url"], http)

    with ThreadPoolExecutor(32) as threads:
        check(servers, dict(zip(todo, threads.map(read, todo), strict=True)))


def test_the_javascript_sdks(servers):
    todo = list(cases("Node", [*python_sdks.READERS, "ai-sdk", "ag-ui"]))
    jobs = json.dumps([case.job(servers) for case in todo])

    results = run_script(Path(__file__).with_name("node_sdks.js"), jobs)

    check(servers, dict(zip(todo, results, strict=True)))
