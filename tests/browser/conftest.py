"""One site, and one Node, Chromium and Firefox that do jobs for all the tests of a module.

The page comes through a faulty proxy and nginx, under a path prefix. A second proxy leads straight
to the site, and is another origin.
"""

import asyncio
import itertools
from collections import deque
from contextlib import ExitStack, suppress
from pathlib import Path
from types import SimpleNamespace

import httpx2
import pytest
from starlette.requests import Request
from starlette.responses import JSONResponse

from tests.browser.site import Site
from tests.support.browser import showing
from tests.support.nginx import running_nginx
from tests.support.node import node_command
from tests.support.proxy import FaultyProxy
from tests.support.servers import running, serving
from tests.support.waiting import eventually, wait_until

JOBS = Path(__file__).with_name("jobs.js")
NGINX = """
location /prefix/ {{ proxy_pass {site}/; proxy_http_version 1.1; }}
location /impatient/ {{ proxy_pass {site}/; proxy_http_version 1.1; proxy_read_timeout 200ms; }}
"""


class Desk:
    """An ASGI app from which jobs.js takes its jobs, and to which it brings their results."""

    def __init__(self):
        self._numbers = itertools.count()
        self._waiting = deque()
        self._results = {}

    def start(self, name, **arguments):
        """Hands a job out, and returns a function that waits for its result."""
        number = next(self._numbers)
        self._waiting.append({"number": number, "name": name, "arguments": arguments})
        return lambda: wait_until(lambda: self._results.get(number), timeout=60).get("result")

    def run(self, name, **arguments):
        return self.start(name, **arguments)()

    async def __call__(self, scope, receive, send):
        request, job = Request(scope, receive), None
        if request.method == "POST":
            done = await request.json()
            self._results[done["number"]] = done
        else:
            with suppress(asyncio.TimeoutError):
                job = (await eventually(lambda: self._waiting, timeout=0.3)).popleft()
        await JSONResponse(job, headers={"Access-Control-Allow-Origin": "*"})(scope, receive, send)


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    site = Site(f"sqlite:///{folder}/streams.db", JOBS)
    with (
        serving(site.app) as url,
        running_nginx(folder, NGINX.format(site=url)) as (port, _),
        FaultyProxy(f"http://127.0.0.1:{port}", faults=()) as home,
        FaultyProxy(url, faults=()) as abroad,
    ):
        # This creates the store, which cannot vouch for a key that was sent before it existed.
        httpx2.get(f"{url}/api/chats/none/stream", cookies={"session": "ada"}).raise_for_status()
        yield SimpleNamespace(site=site, home=home, abroad=abroad)


@pytest.fixture(scope="module", params=["node", "chromium", "firefox"])
def runtime(request, network, tmp_path_factory):
    """A `Desk` whose jobs the runtime `name` does."""
    desk = Desk()
    desk.name = request.param
    with ExitStack() as stack:
        url = stack.enter_context(serving(desk, lifespan="off"))
        if desk.name == "node":
            stack.enter_context(running(node_command(JOBS, url)))
        else:
            page = f"{network.home.url}/prefix/?desk={url}"
            stack.enter_context(showing(desk.name, page, tmp_path_factory.mktemp("profile")))
        desk.run("ready")
        yield desk
