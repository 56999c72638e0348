"""The Host and Origin checks, and CORS."""

import httpx2
import pytest
from starlette.responses import Response

from midstream.server._guard import Guard
from tests.server.scripted import CHUNKED, SSE, Asking
from tests.server.streams import error_of
from tests.support.serve import Serve

PAGE = "Origin: http://localhost:5173"


async def allows(headers, hosts=(), origins=(), public=False):
    transport = httpx2.ASGITransport(Guard(Response(), hosts, origins, public=public))
    async with httpx2.AsyncClient(transport=transport) as client:
        return (await client.get("http://localhost/", headers=headers)).is_success


@pytest.mark.parametrize(
    "host", ["localhost", "LocalHost:1", "localhost.", "app.localhost", "127.9.9.9:80", "[::1]:8"]
)
async def test_a_loopback_host_or_origin_is_served(host):
    assert await allows({"Host": host})
    assert await allows({"Origin": f"https://{host}"})


@pytest.mark.parametrize(
    "host",
    [
        *("", "a.test", "localhost.a.test", "127.0.0.1.a.test", "notlocalhost", "0.0.0.0"),
        *("192.0.2.1", "localhost@a.test", "a.test/localhost", "a.test#.localhost", "[::1"),
    ],
)
async def test_any_other_is_refused(host):
    assert not await allows({"Host": host})
    assert not await allows({"Origin": f"http://{host}"})
    assert not await allows({"Host": host, "Origin": f"http://{host}"})


async def test_options_allow_more():
    assert not await allows({"Origin": "null"})
    assert await allows({"Origin": "null"}, origins=["*"])
    assert await allows({"Host": "a.test"}, hosts=["*"])
    assert await allows({"Host": "a.test", "Origin": "https://a.test"}, hosts=["a.test"])
    assert not await allows({"Origin": "http://a.test"}, origins=["https://a.test"])


async def test_a_public_server_takes_any_host_unless_told_but_no_foreign_origin():
    assert await allows({"Host": "a.test", "Origin": "https://a.test"}, public=True)
    assert not await allows({"Host": "a.test", "Origin": "https://b.test"}, public=True)
    assert not await allows({"Host": "b.test"}, hosts=["a.test"], public=True)
    assert await allows({"Host": "192.0.2.1:8787"}, hosts=["a.test"], public=True)


@pytest.mark.parametrize("path", ["/v1/chat", "/_midstream/health"])
def test_the_default_server_refuses_strangers_on_every_path(relay, upstream, path):
    assert error_of(Asking(relay, path, "Host: a.test")) == (403, "forbidden_host")
    assert error_of(Asking(relay, path, "Origin: https://a.test")) == (403, "forbidden_origin")


def test_a_loopback_page_may_start_and_resume_a_stream(relay, upstream):
    wish = "Access-Control-Request-Method: DELETE", "Access-Control-Request-Headers: last-event-id"
    preflight = Asking(relay, "/", PAGE, *wish, method="OPTIONS")
    assert preflight.response.getheader("access-control-allow-headers") == "last-event-id"
    first = Asking(relay, "/", PAGE)
    upstream.call().start(SSE, CHUNKED, "Access-Control-Allow-Origin: *").end()
    assert "Midstream-Location" in first.response.getheader("access-control-expose-headers")
    for asking in (preflight, first, Asking(relay, first.location, PAGE)):
        assert asking.response.getheader("access-control-allow-origin") == PAGE.split()[1]


def test_hosts_and_origins_are_allowed_however_they_are_spelled():
    env = {"MIDSTREAM_ALLOW_ORIGIN": "https://a.test:443/, HTTP://B.test:81"}
    with Serve("--sample", "--allow-host", "LLM.test:8787", env=env) as server:

        def status(header):
            return Asking(server, "/_midstream/health", header).response.status

        for header in ("Host: llm.test", "Origin: https://a.test", "Origin: http://b.test:81"):
            assert status(header) == 200
        assert status("Host: a.test") == status("Origin: http://b.test") == 403
